# MATH-500 (Lightman et al., 2023), for evaluation only: eval.sets.NAME.dataset=math500
_target_: exp.data.files.load_benchmark
path: HuggingFaceH4/MATH-500 # or a local copy
system_prompt: Reason step by step, and put your final answer within \boxed{}.
