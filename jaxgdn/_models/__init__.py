"""Whole layers of models, and their saved weights."""
