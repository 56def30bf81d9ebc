# SQuAD's questions, each with chunks of text of which one answers it.
_target_: exp.data.named.squad.load_squad
path: rajpurkar/squad
chunks: 5
chunk_words: 50
examples: 1
answer_first: false
eval_size: null
brings: {env: pruning}
