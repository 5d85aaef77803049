"""What a verification found, as objects, as text and as JSON."""

from __future__ import annotations

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dotfuse.dialects.files import PathLike, make_directory, write_atomically
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.program import Program, format_program
from dotfuse.tools.arrays import write_arrays
from dotfuse.tools.sizes import describe_sizes
from dotfuse.tools.verification.compare import Comparison
from dotfuse.tools.verification.tolerances import Tolerances

_LARGEST_AS_TEXT = 1 << 20
_WIDTH = 100


@dataclass(frozen=True)
class Check:
    """One program, or one part of it, compiled and compared with the reference."""

    label: str
    outputs: tuple[Comparison, ...] = ()
    error: str = ""
    """Why there is nothing to compare, if that is so."""
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The size of each open dimension, if this is a check of the whole program."""

    @property
    def passed(self) -> bool:
        return not self.error and all(output.passed for output in self.outputs)

    @property
    def differs(self) -> bool:
        """Whether the target failed or was wrong, as opposed to having no values to compare."""
        return bool(self.error) or any(output.differs for output in self.outputs)

    @property
    def complaint(self) -> str:
        """The first thing that is wrong."""
        problems = (f"{x.name}: {problem}" for x in self.outputs for problem in x.problems)
        return self.error or next(problems, "")

    def __str__(self) -> str:
        where = f" at {describe_sizes(self.sizes)}" if self.sizes else ""
        lines = [f"{'ok' if self.passed else 'FAILED'}: {self.label}{where}"]
        lines += [f"  {line}" for line in self.error.splitlines()]
        for output in self.outputs:
            figures = f"relative error {output.relative_error:.3g}, rms {output.rms:.3g}"
            compared = not math.isnan(output.rms)
            lines.append(f"  {output.name} {output.shape}" + (f": {figures}" if compared else ""))
            lines += [f"    {problem}" for problem in output.problems]
            lines += [f"    warning: {warning}" for warning in output.warnings]
        return "\n".join(lines)


@dataclass(frozen=True)
class Reproducer:
    """A small program, and inputs on which it fails alone."""

    FILES = ("program.dfir", "program.dfp", "inputs.npz")

    program: Program
    inputs: dict[str, Array]

    def save(self, directory: PathLike) -> tuple[Path, Path]:
        """Writes the program, as text unless its weights are large, and the inputs."""
        text, saved, inputs = map(make_directory(directory).joinpath, self.FILES)
        literals = (found.literal for module in self.program.modules for found in module)
        if sum(value.nbytes for value in literals if value is not None) > _LARGEST_AS_TEXT:
            model = saved
            self.program.save(model)
        else:
            model = text
            write_atomically(model, format_program(self.program, full=True, origins=True) + "\n")
        write_arrays(inputs, self.inputs)
        return model, inputs


@dataclass(frozen=True)
class Fault:
    """The instruction where a failure starts or, if it was not searched for, where it shows."""

    instruction: Instruction
    mlir_ops: tuple[str, ...]
    """The fused groups that hold it when the whole program is compiled."""
    reproducer: Reproducer | None = None
    """Present exactly when the start was searched for."""

    def __str__(self) -> str:
        heading = "Failure starts at:" if self.reproducer else "The wrong output is computed by:"
        lines = [f"{heading} {self.instruction}"]
        for label, names in (("node", self.instruction.origin), ("mlir_op", self.mlir_ops)):
            lines += [f"  {label}: {', '.join(names)}"] if names else []
        return "\n".join(lines)


@dataclass(frozen=True)
class Verification:
    """The first check is of the whole program, at the first size that failed if any did."""

    target: str
    tolerances: Tolerances
    checks: tuple[Check, ...]
    fault: Fault | None = None
    notes: tuple[str, ...] = ()
    against: str | None = None
    """What gave the expected outputs, if not the reference."""
    sizes: tuple[Check, ...] = ()
    """For an open program, the check of the whole at each size."""
    calls: tuple[Check, ...] = ()
    """For a stateful program, the check of each call, up to the first that failed."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def outputs(self) -> tuple[Comparison, ...]:
        """The comparison of each output of the whole program."""
        return self.checks[0].outputs

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        whole, *parts = self.checks
        failed = [check for check in parts if not check.passed]
        lines = [str(whole), *self._size_lines(), *self._call_lines()]
        lines += [f"FAILED: {check.label}: {check.complaint}" for check in failed]
        lines += [f"{len(parts) - len(failed)} of {len(parts)} parts passed"] if parts else []
        lines += [str(self.fault)] if self.fault else []
        limits = f"relative error {self.tolerances.relative:g}, rms {self.tolerances.rms:g}"
        if self.tolerances.elementwise:
            limits += f", atol {self.tolerances.atol:g}, rtol {self.tolerances.rtol:g}"
        where = f"on {self.target}" + (f" against {self.against}" if self.against else "")
        verdict = f"{'PASSED' if self.passed else 'FAILED'} {where} (limits: {limits})"
        return "\n".join([*lines, *self.notes, verdict])

    def _size_lines(self) -> list[str]:
        if len(self.sizes) < 2:
            return []
        names = _listed(self.sizes[0].sizes)
        ordered = sorted(self.sizes, key=lambda check: tuple(check.sizes.values()))
        passed = [_listed(check.sizes.values()) for check in ordered if check.passed]
        failed = [_listed(check.sizes.values()) for check in ordered if not check.passed]
        errors = (x.relative_error for check in ordered if check.passed for x in check.outputs)
        worst = max((error for error in errors if not math.isnan(error)), default=0)
        lines = [f"FAILED at {len(failed)} size(s) of {names}: {', '.join(failed)}"] * bool(failed)
        if passed:
            lines.append(
                f"ok at {len(passed)} size(s) of {names}, with a relative error of at most "
                f"{worst:.3g}: {', '.join(passed)}"
            )
        return [textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in lines]

    def _call_lines(self) -> list[str]:
        def worst(check: Check) -> float:
            errors = (x.relative_error for x in check.outputs if not math.isnan(x.relative_error))
            return max(errors, default=0)

        others = (check for check in self.calls if check is not self.checks[0])
        return [f"ok: {check.label}: relative error {worst(check):.3g}" for check in others]

    def to_json(self) -> dict[str, Any]:
        fault = self.fault and {
            "instruction": str(self.fault.instruction),
            "nodes": list(self.fault.instruction.origin),
            "mlir_ops": list(self.fault.mlir_ops),
            "is_start": self.fault.reproducer is not None,
        }
        return {
            "passed": self.passed,
            "target": self.target,
            "against": self.against,
            "tolerances": dataclasses.asdict(self.tolerances),
            "checks": list(map(_check_json, self.checks)),
            **({"sizes": list(map(_check_json, self.sizes))} if self.sizes else {}),
            **({"calls": list(map(_check_json, self.calls))} if self.calls else {}),
            "fault": fault,
            "notes": list(self.notes),
        }


def _listed(items: Iterable[object]) -> str:
    first, *others = map(str, items)
    return f"({','.join([first, *others])})" if others else first


def _check_json(check: Check) -> dict[str, Any]:
    return {
        "label": check.label,
        **({"sizes": dict(check.sizes)} if check.sizes else {}),
        "passed": check.passed,
        "error": check.error or None,
        "outputs": [_output_json(output) for output in check.outputs],
    }


def _output_json(output: Comparison) -> dict[str, Any]:
    figures = ("rms", "relative_error", "largest_difference")
    return {
        "name": output.name,
        "shape": str(output.shape),
        "passed": output.passed,
        **{key: n if math.isfinite(n := getattr(output, key)) else None for key in figures},
        "excused": output.excused,
        "problems": list(output.problems),
        "warnings": list(output.warnings),
    }
