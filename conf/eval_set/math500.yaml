# How a named set with dataset=math500 is scored, unless it says otherwise.
rewards: [accuracy]
reward:
  accuracy: {extract: boxed, column: answer, partial_credit: false, weight: 1.0, normalize: null}
temperature: 0
max_new_tokens: 1024
