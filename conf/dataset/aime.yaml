# The 30 problems of AIME 2024, for evaluation only: eval.sets.NAME.dataset=aime
_target_: exp.data.files.load_benchmark
path: HuggingFaceH4/aime_2024 # or another year's, or a local copy
system_prompt: Reason step by step, and put your final answer within \boxed{}.
