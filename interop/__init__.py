"""Buffers and streams between torch and JAX. Internal, and knows no operation."""
