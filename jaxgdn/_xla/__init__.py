"""The XLA backend: each operation in plain JAX, for any shape and device."""
