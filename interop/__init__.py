"""Buffers and streams between torch and JAX. Internal, and knows no operation."""

import os

# By default JAX takes three quarters of a GPU when it first touches it, which starves torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
