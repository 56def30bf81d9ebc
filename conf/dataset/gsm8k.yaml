# Grade-school word problems. Use with reward=accuracy, or 'reward=[accuracy,format]'.
_target_: exp.data.gsm8k.load_gsm8k
path: openai/gsm8k # or a local copy
system_prompt: DeepSeekZero # asks for <think> and <answer> tags
eval_size: null # all of the test split
