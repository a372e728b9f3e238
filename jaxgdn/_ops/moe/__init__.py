"""Routing for a mixture of experts."""
