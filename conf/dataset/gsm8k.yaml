# Grade-school word problems. `'reward=[accuracy,format]'` also rewards the form of a reply.
_target_: exp.data.named.gsm8k.load_gsm8k
path: openai/gsm8k
system_prompt: DeepSeekZero # asks for <think> and <answer> tags
eval_size: null
brings: {rewards: [accuracy]}
