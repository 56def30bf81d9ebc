# MATH-500 (Lightman et al., 2023), for `algo=eval` or `eval.sets`.
_target_: exp.data.files.load_benchmark
path: HuggingFaceH4/MATH-500
system_prompt: Reason step by step, and put your final answer within \boxed{}.
brings:
  rewards: [accuracy]
  eval: {temperature: 0, max_new_tokens: 1024}
