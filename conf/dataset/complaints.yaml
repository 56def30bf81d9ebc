# 160 short, model-written complaints that ship in the package.
_target_: exp.data.named.complaints.load_complaints
size: null
eval_size: 32
