"""Whole layers of models, and their checkpoints."""
