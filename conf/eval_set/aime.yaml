# How a named set with dataset=aime is scored, unless it says otherwise. With 30 problems, it takes many samples.
rewards: [accuracy]
reward:
  accuracy: {extract: boxed, column: answer, partial_credit: false, weight: 1.0, normalize: null, leading_zeros: ignore}
temperature: 0.6
samples: 16
max_new_tokens: 4096
