"""Kernels for the buffers and the forms of call that only SGLang and vLLM have."""
