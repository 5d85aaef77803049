"""`dotfuse tune`."""

from argparse import Namespace
from dataclasses import asdict, astuple

from dotfuse.dialects.errors import InputError
from dotfuse.pipelines.pipeline import has_gpu_kernels
from dotfuse.pipelines.targets import DeviceTarget
from dotfuse.pipelines.tuning.problems import tunable_ops
from dotfuse.pipelines.tuning.record import add_tilings, default_record, read_tuning
from dotfuse.pipelines.tuning.search import Outcome, Search
from dotfuse.pipelines.tuning.trials import Subject
from dotfuse.tools.cli.console import Console, table
from dotfuse.tools.cli.request import Request
from dotfuse.tools.profile import format_seconds
from dotfuse.tools.sizes import narrowed

_BAR = 24


def run(options: Namespace, console: Console) -> None:
    path = options.tuning or default_record()
    options.tuning = None  # It is written here, and need not exist yet.
    request = Request(options, console)
    if options.arch or options.portable:
        raise InputError("tune measures scheduled kernels on a device; drop --arch and --portable")
    target = request.target
    if not isinstance(target, DeviceTarget) or not has_gpu_kernels(target.device):
        raise InputError(
            f"{target.name} has no tilings to tune; give --target cuda, rocm or vulkan"
        )
    if path == default_record():
        path.parent.mkdir(parents=True, exist_ok=True)
    request.check_output(path)
    if path.exists():
        read_tuning(target.device, path)  # A damaged record is refused before the work, not after.

    subjects = {
        problem: Subject.of(op)
        for program in request.programs
        for problem, op in tunable_ops(narrowed(request.quantized(program)), target.device).items()
    }
    search = Search(subjects, target.device, seconds=options.seconds, candidates=options.candidates)
    for done, outcome in enumerate(search, 1):
        if outcome.seconds:
            add_tilings(path, target.device, {outcome.problem.key: outcome.best})
        console.phase(f"[{'#' * (_BAR * done // len(search)):{_BAR}}] {done}/{len(search)} trials")

    outcomes = list(search.outcomes.values())
    for outcome in outcomes:
        for reason in set(outcome.rejected.values()):
            console.warn(f"a tiling of {outcome.problem.key} was rejected: {reason}")
    measured = [outcome for outcome in outcomes if outcome.default in outcome.seconds]
    heading = ("problem", "tried", "default", "best", "unit, m, n, k, groups, stages")
    summary = f"tuned {len(measured)} of {len(outcomes)} problems; the record is {path}"
    console.result(
        f"{table([heading, *map(_row, measured)], right=(1, 2, 3))}\n\n{summary}",
        {"record": str(path), "problems": list(map(_entry, outcomes))},
    )


def _row(outcome: Outcome) -> tuple[object, ...]:
    times = (format_seconds(outcome.seconds[tiling]) for tiling in (outcome.default, outcome.best))
    best = " ".join(map(str, astuple(outcome.best)))
    return (outcome.problem.key, len(outcome.seconds), *times, best)


def _entry(outcome: Outcome) -> dict[str, object]:
    trials = [asdict(tiling) | {"seconds": seconds} for tiling, seconds in outcome.seconds.items()]
    return {"problem": outcome.problem.key, "default": asdict(outcome.default), "trials": trials}
