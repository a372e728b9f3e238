"""What the plug-ins for SGLang and vLLM run. `jaxgdn_plugins` has their entry points."""
