# Reddit posts to summarise in one sentence, with OpenAI's comparisons of summaries.
_target_: exp.data.named.summarize.load_summarize
path: openai/summarize_from_feedback
min_characters: 100
max_characters: 1200
min_prompt_tokens: 8
max_prompt_tokens: 512
