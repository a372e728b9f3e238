"""A layer's projections."""
