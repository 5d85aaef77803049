"""A decoder in Optimum's style, a prompt for it, and the logits that it should give."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dotfuse as df
from dotfuse.dialects.files import open_atomically
from dotfuse.dialects.ir.dtypes import Array

PRECISIONS = ("f32", "int4")
CHECKED_STEPS = 3
"""The check feeds this many of the prompt's last tokens one at a time."""
_ORDINARY_TOKENS = (16, 256)


@dataclass(frozen=True)
class TokenCase:
    model: Path
    prompt_length: int
    new_tokens: int
    folder: Path

    @property
    def prompt(self) -> list[int]:
        return list(
            map(int, np.random.default_rng(0).integers(*_ORDINARY_TOKENS, self.prompt_length))
        )

    @property
    def capacity(self) -> int:
        return self.prompt_length + self.new_tokens + 1


def step_inputs(tokens: list[int], past: int, names: Collection[str]) -> dict[str, Array]:
    """Those that the model takes."""
    stop = past + len(tokens)
    rows = {"input_ids": tokens, "attention_mask": [1] * stop, "position_ids": range(past, stop)}
    return {name: np.array([row], np.int64) for name, row in rows.items() if name in names}


def write_program(case: TokenCase, precision: str, path: Path) -> None:
    program = df.parse_onnx(case.model, dims={"batch_size": 1})
    if precision == "int4":
        df.quantize_int4_weights(program)
    df.keep_state(program)
    df.keep_last_logits(program)
    program.save(path)


def write_build(case: TokenCase, source: Path, path: Path) -> None:
    df.compile(df.Program.load(source), "cpu", cache=False).save(path)


def write_reference(case: TokenCase, source: Path, path: Path) -> None:
    """The logits after the prompt, from numpy, in one call."""
    model = df.compile(df.Program.load(source), "ref")
    inputs = step_inputs(case.prompt, 0, model.get_parameter_shapes())
    with open_atomically(path) as file:
        np.save(file, model.run(inputs, state=model.new_state())[0][0, -1])
