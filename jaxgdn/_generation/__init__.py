"""Batch generation: a scheduler on the host, around two compiled steps."""
