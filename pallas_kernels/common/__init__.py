"""Pieces of the model that several kernels share."""
