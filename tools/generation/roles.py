"""What each input of a decoder is for, by the names that exporters give them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape

LOGITS = "logits"


class Role(Enum):
    TOKENS = auto()
    MASK = auto()
    """1 for each position that holds a token, the new ones included."""
    POSITIONS = auto()
    """The place of each new token in its own prompt, where padding does not count."""
    SLOTS = auto()
    """The place of each new token in the cache."""
    START = auto()
    """The slot of each row's first new token."""
    END = auto()
    """The slot after each row's last new token."""


_NAMES = {
    "input_ids": Role.TOKENS,
    "decoder_input_ids": Role.TOKENS,
    "attention_mask": Role.MASK,
    "decoder_attention_mask": Role.MASK,
    "position_ids": Role.POSITIONS,
    "cache_position": Role.SLOTS,
    "write_indices": Role.START,
    "nonpad_kv_seqlen": Role.END,
}
_RANKS = {Role.TOKENS: 2, Role.MASK: 2, Role.POSITIONS: 2}


@dataclass(frozen=True)
class Decoder:
    """The inputs that generation makes, and the output that it reads."""

    names: Mapping[Role, str]
    shapes: Mapping[Role, Shape]
    logits: Shape
    logits_position: int

    @staticmethod
    def of(inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]) -> Decoder:
        names = {_NAMES[name]: name for name in inputs if name in _NAMES}
        if Role.TOKENS not in names:
            raise InputError(
                "generate gives tokens to an input named input_ids, but the model's inputs are "
                f"{', '.join(inputs) or 'none'}"
            )
        shapes = {role: inputs[name] for role, name in names.items()}
        for role, shape in shapes.items():
            rank, is_mask = _RANKS.get(role, 1), role is Role.MASK
            if shape.rank != rank or not (is_mask or shape.dtype in (DType.I32, DType.I64)):
                kind = "" if is_mask else "is i32 or i64, and "
                raise InputError(
                    f"the input {names[role]} is {shape}, but generate needs one that {kind}has "
                    f"{rank} axes"
                )
        name = LOGITS if LOGITS in outputs or len(outputs) != 1 else next(iter(outputs))
        if (logits := outputs.get(name)) is None:
            raise InputError(
                f"generate reads an output named {LOGITS}, but the model's outputs are "
                f"{', '.join(outputs) or 'none'}"
            )
        if logits.rank not in (2, 3) or is_open(logits.lens[-1]) or not logits.dtype.is_float:
            raise InputError(
                f"the output {name} is {logits}, but generate needs floats of the lengths "
                "[batch,positions,vocabulary] or [batch,vocabulary], with a fixed vocabulary"
            )
        return Decoder(names, shapes, logits, list(outputs).index(name))

    @property
    def vocabulary(self) -> int:
        return self.logits.lens[-1]

    def arguments(self, tokens: Array, start: int, pads: Array, width: int) -> dict[str, Array]:
        """For tokens that go at the slot `start`, in rows whose first slots hold `pads` of padding.

        The mask has `width` columns.
        """
        rows, count = tokens.shape
        slots, columns = np.arange(start, start + count), np.arange(width)
        values = {
            Role.TOKENS: tokens,
            Role.MASK: (columns >= pads[:, None]) & (columns < start + count),
            Role.POSITIONS: np.maximum(slots - pads[:, None], 0),
            Role.SLOTS: slots,
            Role.START: np.full(rows, start),
            Role.END: np.full(rows, start + count),
        }
        return {
            name: values[role].astype(self.shapes[role].dtype.numpy)
            for role, name in self.names.items()
        }
