# 160 short, model-written complaints that ship in the package. With no reward chosen, the run takes the settings of
# `experiment=cheer_up` that suit its model and algorithm.
_target_: exp.data.named.complaints.load_complaints
size: null
eval_size: 32
