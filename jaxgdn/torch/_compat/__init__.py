"""The signatures of SGLang and FLA, and the patch for transformers."""
