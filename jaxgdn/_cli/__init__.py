"""The `jaxgdn` command."""
