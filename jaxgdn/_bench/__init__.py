"""`jaxgdn bench`: the cases, how each subject runs them, and how they are timed."""
