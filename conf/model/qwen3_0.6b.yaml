# Qwen3 thinks before it answers: raise trainer.max_completion_length, or set
# trainer.chat_template_kwargs.enable_thinking=false.
path: Qwen/Qwen3-0.6B
