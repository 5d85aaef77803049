"""Trying the most promising tilings of each problem, in parallel, within a time budget."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.synchronize import Lock
from pathlib import Path

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import DotfuseError
from dotfuse.dialects.files import scratch_folder
from dotfuse.lowering.kernels.gpu.costs import ranked_tilings
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.pipelines.tuning.trials import Subject, run_trial

_PER_TRIAL = 6
_SAME_TILE = 2
"""How many variants of one tile are tried before other tiles."""

_turn: Lock


@dataclass
class Outcome:
    """What is known of one problem so far."""

    problem: Problem
    default: Tiling
    seconds: dict[Tiling, float] = field(default_factory=dict)
    rejected: dict[Tiling, str] = field(default_factory=dict)

    @property
    def best(self) -> Tiling:
        return min(self.seconds, key=self.seconds.__getitem__, default=self.default)


@dataclass(frozen=True)
class _Trial:
    problem: Problem
    subject: Subject
    device: Device
    tilings: Sequence[Tiling]


class Search:
    """Iterating runs the trials, and gives a problem's outcome after each.

    Every problem gets its first trial before any gets a second, so a short budget covers them all.
    Each trial includes the default tiling, whose result the others must match.
    """

    def __init__(
        self,
        subjects: Mapping[Problem, Subject],
        device: Device,
        *,
        seconds: float,
        candidates: int,
        workers: int | None = None,
    ) -> None:
        ranked = {problem: _candidates(problem, device)[:candidates] for problem in subjects}
        self.outcomes = {p: Outcome(p, tilings[0]) for p, tilings in ranked.items() if tilings}
        self._trials = [
            _Trial(
                problem,
                subjects[problem],
                device,
                [tilings[0], *tilings[first : first + _PER_TRIAL]],
            )
            for first in range(1, candidates, _PER_TRIAL)
            for problem, tilings in ranked.items()
            if first < len(tilings)
        ]
        self._seconds, self._workers = seconds, workers or os.cpu_count() or 1

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[Outcome]:
        if not self._trials:
            return
        deadline, spawn = time.monotonic() + self._seconds, multiprocessing.get_context("spawn")
        workers = min(self._workers, len(self._trials))
        with (
            scratch_folder() as folder,
            spawn.Pool(workers, _start_worker, [spawn.Lock(), folder]) as pool,
            suppress(multiprocessing.TimeoutError),
        ):
            finished = pool.imap_unordered(_run, self._trials)
            for _ in self._trials:
                problem, found = finished.next(max(0, deadline - time.monotonic()))
                outcome = self.outcomes[problem]
                for tiling, result in found.items():
                    if isinstance(result, str):
                        outcome.rejected[tiling] = result
                    else:
                        outcome.seconds[tiling] = min(result, outcome.seconds.get(tiling, result))
                yield outcome


def _candidates(problem: Problem, device: Device) -> list[Tiling]:
    """In the cost model's order, but varied: its best few are often variants of one tile."""
    seen: Counter[tuple[str, int, int]] = Counter()
    scored = []
    for rank, tiling in enumerate(ranked_tilings(problem, device)):
        tile = tiling.unit, tiling.m, tiling.n
        scored.append((rank * (1 if seen[tile] < _SAME_TILE else 4), rank, tiling))
        seen[tile] += 1
    return [tiling for *_, tiling in sorted(scored)]


def _start_worker(turn: Lock, folder: Path) -> None:
    """The search ends its workers when time is up or on Ctrl-C, and removes their files."""
    global _turn
    _turn, tempfile.tempdir = turn, str(folder)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run(trial: _Trial) -> tuple[Problem, dict[Tiling, float | str]]:
    """A time for each tiling, or why it was rejected."""
    try:
        times = run_trial(trial.subject, trial.device, trial.tilings, _turn)
    except DotfuseError as error:
        return trial.problem, dict.fromkeys(trial.tilings[1:], str(error))
    results = ("its result differs from the default's" if t is None else t for t in times)
    return trial.problem, dict(zip(trial.tilings, results, strict=True))
