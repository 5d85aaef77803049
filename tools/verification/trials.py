"""Checking one build of a whole program, at each size that is worth it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from dotfuse.dialects.dims import Dim, dims_in
from dotfuse.dialects.dims.binding import SizeError
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.generate import generate_inputs
from dotfuse.dialects.ir.arguments import bind_arguments, lens_of
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.interface import binder_of
from dotfuse.dialects.program import Program
from dotfuse.tools.onnxruntime_peer import ONNXRUNTIME
from dotfuse.tools.sizes import describe_sizes, sizes_for
from dotfuse.tools.verification.coverage import Coverage
from dotfuse.tools.verification.judges import Against, expected_outputs
from dotfuse.tools.verification.results import Check

Judge: TypeAlias = Callable[[Mapping[str, Array], Sequence[Array] | None, bool], list[Check]]
"""Checks one call. It takes the inputs, any expected outputs from outside dotfuse, and whether an
error should become a failed check and not be raised."""


@dataclass(frozen=True)
class Trial:
    """The program on one set of inputs. `wholes` are as `Checker.judge` gives them."""

    inputs: Mapping[str, Array]
    wholes: Sequence[Check]


class Trials:
    """Keeps the check of every size, and the inputs of only the trial that is to be explained."""

    def __init__(
        self,
        original: Program,
        given: Mapping[str, Any],
        against: Against | None,
        seed: int,
        progress: Callable[[str], None],
    ) -> None:
        self._original, self._given, self._against = original, given, against
        self._seed, self._progress = seed, progress
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self._kept: Trial | None = None

    @property
    def telling(self) -> Trial:
        """The trial to report: the first that failed, or the very first if all passed."""
        assert self._kept is not None
        return self._kept

    def first_inputs(self, program: Program, typical: Mapping[str, int]) -> dict[str, Array]:
        """A whole set of inputs. Sizes that the given inputs do not decide are near typical."""
        if not program.dims:
            return self._inputs(program)
        binder, free = binder_of(program.get_main_module()), self._free(program)
        lens = {name: lens_of(name, value) for name, value in self._given.items()}
        wanted = {dim.name: typical[dim.name] for dim in free if dim.name in typical}
        try:
            sizes = binder.complete(lens, wanted)
        except SizeError:
            sizes = binder.complete(lens)
        return self._inputs(program.with_dims(sizes.by_name))

    def check(self, inputs: Mapping[str, Array], judge: Judge, *, catch: bool) -> None:
        self._add(self._trial(inputs, judge, catch))

    def check_other_sizes(
        self,
        program: Program,
        first: Mapping[str, Array],
        grids: Sequence[Sequence[int]],
        judge: Judge,
    ) -> None:
        """Checks the sizes that `Coverage` chooses, unless saved outputs or inputs fix them all."""
        if not (free := self._free(program)) or self._against not in (None, ONNXRUNTIME):
            return
        coverage = Coverage(program, sizes_for(program, first), free, grids)
        self.notes += coverage.notes
        for point in coverage.points:
            self._progress(f"checking {describe_sizes(point)}")
            try:
                trial = self._trial(self._inputs(program.with_dims(point)), judge, catch=True)
                whole = trial.wholes[0]
                reason = "" if whole.passed or whole.differs else "no expected value is finite"
            except InputError as error:  # Not the target's, which fails a check instead.
                reason = str(error).splitlines()[0]
            if reason:
                self.notes.append(f"{describe_sizes(point)} was skipped: {reason}")
            else:
                self._add(trial)

    def _free(self, program: Program) -> list[Dim]:
        shapes = program.get_parameter_shapes()
        decided = dims_in(n for name in shapes if name in self._given for n in shapes[name].lens)
        return [dim for dim in program.dims.values() if dim not in decided]

    def _inputs(self, pinned: Program) -> dict[str, Array]:
        inputs = generate_inputs(pinned, self._given, self._seed)
        return bind_arguments(pinned.get_parameter_shapes(), inputs)

    def _trial(self, inputs: Mapping[str, Array], judge: Judge, catch: bool) -> Trial:
        original, against = self._original, self._against
        expected = None if against is None else expected_outputs(against, original, inputs)
        sizes = sizes_for(original, inputs)
        return Trial(inputs, [replace(x, sizes=sizes) for x in judge(inputs, expected, catch)])

    def _add(self, trial: Trial) -> None:
        self.checks.append(trial.wholes[0])
        if self._kept is None or (self._kept.wholes[0].passed and not trial.wholes[0].passed):
            self._kept = trial
