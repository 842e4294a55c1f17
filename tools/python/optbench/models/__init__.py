"""Builds a config.json's model with transformers, for `--model` and for a checkpoint's names.

building.py makes the model with no weights, description.py lists its tensors and how its own plans
split them, and server.py answers the C++ program.
"""
