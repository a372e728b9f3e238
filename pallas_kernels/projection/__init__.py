"""The projections of a decode step. `plan` divides the work, and `kernel` does it."""

from pallas_kernels.projection.kernel import project
from pallas_kernels.projection.plan import MAX_ROWS, serves, serves_norm

__all__ = ["MAX_ROWS", "project", "serves", "serves_norm"]
