"""The parameter from which a program draws its random numbers. A caller may leave it out."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape

KEY = "random:key"
KEY_SHAPE = Shape(DType.U32, [2])
"""A seed, and the number of the call."""


class Keys:
    """Gives a key to each call that brings none: a fresh seed, and how many came before it."""

    def __init__(self) -> None:
        self._calls = 0

    def supply(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(inputs, Mapping) or KEY in inputs:
            return inputs
        call, self._calls = self._calls, self._calls + 1
        seed = int.from_bytes(os.urandom(4), "little")  # Forked processes must differ too.
        return {**inputs, KEY: np.array([seed, call % 2**32], np.uint32)}
