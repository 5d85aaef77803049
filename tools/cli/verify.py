"""`dotfuse verify`."""

import shlex
import tempfile
from argparse import Namespace
from pathlib import Path

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import make_directory
from dotfuse.runtime.executable import load
from dotfuse.tools.arrays import read_inputs
from dotfuse.tools.cli import FAILED_VERIFICATION
from dotfuse.tools.cli.compiling import PRECISION_FLAGS
from dotfuse.tools.cli.console import Console
from dotfuse.tools.cli.request import Request
from dotfuse.tools.onnxruntime_peer import ONNXRUNTIME
from dotfuse.tools.verification.checker import matching_patterns
from dotfuse.tools.verification.judges import Against
from dotfuse.tools.verification.results import Reproducer
from dotfuse.tools.verification.verify import verify

_TOLERANCES = ("rms_tol", "rel_tol", "atol", "rtol")


def run(options: Namespace, console: Console) -> int:
    request = Request(options, console)
    compiled = load(options.compiled) if options.compiled else None
    programs = request.programs_like(compiled) if compiled else request.programs
    if options.input and len(programs) > 1:
        programs = [request.choose(programs)]
    against = _against(options.against)
    if against not in (None, ONNXRUNTIME) and len(programs) > 1:
        raise InputError("saved outputs are of one size; choose it with --input or --dim")
    if options.reproducer:
        request.keep_inputs(options.reproducer / name for name in Reproducer.FILES)
        make_directory(options.reproducer)
    texts, records = [], []
    for program in programs:
        result = verify(
            program,
            None if compiled else request.target,
            request.given_for(program),
            mode=options.mode or ("bisect" if options.reproducer else "whole"),
            precision=request.precision(program),
            compiled=compiled,
            against=against,
            ref_use_double=options.ref_use_double,
            seed=options.seed,
            cache=not options.no_cache,
            progress=console.phase,
            **{name: getattr(options, name) for name in _TOLERANCES},
        )
        texts.append(str(result))
        records.append(result.to_json())
        if result.fault and result.fault.reproducer:
            limits = result.tolerances
            flags = [f"--target={result.target}", f"--rms-tol={limits.rms}"]
            flags += [f"--rel-tol={limits.relative}"]
            flags += [f"--atol={limits.atol}", f"--rtol={limits.rtol}"] * limits.elementwise
            records[-1]["reproduce"] = command = _save(result.fault.reproducer, options, flags)
            texts.append(f"To reproduce it alone: {command}")
            break
    passed = all(record["passed"] for record in records)
    several = {"passed": passed, "specializations": records}
    console.result("\n".join(texts), records[0] if len(programs) == 1 else several)
    return 0 if passed else FAILED_VERIFICATION


def _against(specifications: list[str]) -> Against | None:
    if ONNXRUNTIME in specifications and len(specifications) > 1:
        raise InputError("--against takes either onnxruntime or files of saved outputs")
    if ONNXRUNTIME in specifications:
        return ONNXRUNTIME
    return read_inputs(specifications, "--against") if specifications else None


def _save(reproducer: Reproducer, options: Namespace, flags: list[str]) -> str:
    """Gives the command that verifies it as the whole was verified."""
    folder = options.reproducer or Path(tempfile.mkdtemp(prefix="dotfuse-reproducer-"))
    model, inputs = map(str, reproducer.save(folder))
    switches = (*PRECISION_FLAGS, "portable", "tf32", "plain_f32", "ref_use_double")
    flags = flags + [f"--{name.replace('_', '-')}" for name in switches if getattr(options, name)]
    for name in ("arch", "tuning", "percentile", "block_size"):
        value = getattr(options, name)
        flags += [f"--{name.replace('_', '-')}={value}"] if value else []
    kept = matching_patterns(reproducer.program, options.keep_float)
    flags += [f"--keep-float={pattern}" for pattern in kept]
    flags += ["--calibration", inputs] if options.int8 or options.fp8 or options.calibration else []
    return shlex.join(["dotfuse", "verify", model, "--input", inputs, *flags])
