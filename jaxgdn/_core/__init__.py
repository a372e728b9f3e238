"""How a call runs: its contract, the choice of a backend, and debug mode."""
