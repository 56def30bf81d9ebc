# The smallest Qwen3. It reasons before it answers, so it needs long replies, or
# `trainer.chat_template_kwargs.enable_thinking=false`.
path: Qwen/Qwen3-0.6B
