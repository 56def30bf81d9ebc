"""Sampling on devices of its own (`hardware.samplers`): the trainers' side, the samplers', and the weights between.

Rank 0 gives the orders, so all samplers do the same things in the same order. A session is one `serving` context of
all trainers. In each of its rounds a sampler hears once from every trainer that is still in it, and samples their
requests together. So what is in a batch never depends on who was quicker.
"""
