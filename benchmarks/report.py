"""Prints results as they come, and keeps all of them in a JSON file."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.results import Kernel, Measure, Result
from dotfuse.dialects.files import write_atomically

_NAME_WIDTH = 34
_LABEL_LENGTH = 90
_REASON_LENGTH = 600


@dataclass(frozen=True)
class Report:
    measures: tuple[Measure, ...]
    json: Path | None
    kernels: int = 10
    """How many of a profile's kernels to print."""
    memory: bool = False

    def stream(self, cases: Iterable[list[Result]]) -> list[Result]:
        results: list[Result] = []
        for case in cases:
            results += case
            save_json(self.json, [asdict(result) for result in results])
            print("\n".join(self._format_case(case)), flush=True)
        devices = {result.device for result in results if result.device}
        print("\nmeasured on:", "; ".join(sorted(devices)) or "nothing", flush=True)
        return results

    def _format_case(self, results: list[Result]) -> Iterable[str]:
        titles = ["error", *(f"{measure} us" for measure in self.measures), "dispatches", "prep s"]
        titles += ["TFLOP/s"] * bool(results[0].flops) + ["peak MB"] * self.memory
        yield "\n" + _row(results[0].case, titles)
        for result in results:
            if result.times:
                yield _row(f" {result.contestant}", self._cells(result))
            for rival, ratios in result.ratios.items():
                cells = [_number(ratios.get(measure), ".2f") for measure in self.measures]
                yield _row(f"   / {rival}", ["", *cells])
            if result.reason:
                verdict = "" if result.status == "ok" else f" {result.status.upper()}"
                yield f" {result.contestant}{verdict}: {result.reason[:_REASON_LENGTH]}"
        for result in results:
            if result.kernels and self.kernels:
                yield from _format_profile(result.contestant, result.kernels, self.kernels)

    def _cells(self, result: Result) -> list[str]:
        cells = [_number(result.error, ".1e")]
        cells += [_number(result.times.get(measure), ",.1f", 1e6) for measure in self.measures]
        cells += [_number(result.dispatches, ".0f"), _number(result.preparation_seconds, ".1f")]
        if result.flops:
            seconds = result.times.get("kernel")
            cells.append(_number(result.flops / seconds if seconds else None, ".1f", 1e-12))
        if self.memory:
            cells.append(_number(result.peak_bytes, ",.0f", 1e-6))
        return cells


def print_geometric_means(
    results: Sequence[Result], measure: Measure, cases: Sequence[str]
) -> None:
    """Only where every case has a ratio: leaving out a failure would flatter the mean."""
    ratios: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for result in results:
        if result.case in cases:
            for rival, by_measure in result.ratios.items():
                if measure in by_measure:
                    ratios[result.contestant, rival].append(by_measure[measure])
    for (contestant, rival), values in ratios.items():
        if len(values) == len(cases):
            mean = statistics.geometric_mean(values)
            summary = f"the geometric mean of {len(cases)} cases, and {max(values):.2f} at worst"
            print(f"{contestant} / {rival}: {mean:.2f}, {summary}")


def save_json(path: Path | None, results: object) -> None:
    if path is not None:
        write_atomically(path, json.dumps({"version": 1, "results": results}, indent=1))


def _format_profile(contestant: str, kernels: list[Kernel], count: int) -> Iterable[str]:
    by_name: defaultdict[str, list[float]] = defaultdict(list)
    for kernel in kernels:
        by_name[kernel.name].append(kernel.seconds * 1e6)
    nodes = {kernel.name: kernel.node for kernel in kernels}
    total = sum(map(sum, by_name.values()))
    yield f" {contestant}: {len(kernels)} kernels, {total:,.1f} us"
    for name, times in sorted(by_name.items(), key=lambda item: -sum(item[1]))[:count]:
        label = f"{name} {nodes[name]}"[:_LABEL_LENGTH].rstrip()
        yield f"  {sum(times):8.1f} ={len(times):3} x{statistics.mean(times):7.1f} {label}"


def _row(name: str, cells: Sequence[str]) -> str:
    return name.ljust(_NAME_WIDTH) + "".join(cell.rjust(13) for cell in cells)


def _number(value: float | None, style: str, scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, style)
