"""`dotfuse perf`."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple
from functools import partial
from typing import TypeAlias

from dotfuse.dialects.dims import is_open, typical
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.state import State
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.signature import Specialization, describe_fallbacks
from dotfuse.runtime.timing import Timing
from dotfuse.tools.cli.console import Console, table
from dotfuse.tools.cli.describing import format_bytes
from dotfuse.tools.cli.request import Request
from dotfuse.tools.profile import Memory, Profile, format_seconds, profile
from dotfuse.tools.sizes import describe_sizes
from dotfuse.tools.steps import Steps
from dotfuse.tools.sweeps import sweep

_Prepared: TypeAlias = tuple[Mapping[str, Array], State | None]
_Call: TypeAlias = tuple[str, Callable[[], _Prepared]]
"""A label, and what makes the call's inputs and state."""
_FILLING_CHUNK = 512
_SAMPLES_FOR_TAIL = 100
"""With fewer, the 99th percentile is no more than the slowest call."""


def run(options: Namespace, console: Console) -> None:
    request = Request(options, console)
    rival = None
    if options.peer:
        from dotfuse.tools.cli.rival import Rival  # It needs the compiler.

        rival = Rival(request)
    if request.is_compiled:
        executable = request.load()
    else:
        executable = request.compile_to_run(
            [request.program] if options.input else request.programs
        )
    is_stateful = bool(executable.signature.specializations[0].state)
    calls = list((_stateful_calls if is_stateful else _calls_of)(request, executable))
    records, rows, rooflines = [], [], []
    for label, prepare in calls:
        console.phase(f"measuring at {label}" if label else "measuring")
        inputs, state = prepare()
        measured = profile(executable, inputs, options.seconds / len(calls), state)
        records.append(_record(executable, measured, inputs))
        rows.append(_row(label, measured))
        if options.roofline and measured.ops:
            console.phase("measuring the device's roofline")
            text, records[-1]["roofline"] = _roofline(executable, measured)
            rooflines.append(f"At {label}:\n{text}" if len(calls) > 1 else text)
        if rival:
            console.phase(
                f"racing {options.peer} at {label}" if label else f"racing {options.peer}"
            )
            records[-1]["against"] = rival.race(
                executable, inputs, label, options.seconds / len(calls)
            )
    fallbacks, device = executable.signature.fallbacks, executable.device.name
    notes = [describe_fallbacks(fallbacks)] if fallbacks else []
    verdict = [rival.verdict()] if rival else []
    if len(calls) > 1:
        heading = (f"a call on {device}", "host to host", "on the device", "several in flight")
        rates = ("dispatches", "TFLOP/s", "GB/s", "memory")
        text = table([(*heading, *rates), *rows], right=range(1, 8))
        if is_stateful and measured.ops:
            notes = [f"Each mlir_op at {label}:", _ops(measured), _roots(measured), *notes]
        console.result("\n\n".join([*rooflines, *notes, text, *verdict]), {"sweep": records})
    else:
        sections = [*(rooflines or [_ops(measured)]), _roots(measured)] if measured.ops else []
        calls_table = _calls(measured, f"{device} at {label}" if label else device)
        sections += [*notes, _memory(measured.memory), calls_table, *verdict]
        console.result("\n\n".join(sections), records[0])


def _calls_of(request: Request, executable: Executable) -> Iterator[_Call]:
    entries = executable.signature.specializations
    entries = (request.entry_of(executable),) if request.is_compiled else entries

    def prepare(entry: Specialization, sizes: Mapping[str, int]) -> _Prepared:
        return request.inputs_for(entry, sizes), None

    for entry in entries:
        for setting in request.settings_of(entry):
            for sizes in sweep(entry, setting):
                yield _label(entry, entries, sizes), partial(prepare, entry, sizes)


def _stateful_calls(request: Request, executable: Executable) -> Iterator[_Call]:
    """The first call, and a single step at the state's typical length or at those asked for."""

    def prepare(steps: Steps, length: int) -> _Prepared:
        state, held = executable.new_state(steps.capacity), 0
        while held < length:
            step = steps.after(held, min(length - held, _FILLING_CHUNK))
            executable.submit(step.inputs, state=state)
            held += step.added
        return (steps.after(held, 1) if held else steps.first()).inputs, state

    firsts, singles = dict[str, Callable[[], _Prepared]](), dict[str, Callable[[], _Prepared]]()
    for setting in request.settings_of(executable.signature.specializations[0]):
        steps = request.steps_for(executable, setting)
        count = steps.first().added
        length = max(typical(setting[steps.past[0].name]), 1) if steps.past else count
        others = {x: n for x, n in setting.items() if not is_open(n) and x not in steps.varying}
        where = f", {describe_sizes(others)}" if others else ""
        firsts[f"a first call of {count}{where}"] = partial(prepare, steps, 0)
        singles[f"a step after {length}{where}"] = partial(prepare, steps, length)
    yield from (firsts | singles).items()


def _label(
    entry: Specialization, entries: Sequence[Specialization], sizes: Mapping[str, int]
) -> str:
    """The inputs that tell the function from the others, one of each shape, and the sizes."""
    telling = [x for x in entry.inputs if any(x.shape != y.input_shapes[x.name] for y in entries)]
    shapes = {str(list(x.shape.lens)): f"{x.name} {x.shape}" for x in reversed(telling)}
    return ", ".join(filter(None, [*reversed(shapes.values()), describe_sizes(sizes)]))


def _record(
    executable: Executable, measured: Profile, inputs: Mapping[str, Array]
) -> dict[str, object]:
    return {
        "target": executable.signature.target,
        "device": executable.device.name,
        "inputs": {name: str(Shape.of(array)) for name, array in inputs.items()},
        "sizes": measured.sizes,
        "host_to_host": asdict(measured.host_to_host),
        "latency": asdict(measured.latency),
        "throughput": asdict(measured.throughput),
        "memory": asdict(measured.memory),
        "dispatches": len(measured.dispatch_seconds),
        "fallbacks": {op.name: op.fallback for op in executable.signature.fallbacks},
        "mlir_ops": [
            asdict(x.op)
            | {"multiplies": x.op.multiplies and str(x.op.multiplies)}
            | {"runs": x.runs, "seconds": x.seconds}
            | {"tflops": x.teraflops, "gbps": x.gigabytes_per_second}
            for x in measured.ops
        ],
    }


def _row(label: str, measured: Profile) -> tuple[object, ...]:
    """The medians, and the rates of all `mlir_op`s together."""
    timings = measured.host_to_host, measured.latency, measured.throughput
    rates = "", ""
    if seconds := sum(x.seconds for x in measured.ops):
        operations = sum(x.runs * x.op.operations for x in measured.ops)
        moved = sum(x.runs * x.op.bytes for x in measured.ops)
        rates = f"{operations / seconds / 1e12:.3f}", f"{moved / seconds / 1e9:.1f}"
    medians = (format_seconds(timing.median) for timing in timings)
    memory = format_bytes(sum(astuple(measured.memory)))
    return (label, *medians, len(measured.dispatch_seconds) or "", *rates, memory)


def _ops(measured: Profile) -> str:
    total = sum(measured.dispatch_seconds)
    rows = [
        (
            *(
                x.op.root,
                _nodes(x.op.origin),
                format_seconds(x.seconds),
                f"{x.seconds / total:.1%}",
            ),
            *(f"{x.teraflops:.3f}", f"{x.gigabytes_per_second:.1f}", x.op.name),
        )
        for x in measured.ops
    ]
    heading = ("root", "node", "time", "share", "TFLOP/s", "GB/s", "mlir_op")
    return table([heading, *rows], right=range(2, 6))


def _roofline(executable: Executable, measured: Profile) -> tuple[str, list[dict[str, object]]]:
    """As a table, and as records."""
    from dotfuse.tools.roofline import Roof, standings  # It needs the compiler.

    found = standings(measured.ops, Roof.measure(executable, [x.op for x in measured.ops]))
    rows = [
        (
            *(x.op.root, _nodes(x.op.origin), x.count, format_seconds(x.seconds), f"{x.share:.1%}"),
            *(format_seconds(x.roofline), f"{x.reach:.0%}", "slow" * x.is_slow, x.limit, x.op.name),
        )
        for x in found
    ]
    heading = ("root", "node", "count", "time", "share", "roofline", "reached", "", "limit")
    records = [vars(x) | {"op": x.op.name, "reach": x.reach, "is_slow": x.is_slow} for x in found]
    return table([(*heading, "mlir_op"), *rows], right=range(2, 7)), records


def _nodes(nodes: Sequence[str]) -> str:
    """The root's comes first."""
    return f"{nodes[0]} and {len(nodes) - 1} more" if len(nodes) > 1 else "".join(nodes)


def _roots(measured: Profile) -> str:
    times: dict[str, list[float]] = defaultdict(list)
    for timed in measured.ops:
        times[timed.op.root].append(timed.seconds)
    groups = sorted(times.items(), key=lambda item: -sum(item[1]))
    groups.append(("all dispatches", list(measured.dispatch_seconds)))
    total = sum(measured.dispatch_seconds)
    rows = [(root, len(t), format_seconds(sum(t)), f"{sum(t) / total:.1%}") for root, t in groups]
    return table([("root", "count", "time", "share"), *rows], right=range(1, 4))


def _memory(memory: Memory) -> str:
    parts = {name.replace("_", " "): size for name, size in asdict(memory).items() if size}
    rows = [(name, format_bytes(size)) for name, size in parts.items()]
    total = ("in all", format_bytes(sum(parts.values())))
    return table([("memory for a call", "size"), *rows, total], right=[1])


def _calls(measured: Profile, device: str) -> str:
    timings = {
        "host to host": measured.host_to_host,
        "data on the device, one call in flight": measured.latency,
        "data on the device, several in flight": measured.throughput,
    }
    rows = [(label, format_seconds(x.median), _tail(x), x.samples) for label, x in timings.items()]
    return table([(f"a call on {device}", "median", "99%", "samples"), *rows], right=range(1, 4))


def _tail(timing: Timing) -> str:
    return format_seconds(timing.tail) if timing.samples >= _SAMPLES_FOR_TAIL else "-"
