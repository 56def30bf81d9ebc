"""Sampling with vLLM: its settings, the weights that it gets, and the two places where it can run.

To try real vLLM on a CPU, compile it without oneDNN. An ordinary CPU build repacks its weights for that, and drops
those that an update would overwrite. Only its V2 model runner, the default on a GPU, says which tokens a filter left.
With 0.30.0 built so, `sampling/sampling_logp_difference/max` after an update was at most 2e-5 in float32.
"""
