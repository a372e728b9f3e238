"""A layer between its projections: the conv, the recurrence and the norm, put together."""
