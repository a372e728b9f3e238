"""The conventions of other libraries."""
