"""The built-in operators, by family. Nothing broadcasts or promotes implicitly."""

from dotfuse.dialects.ops import (
    caches,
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
    "caches",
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
