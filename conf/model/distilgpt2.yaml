# An 82M base model with no chat template: it continues the prompt as plain text.
path: distilbert/distilgpt2
