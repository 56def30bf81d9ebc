# How a named set with dataset=ifeval is scored, unless it says otherwise. The sampling is lm-eval's.
rewards: [instructions]
reward:
  instructions: {partial_credit: true, loose: false, weight: 1.0, normalize: null}
temperature: 0
max_new_tokens: 1280
