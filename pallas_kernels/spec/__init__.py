"""The vocabulary that operations, references and kernels share. It imports nothing of Pallas."""

from pallas_kernels.spec.device import *  # noqa: F403
from pallas_kernels.spec.formats import *  # noqa: F403
from pallas_kernels.spec.operands import *  # noqa: F403
from pallas_kernels.spec.options import *  # noqa: F403
