"""vLLM's GDN and KDA layers on our kernels.

`layers` has the subclasses. They read a `batch` from vLLM's metadata, and hand it to `core`.
"""
