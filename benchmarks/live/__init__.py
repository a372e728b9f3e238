"""Starts real servers of the installed SGLang or vLLM, as a user would, to check and time them."""
