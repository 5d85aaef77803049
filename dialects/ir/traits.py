"""What passes and lowerings may assume of an operator without knowing which it is."""

from __future__ import annotations

from enum import Flag, auto


class Trait(Flag):
    """An operator lists those that it has in `traits`. One that is not stated is absent."""

    NONE = 0

    # Its place in a program.
    COMPUTES = auto()
    """It is a primitive that makes new data from its inputs alone."""
    VIEW = auto()
    """It is a primitive that only changes how its one input is indexed."""
    MOVES = auto()
    """It copies each element of its result from an input or a constant, wherever that is read."""
    ROOT = auto()
    """It has a kernel of its own, which takes in the elementwise operators after it."""
    NEEDS_NO_KERNEL = auto()
    """It stays as it is in a fused module, with no `mlir_op` around it."""

    # Which values its result holds.
    REARRANGES = auto()
    """It is a view that shows each element of its input exactly once."""
    KEEPS_VALUES = auto()
    """Its result holds every value of its inputs, and no other."""
    KEEPS_RANGE = auto()
    """If its inputs lie from 0 up to some limit, so does its result."""
    ENCODES = auto()
    """It may store the same numbers, rounded, in a narrower type."""
    DECODES = auto()
    """It may give the numbers that a narrower type stores."""

    # Its arithmetic.
    COMMUTATIVE = auto()
    """Its two inputs may change places."""
    TRANSCENDENTAL = auto()
    """Targets approximate it. On integers it computes in f32, and converts back."""
    COSTLY = auto()
    """It is arithmetic that takes many times as long as a product."""
    CONTINUOUS = auto()
    """An error in the last bits of an input stays small in its result."""
    GROWS = auto()
    """From ordinary inputs, its result may be beyond f16."""
    MASKS = auto()
    """A hugely negative constant among its inputs means "lower than anything"."""
    BOUNDS = auto()
    """A huge constant of either sign among its inputs means "no bound"."""
