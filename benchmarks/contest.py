"""Prepares every contestant at once, then times them in turn on a quiet machine."""

import contextlib
import statistics
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.results import Measure, Result, Times
from benchmarks.workers import Call, Failed, Unavailable, Worker


@dataclass(frozen=True)
class Artifact:
    """A file that a call writes, once however many need it."""

    path: Path
    call: Call
    needs: tuple["Artifact", ...] = ()
    reusable: bool = True
    """Whether the file of an earlier run will do."""

    def converted(self, converter: str, suffix: str) -> "Artifact":
        """The file beside this one that `converter(source, destination)` writes."""
        path = self.path.with_name(f"{self.path.stem}-{suffix}")
        return Artifact(path, Call(converter, (self.path, path)), needs=(self,))


@dataclass(frozen=True)
class Entry:
    """One contestant on one case. Its call gives a `contestants.base.Contestant`."""

    case: str
    name: str
    call: Call
    reference: Artifact
    tolerance: float
    needs: tuple[Artifact, ...] = ()
    packages: tuple[str, ...] = ()
    """It is skipped unless these are installed."""
    is_peer: bool = False
    rivals: tuple[str, ...] = ()
    profile: bool = False
    flops: int | None = None


@dataclass(frozen=True)
class Schedule:
    measures: tuple[Measure, ...]
    jobs: int
    """Processes that prepare at once."""
    seconds: float
    """Spent on each measure in each round."""
    rounds: int = 1
    timeout: float = 300
    """For one step of preparation."""
    run_timeout: float = 30
    """For one step of checking or timing."""


@dataclass
class _Runner:
    entry: Entry
    result: Result
    worker: Worker | None = None
    """None once the contestant is out."""
    rounds: list[Times] = field(default_factory=list)


class Contest:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._slots = threading.Semaphore(schedule.jobs)
        self._guard = threading.Lock()
        self._closed = False
        self._workers: list[Worker] = []
        self._locks: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._made: dict[Path, float | Failed] = {}
        self._started = time.perf_counter()

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *_: object) -> None:
        with self._guard:
            self._closed = True
        for worker in self._workers:
            worker.kill()

    def run(self, entries: Sequence[Entry]) -> Iterator[list[Result]]:
        """The results of each case, as soon as it has been timed."""
        runners = [_Runner(e, Result(e.case, e.name, e.is_peer, flops=e.flops)) for e in entries]
        references = {entry.reference for entry in entries}
        threads = ThreadPoolExecutor(len(runners) + len(references))
        preparing = [threads.submit(self._prepare, runner) for runner in runners]
        for reference in references:
            threads.submit(self.make, reference)  # A failure shows in the entries that need it.
        threads.shutdown(wait=False)
        for future in preparing:
            future.result()
        for case in dict.fromkeys(entry.case for entry in entries):
            yield self._time([runner for runner in runners if runner.entry.case == case])

    def make(self, artifact: Artifact) -> float:
        """Sees that the file is there, and gives the seconds that writing it took."""
        with self._guard:
            lock = self._locks[artifact.path]
        with lock:
            if artifact.path not in self._made:
                try:
                    self._made[artifact.path] = self._write(artifact)
                except Failed as failure:
                    self._made[artifact.path] = failure
        outcome = self._made[artifact.path]
        if isinstance(outcome, Failed):
            raise outcome
        return outcome

    def _write(self, artifact: Artifact) -> float:
        if artifact.reusable and artifact.path.exists():
            return 0
        for need in artifact.needs:
            self.make(need)
        worker, seconds = self._start(artifact.call)
        worker.kill()
        return seconds

    def _start(self, call: Call) -> tuple[Worker, float]:
        with self._slots:
            started = time.perf_counter()
            with self._guard:
                if self._closed:
                    raise Failed("interrupted")
                worker = Worker()
                self._workers.append(worker)
            worker.create(call, self._schedule.timeout)
            return worker, time.perf_counter() - started

    def _prepare(self, runner: _Runner) -> None:
        entry, result = runner.entry, runner.result
        if missing := [package for package in entry.packages if find_spec(package) is None]:
            result.status, result.reason = "skipped", f"{missing[0]} is not installed"
            return
        with self._failure_ends(runner):
            for need in entry.needs:
                seconds = self.make(need)
                result.preparation_seconds += 0 if need.reusable else seconds
            runner.worker, seconds = self._start(entry.call)
            result.preparation_seconds += seconds
            self.make(entry.reference)
            self._check(runner, runner.worker)
            self._log(runner, f"ready, error {result.error:.1e}")

    def _time(self, runners: list[_Runner]) -> list[Result]:
        schedule = self._schedule
        for _ in range(schedule.rounds):
            for runner in runners:
                with self._failure_ends(runner):
                    if runner.worker:
                        turn = (schedule.measures, schedule.seconds)
                        runner.rounds.append(self._ask(runner.worker, "measure", *turn))
        for runner in runners:
            with self._failure_ends(runner):
                if runner.worker:
                    self._finish(runner, runner.worker)
        right = {r.entry.name: r.result for r in runners if r.result.status == "ok"}
        for runner in runners:
            for rival in runner.entry.rivals:
                if rival in right and runner.entry.name in right:
                    ours, theirs = runner.result.times, right[rival].times
                    runner.result.ratios[rival] = {
                        m: ours[m] / theirs[m] for m in ours if m in theirs
                    }
        return [runner.result for runner in runners]

    def _finish(self, runner: _Runner, worker: Worker) -> None:
        result = runner.result
        for measure in runner.rounds[0]:
            result.times[measure] = statistics.median(times[measure] for times in runner.rounds)
        self._check(runner, worker)  # Again: a race or a stale buffer may need many calls to show.
        result.device, result.dispatches, result.peak_bytes = self._ask(worker, "facts")
        if runner.entry.profile:  # Last, since a profiler slows every later call.
            try:
                result.kernels = self._ask(worker, "profile")
                result.times["kernel"] = sum(kernel.seconds for kernel in result.kernels)
            except Failed as failure:
                result.reason = f"no profile: {failure}"

    def _check(self, runner: _Runner, worker: Worker) -> None:
        result = runner.result
        expected = np.load(runner.entry.reference.path)
        actual = self._ask(worker, "checked")
        if actual.shape != expected.shape:
            raise Failed(f"the output's shape is {actual.shape}, not {expected.shape}")
        error = float(np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum()))
        result.error = float(np.maximum(error, result.error or 0))
        if not result.error <= runner.entry.tolerance:
            result.status = "wrong"
            result.reason = f"the error is over {runner.entry.tolerance:g}"

    def _ask(self, worker: Worker, method: str, *arguments: object) -> Any:
        return worker.call(method, *arguments, timeout=self._schedule.run_timeout)

    @contextlib.contextmanager
    def _failure_ends(self, runner: _Runner) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            runner.worker, result = None, runner.result
            result.status = "skipped" if isinstance(failure, Unavailable) else "failed"
            result.reason = str(failure)
            result.traceback = "".join(getattr(failure, "__notes__", ()))
            self._log(runner, f"{result.status}: {result.reason.splitlines()[0][:120]}")

    def _log(self, runner: _Runner, message: str) -> None:
        elapsed = time.perf_counter() - self._started
        sys.stderr.write(f"[{elapsed:.0f} s] {runner.entry.case}: {runner.entry.name} {message}\n")
