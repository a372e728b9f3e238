"""The GPU kernels behind jaxgdn. Internal: inputs are assumed to have passed its contracts.

Every entry point takes the operands of its operation, updates those that are `InPlace`, and
returns a tuple of its outputs.
"""
