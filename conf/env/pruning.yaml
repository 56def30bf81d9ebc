# Keep the chunk that answers the question, and drop the rest. Use with dataset=squad reward=env.
_target_: exp.environments.pruning.ContextPruning
max_turns: 1
