"""The projections of a decode step. `plan` divides the work, and `ring` streams the weights."""

from pallas_kernels.projection.head import likeliest
from pallas_kernels.projection.kernel import project
from pallas_kernels.projection.plan import MAX_ROWS, serves, serves_head, serves_norm

__all__ = ["MAX_ROWS", "likeliest", "project", "serves", "serves_head", "serves_norm"]
