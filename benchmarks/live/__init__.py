"""Starts real servers of the installed SGLang, as a user would, to check and to time them."""
