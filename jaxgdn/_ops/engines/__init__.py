"""Operations on the buffers that only SGLang and vLLM keep. Only `jaxgdn.torch` offers them."""
