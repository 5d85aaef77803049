"""The built-in operators, by family. Nothing broadcasts or promotes implicitly."""

from dotfuse.dialects.ops import (
    elementwise,
    linear,
    movement,
    nested,
    networks,
    random,
    reductions,
    views,
    windows,
)

__all__ = [
    "elementwise",
    "linear",
    "movement",
    "nested",
    "networks",
    "random",
    "reductions",
    "views",
    "windows",
]
