"""Adds the functions of `runtime/plan.py` to a module that IREE has compiled to its `hal` phase.

A call of `main` allocates its results and temporaries, submits, and sleeps until the device is
done. That costs more than a small model does, and none of it can be turned off from the input.
"""

from __future__ import annotations

from pathlib import Path

from iree.compiler import ir

from dotfuse.pipelines.replay.emitter import emit_replay
from dotfuse.pipelines.replay.reader import Reader
from dotfuse.pipelines.replay.values import Irregular


def add_replays(source: Path, target: Path) -> None:
    """From the bytecode of `--compile-to=hal` to that for `--compile-from=hal`.

    A function that is not one fixed command buffer, as one with control flow, is left alone.
    """
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parseFile(str(source))
        reader = Reader(module)
        for function in reader.entry_points:
            try:
                recording = reader.read(function)
            except Irregular:
                continue
            with ir.InsertionPoint(module.body):
                emit_replay(recording)
        with target.open("wb") as file:
            module.operation.write_bytecode(file)
