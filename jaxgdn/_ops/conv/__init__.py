"""The causal conv that comes before the recurrence."""
