"""MoE routing: top-k gating, a stable counting sort of expert ids, and moving the tokens."""
