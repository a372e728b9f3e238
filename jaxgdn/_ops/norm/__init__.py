"""The gated RMSNorm that comes after the recurrence."""
