"""`dotfuse perf`."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import asdict

from dotfuse.runtime.signature import describe_fallbacks
from dotfuse.tools.cli.console import Console, table
from dotfuse.tools.cli.request import Request
from dotfuse.tools.profile import OpTime, Profile, format_seconds, profile


def run(options: Namespace, console: Console) -> None:
    request = Request(options, console)
    if request.is_compiled:
        executable = request.load()
    else:
        executable = request.compile([request.quantized(request.program)])
    inputs = request.inputs_for(executable)
    console.phase("measuring")
    measured = profile(executable, inputs, options.seconds)
    sections = [_ops(measured), _roots(measured)] if measured.ops else []
    if fallbacks := executable.signature.fallbacks:
        sections.append(describe_fallbacks(fallbacks))
    record = {
        "target": executable.signature.target,
        "device": executable.device.name,
        "host_to_host": asdict(measured.host_to_host),
        "latency": asdict(measured.latency),
        "throughput": asdict(measured.throughput),
        "dispatches": len(measured.dispatch_seconds),
        "fallbacks": {op.name: op.fallback for op in fallbacks},
        "mlir_ops": [
            asdict(x.op)
            | {"seconds": x.seconds, "tflops": x.teraflops, "gbps": x.gigabytes_per_second}
            for x in measured.ops
        ],
    }
    console.result("\n\n".join([*sections, _calls(measured, executable.device.name)]), record)


def _ops(measured: Profile) -> str:
    total = sum(measured.dispatch_seconds)
    rows = [
        (
            *(x.op.name, x.op.root, format_seconds(x.seconds), f"{x.seconds / total:.1%}"),
            *(f"{x.teraflops:.3f}", f"{x.gigabytes_per_second:.1f}", _nodes(x)),
        )
        for x in measured.ops
    ]
    heading = ("mlir_op", "root", "time", "share", "TFLOP/s", "GB/s", "from")
    return table([heading, *rows], right=range(2, 6))


def _nodes(timed: OpTime) -> str:
    nodes = timed.op.origin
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


def _calls(measured: Profile, device: str) -> str:
    timings = {
        "host to host": measured.host_to_host,
        "data on the device, one call in flight": measured.latency,
        "data on the device, several in flight": measured.throughput,
    }
    rows = [
        (label, format_seconds(found.median), format_seconds(found.tail), found.samples)
        for label, found in timings.items()
    ]
    return table([(f"a call on {device}", "median", "99%", "samples"), *rows], right=range(1, 4))
