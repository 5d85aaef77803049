"""The kernel for a few rows times weights, which it reads at the memory's full speed.

Each weight is used once or a few times, so it goes from device memory to a register and no
further. Threads share out the depth, and add their sums at the end.
"""

from dotfuse.lowering.kernels.gpu.thin.kernel import emit_thin
from dotfuse.lowering.kernels.gpu.thin.plans import Thin, costs, is_thin, may_be_thin

__all__ = ["Thin", "costs", "emit_thin", "is_thin", "may_be_thin"]
