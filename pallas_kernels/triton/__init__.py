"""The `triton` backend: decode and replay decode for NVIDIA GPUs from Ampere on."""
