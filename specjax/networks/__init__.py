"""The networks of trained drafters, as Flax NNX modules. Training and decoding run the same ones.

Importing Flax takes a while, so nothing imports those modules until a trained drafter is asked for.
"""
