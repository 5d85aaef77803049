"""The program that runs between two steps: it chooses tokens, and makes the next step's inputs.

It reads and writes one small table of 32-bit words, the *cursor*. The model's inputs are views of
that table, so that they stay at one address and no step needs anything from the host.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import Dim
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.runtime.memory import ALIGNMENT
from dotfuse.tools.generation.choice import NO_TOKEN, Chooser, Method, Sampling
from dotfuse.tools.generation.roles import Role

_WORD = 4
_KEY, _SLOT, _TEMPERATURE, _TOP_P, _WIDTH, _PADS = 0, 2, 3, 4, 5, 6
"""The words at the start of the cursor. The slot is that of the latest token."""
_CHOSEN = 1
_LEAST_TEMPERATURE = 1e-20


@dataclass(frozen=True)
class Sampler:
    """All that the program depends on."""

    logits: Shape
    """The shape of the logits of one position in each row."""
    method: Method
    fields: tuple[tuple[Role, DType], ...]
    """The model's inputs, but for the mask."""
    mask: DType | None
    """The type of the mask, if that is more than ones and so has to be computed."""
    has_bias: bool

    @property
    def rows(self) -> int:
        return self.logits.lens[0]

    @cached_property
    def _lines(self) -> Shape:
        """The cursor has a line of settings, one of the chosen tokens, and one for each field."""
        size = _WORD * max(_PADS + self.rows, 2 * self.rows)
        return Shape(DType.I32, (2 + len(self.fields), (size + -size % ALIGNMENT) // _WORD))

    def first_cursor(
        self, sampling: Sampling, seed: int, length: int, pads: Array, width: int
    ) -> Array:
        """The cursor after a prompt of this length. A mask of `width` 0 grows with the state."""
        temperature = 1 if sampling.temperature is None else sampling.temperature
        temperature = min(max(temperature, _LEAST_TEMPERATURE), 1 / _LEAST_TEMPERATURE)
        cursor = np.zeros(self._lines.lens, np.int32)
        settings = cursor[0]
        settings.view(np.uint32)[_KEY : _KEY + 2] = divmod(seed, 2**32)
        settings.view(np.float32)[[_TEMPERATURE, _TOP_P]] = temperature, sampling.top_p or 1
        settings[[_SLOT, _WIDTH]] = length - 1, width
        settings[_PADS : _PADS + self.rows] = pads
        return cursor

    def chosen(self) -> tuple[int, Shape]:
        """The offset in bytes, and the shape, of the tokens in the cursor."""
        return self._offset(_CHOSEN), Shape(DType.I32, [self.rows])

    def arguments(self) -> dict[Role, tuple[int, Shape]]:
        """The offset in bytes, and the shape, of each of the model's inputs in the cursor."""
        lens = {Role.SLOTS: [1], Role.START: [self.rows], Role.END: [self.rows]}
        return {
            role: (self._offset(line), Shape(dtype, lens.get(role, [self.rows, 1])))
            for line, (role, dtype) in enumerate(self.fields, _CHOSEN + 1)
        }

    def _offset(self, line: int) -> int:
        return line * self._lines.lens[1] * _WORD

    def program(self) -> Program:
        """It gives the next cursor, and then any mask, flat and as long as the input `places`."""
        program = Program()
        main = program.get_main_module()
        build = Builder(main, origin=["the choice of a token"])
        apply = build.elementwise
        logits = main.add_parameter("logits", self.logits)
        cursor = build.reshape(main.add_parameter("cursor", self._lines), [-1])

        def words(start: int, count: int, dtype: DType = DType.I32) -> Instruction:
            taken = build("slice", cursor, axes=[0], starts=[start], ends=[start + count])
            return taken if dtype is DType.I32 else build("bit_cast", taken, target_type=dtype)

        logits = build.reshape(logits, (self.rows, -1))
        if self.has_bias:
            bias = main.add_parameter("bias", Shape(DType.F32, logits.shape.lens))
            logits = apply("add", build.convert(logits, DType.F32), bias)
        slot, pads = apply("add", words(_SLOT, 1), 1), words(_PADS, self.rows)
        numbers = (words(place, 1, DType.F32) for place in (_TEMPERATURE, _TOP_P))
        chooser = Chooser(build, words(_KEY, 2, DType.U32), words(_SLOT, 1), *numbers)
        chosen = build.reshape(chooser.choose(logits, self.method), [self.rows])

        end = apply("add", slot, 1)
        values = {
            Role.TOKENS: apply("where", apply("equal", chosen, NO_TOKEN), 0, chosen),
            Role.POSITIONS: apply("sub", slot, pads),
            Role.END: end,
        }
        kept = words(_SLOT + 1, self._lines.lens[1] - _SLOT - 1)
        lines = [words(0, _SLOT), slot, kept, self._line(build, chosen, DType.I32)]
        lines += (self._line(build, values.get(role, slot), dtype) for role, dtype in self.fields)
        results = [build.reshape(build("concat", *lines), self._lines.lens)]
        if self.mask is not None:
            places = main.add_parameter("places", Shape(DType.I32, [Dim(1, name="places")]))
            width = apply("max", words(_WIDTH, 1), end)
            row, column = apply("div", places, width), apply("mod", places, width)
            first = build("gather", pads, apply("min", row, self.rows - 1))
            is_padding, is_held = apply("less", column, first), apply("less", column, end)
            mask = build("logical_and", build("not", is_padding), is_held)
            results.append(build.convert(mask, self.mask))
        main.add_return(results)
        return program

    def _line(self, build: Builder, values: Instruction, dtype: DType) -> Instruction:
        """Values as a line of the cursor. None is negative, so the upper word of an i64 is 0."""
        column = build.reshape(build.broadcast(values, [self.rows]), (self.rows, 1))
        wide = build("pad", column, pads=[0, 0, 0, dtype.size // _WORD - 1])
        rest = self._lines.lens[1] - wide.shape.elements
        return build("pad", build.reshape(wide, [-1]), pads=[0, rest])
