# @package _global_
# SmolLM2 learns to follow constraints from replies that are put into their form. As `dataset.path`, give a file that
# joins the demonstrations of `instructions_replies` and `instructions_attempts`. Its steps suit two processes.
defaults:
  - override /model: smollm2_135m
  - override /dataset: instructions
  - override /algo: sft

name: instructions_sft
scale: quick
algo:
  keep_unfinished: true
dataset:
  kinds: [no_comma, english_lowercase, english_capital, title, number_highlighted_sections, number_placeholders, quotation,
    repeat_prompt, number_paragraphs, multiple_sections, json_format, existence, number_words, number_sentences]
  hold_out: [postscript, number_bullet_lists, end_checker, letter_frequency]
  max_words: 100
  variants: 4
  eval_size: 16
trainer:
  packing: true
  max_length: 384
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 3
  learning_rate: 1e-3
  lr_scheduler_type: linear
  warmup_steps: 10
  max_steps: 800
