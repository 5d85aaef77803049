"""Expected outputs from outside dotfuse.

The reference runs the program that the importer made, so it cannot see the importer's faults.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.arguments import as_argument
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.lengths import length_name
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.tools.arrays import fit_inputs, read_arrays
from dotfuse.tools.onnxruntime_peer import ONNXRUNTIME, Peer

Against: TypeAlias = PathLike | Mapping[str, Any]


def judge_name(against: Against | None) -> str:
    if against is None:
        return "the reference"
    return "the saved outputs" if isinstance(against, Mapping) else os.fspath(against)


def expected_outputs(against: Against, program: Program, inputs: Mapping[str, Any]) -> list[Array]:
    """In the order of the program's results."""
    if not isinstance(against, str | os.PathLike | Mapping):
        raise InputError(f"against takes {ONNXRUNTIME!r}, a file, or a dict of outputs by name")
    if against == ONNXRUNTIME:
        outputs = _run_onnxruntime(program, inputs)
    else:
        saved = against if isinstance(against, Mapping) else read_arrays(against)
        outputs = _as_results(saved, program)
    lengths = {
        length_name(name, axis): np.asarray(length, np.int64)
        for name, array in outputs.items()
        for axis, length in enumerate(array.shape)
    }
    known, names = lengths | outputs, program.get_output_names()
    if missing := [name for name in names if name not in known]:
        raise InputError(
            f"there is no output {missing[0]} in {judge_name(against)}, only: "
            f"{', '.join(filter(None, outputs)) or 'a tensor with no name'}. "
            "Save each output under its name, or give --against NAME=FILE for each"
        )
    return [known[name] for name in names]


def _as_results(saved: Mapping[str, Any], program: Program) -> dict[str, Array]:
    """Gives saved tensors the names and the types that a file may have lost."""
    shapes = dict(zip(program.get_output_names(), program.get_output_shapes(), strict=True))
    arrays = {name: np.asarray(value) for name, value in saved.items()}
    by_position = list(arrays) == [f"arr_{i}" for i in range(len(shapes))]  # As np.savez does.
    if by_position or len(arrays) == len(shapes) == 1:
        arrays = dict(zip(shapes, arrays.values(), strict=True))
    named = fit_inputs({name: arrays[name] for name in arrays.keys() & shapes.keys()}, shapes)
    for name, array in named.items():
        try:
            DType.of(array.dtype)
        except InputError as error:
            raise InputError(f"the saved output {name} holds no numbers: {error}") from error
        with suppress(InputError):  # Another kind of number fails the comparison.
            array = as_argument(name, Shape(shapes[name].dtype, array.shape), array)
        arrays[name] = array
    return arrays


def _run_onnxruntime(program: Program, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Runs the model as it is written, with none of onnxruntime's rewrites."""
    if (source := program.source) is None:
        raise InputError(
            "onnxruntime judges only a whole ONNX model, as parse_onnx gives it; "
            "for this program, give saved outputs with --against FILE"
        )
    advice = "give saved outputs with --against FILE"
    return Peer(source, advice, optimizes=False).outputs(inputs)
