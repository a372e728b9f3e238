"""The delta rule itself: decode, replay, verify and prefill, and moving whole slots."""
