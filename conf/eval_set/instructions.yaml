# How a named set with dataset=instructions is scored, unless it says otherwise.
rewards: [instructions]
eval_size: 32 # prompts, which are left out of training; without a bound, a set made from the training file takes all
