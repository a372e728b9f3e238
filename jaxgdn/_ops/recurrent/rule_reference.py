"""The delta rule in plain chunked JAX, which JAX can differentiate on any device."""

forward = backward = None
