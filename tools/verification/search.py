"""Checking parts of a program, to find the instruction where a failure starts."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.printer import Printer
from dotfuse.dialects.program import Program
from dotfuse.tools.cuts import Cut, body, is_source, is_view, live_values, needed_by
from dotfuse.tools.sizes import all_sizes_for
from dotfuse.tools.verification.checker import Checker
from dotfuse.tools.verification.reference import visit_values
from dotfuse.tools.verification.results import Check, Reproducer

Finding = tuple[Instruction, Reproducer]


class Search:
    """Each of the three ways gives the instruction with a reproducer, or None if no part fails."""

    def __init__(self, checker: Checker, program: Program, inputs: Mapping[str, Any]) -> None:
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self._checker, self._program, self._inputs = checker, program, inputs
        self._main = program.get_main_module()
        self._names = Printer(self._main).names
        self._arguments = dict(
            zip(self._main.bound_parameters, (inputs[name] for name in sorted(inputs)), strict=True)
        )

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return all_sizes_for(self._program, self._inputs)

    def per_instruction(self, whole_fails: bool) -> Finding | None:
        """Each instruction alone, on the values that the reference gave it."""
        findings: list[Finding] = []

        def check(instruction: Instruction, values: Mapping[Instruction, Any]) -> None:
            if is_source(instruction) or is_view(instruction) or instruction.name == "@return":
                return
            cut = Cut([instruction], [instruction])
            alone = Reproducer(cut.program, cut.inputs(values, self._sizes))
            self.checks.append(self._check(self._label(instruction), cut, alone.inputs))
            if not self.checks[-1].passed and not findings:
                findings.append((instruction, alone))

        visit_values(self._program, self._inputs, check)
        if whole_fails and not findings:
            self.notes.append(
                "Every instruction is right alone: the fault vanishes once intermediates are "
                "exposed, which changes fusion, or small errors add up. Use --bisect."
            )
        return findings[0] if findings else None

    def reduce(self, whole_fails: bool) -> Finding | None:
        """Every prefix, longest first."""
        instructions = body(self._main)
        lengths = _lengths(instructions)
        failing = lengths[-1:] if whole_fails else []
        failing += [n for n in reversed(lengths[:-1]) if self._prefix_fails(instructions, n)]
        return self._shrink(instructions, failing[-1]) if failing else None

    def bisect(self, whole_fails: bool) -> Finding | None:
        """A binary search for the shortest prefix that fails."""
        instructions = needed_by(self._main, self._main.results)
        lengths = _lengths(instructions)
        if not whole_fails or not lengths:
            return None
        first = bisect_left(lengths[:-1], True, key=lambda n: self._prefix_fails(instructions, n))
        return self._shrink(instructions, lengths[first])

    def _prefix_fails(self, instructions: Sequence[Instruction], length: int) -> bool:
        cut = Cut(instructions[:length], live_values(instructions, length))
        label = f"the prefix ending at {self._label(instructions[length - 1])}"
        self.checks.append(self._check(label, cut, self._reproducer(cut).inputs))
        return not self.checks[-1].passed

    def _shrink(self, instructions: Sequence[Instruction], length: int) -> Finding:
        """The fewest instructions that lead up to a failing prefix's last one, and still fail."""
        culprit = instructions[length - 1]
        cone = [found for found in needed_by(self._main, [culprit]) if not is_source(found)]

        def fails(size: int, exposed: bool = False) -> bool:
            cut = Cut(cone[-size:], cone[-size:] if exposed else [culprit])
            label = f"{size} instruction(s) up to {self._label(culprit)}"
            return not self._check(label, cut, self._reproducer(cut).inputs).passed

        passing, size = 0, 1
        while not fails(size):
            if size == len(cone):
                self.notes.append("It fails only beside the other values that are live there.")
                prefix = Cut(instructions[:length], live_values(instructions, length))
                return culprit, self._reproducer(prefix)
            passing, size = size, min(2 * size, len(cone))
        size = bisect_left(range(size), True, lo=passing + 1, key=fails)
        if size > 1:
            together = f"It is right alone, and wrong with the {size - 1} instruction(s) before it"
            self.notes.append(
                f"{together}, from {self._label(cone[-size])}. "
                + (
                    "Their errors add up."
                    if fails(size, exposed=True)
                    else "The fault vanishes once their intermediates are exposed as outputs, "
                    "which changes fusion: suspect the fused code."
                )
            )
        return culprit, self._reproducer(Cut(cone[-size:], [culprit]))

    def _reproducer(self, cut: Cut) -> Reproducer:
        values = dict(self._arguments)
        if computed := [source for source in cut.sources if source not in values]:
            upstream = Cut(needed_by(self._main, computed), computed)
            results = upstream.program.eval(upstream.inputs(values, self._sizes))
            values.update(zip(computed, results, strict=True))
        return Reproducer(cut.program, cut.inputs(values, self._sizes))

    def _check(self, label: str, cut: Cut, inputs: Mapping[str, Any]) -> Check:
        names = [self._names[result] for result in cut.results]
        return self._checker.part(label, cut.program, inputs, names)

    def _label(self, instruction: Instruction) -> str:
        name = self._names[instruction]
        origin = [node for node in instruction.origin if node != name]
        return f"{name} = {instruction.name}" + (f" ({', '.join(origin)})" if origin else "")


def _lengths(instructions: Sequence[Instruction]) -> list[int]:
    """The lengths of the prefixes that end in a computed value."""
    return [n for n, last in enumerate(instructions, 1) if not is_source(last)]
