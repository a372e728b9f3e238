"""What the hooks of `jaxgdn_plugins.sglang` run."""
