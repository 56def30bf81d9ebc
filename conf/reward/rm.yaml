# A sequence classifier scores each reply. The run's plan says what it reads.
rm:
  _target_: exp.rewards.model.RewardModel
  weight: 1.0
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  # Left as they are, these three follow the model: for this one, P(POSITIVE) of the reply alone.
  input: auto # or chat, text, pair, transcript, source_pair, source_text, reply
  label: null # a name or an index; needed when the model has several outputs
  score: null # logit or probability
