# Keep the chunk of text that answers the question, and drop the rest. Use with `dataset=squad`.
_target_: exp.environments.pruning.ContextPruning
max_turns: 1
