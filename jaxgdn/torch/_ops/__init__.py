"""jaxgdn's own functions on tensors."""
