"""How far a run of IREE has come. IREE reports nothing, so it is asked to leave a trace."""

from __future__ import annotations

import time
from pathlib import Path

from iree.compiler import ir

from dotfuse.pipelines.iree.edits import top_level
from dotfuse.pipelines.settings import Progress

_REMINDER_SECONDS = 10
_STEPS = {
    "lowered": "iree-hal-translate-all-executables",
    "assembled": "iree-hal-serialize-all-executables",
}
"""The two slow passes. Each runs once on each executable, which holds one kernel or a few."""


def count_executables(module: ir.Module) -> int:
    kinds = ("flow.executable", "hal.executable.source", "hal.executable")
    return sum(len(top_level(module, kind)) for kind in kinds)


class Tally:
    """With its `flags`, IREE makes a folder for each executable that has been through a step."""

    def __init__(self, step: str, total: int, folder: Path, progress: Progress) -> None:
        self._step, self._total, self._progress = step, total, progress
        self._trace = folder / step
        self._reported, self._reported_at = -1, 0.0
        self.flags = (
            f"--mlir-print-ir-after={_STEPS[step]}",
            f"--mlir-print-ir-tree-dir={step}",
            "--mlir-elide-elementsattrs-if-larger=8",
        )

    def report(self) -> None:
        """Tells of a new count, and now and then of one that has not changed."""
        done, now = len(list(self._trace.glob("*/*"))), time.monotonic()
        if done != self._reported or now > self._reported_at + _REMINDER_SECONDS:
            self._reported, self._reported_at = done, now
            self._progress(f"generating code: {done} of {self._total} parts {self._step}")
