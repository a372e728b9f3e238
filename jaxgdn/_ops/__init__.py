"""The operations: for each its contract, its backends and its public JAX function."""
