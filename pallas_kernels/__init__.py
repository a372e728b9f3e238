"""The GPU kernels behind jaxgdn. Internal: inputs are assumed to have passed its contracts.

Every entry point takes arrays by name and returns a dict of its outputs and updated buffers.
"""
