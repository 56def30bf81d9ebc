# The 30 problems of AIME 2024, for `algo=eval` or `eval.sets`.
_target_: exp.data.files.load_benchmark
path: HuggingFaceH4/aime_2024
system_prompt: Reason step by step, and put your final answer within \boxed{}.
brings:
  rewards: [accuracy]
  eval: {temperature: 0.6, samples: 16, max_new_tokens: 4096} # with 30 problems, it takes many samples
