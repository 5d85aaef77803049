"""Lengths that stay open until a call: expressions in named dimensions, and questions about them.

An open length is annotated as `int` and has its arithmetic, but it is not one. Each question that
the ranges do not settle is asked in one of four ways:

- a requirement of the model, `require(n <= 512, ...)`, is recorded and checked at each call;
- a choice, `surely(n <= 64)` or `n == 1`, is False, and must lead to a path that is always right;
- a preference, `typical(n)`, may change only the speed;
- a need for the number, such as `range(n)` or `if n < 64`, raises NeedsNumberError.
"""

from dotfuse.dialects.dims.algebra import (
    ceil_div,
    common_factor,
    dims_in,
    divides,
    indicator,
    is_open,
    split_multiple,
    substitute,
)
from dotfuse.dialects.dims.lengths import (
    MAX_LENGTH,
    Condition,
    Dim,
    Open,
    clamped,
    equal,
    highest,
    lowest,
    maximum,
    minimum,
    possibly,
    surely,
)
from dotfuse.dialects.dims.pinning import NeedsNumberError, blaming
from dotfuse.dialects.dims.ranges import count_of, stepping
from dotfuse.dialects.dims.sizes import Sizes, preferring, typical

__all__ = [
    "MAX_LENGTH",
    "Condition",
    "Dim",
    "NeedsNumberError",
    "Open",
    "Sizes",
    "blaming",
    "ceil_div",
    "clamped",
    "common_factor",
    "count_of",
    "dims_in",
    "divides",
    "equal",
    "highest",
    "indicator",
    "is_open",
    "lowest",
    "maximum",
    "minimum",
    "possibly",
    "preferring",
    "split_multiple",
    "stepping",
    "substitute",
    "surely",
    "typical",
]
