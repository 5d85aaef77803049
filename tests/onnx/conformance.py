"""Runs ONNX's node cases: `python -m tests.onnx.conformance --target cpu`.

A compile has a fixed cost, so many cases are merged into one program. With `--results FILE` the
outcomes are kept, and a later run goes on where this one stopped. With `--open`, every axis of
every input is a dimension of its own, which stays open.
"""

import argparse
import json
import re
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import dotfuse
from dotfuse.dialects.dims import NeedsNumberError
from dotfuse.dialects.dims.binding import SizeError
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.files import write_atomically
from dotfuse.dialects.ir.interface import binder_of
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ir.lengths import trim_results
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.dialects.onnx.importer import parse_for_inputs
from dotfuse.dialects.onnx.model import Model
from tests.onnx.support import peer

_BATCH_INSTRUCTIONS = 1500
_BATCH_PROGRAMS = 60
# onnx 1.24 corrected the outputs of these, to what onnxruntime computes.
_MISTAKEN_BEFORE_1_24 = {
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
# Their stored outputs are one draw of numpy's generator, which ONNX does not ask others to match.
DRAWN = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")


@dataclass
class Case:
    name: str
    model: onnx.ModelProto | Path
    inputs: dict
    outputs: list
    rtol: float = 1e-3
    atol: float = 1e-7

    @property
    def arguments(self):
        return {**self.inputs, KEY: np.zeros(2, np.uint32)}

    def judge(self, results):
        """By the comparison that ONNX's own test runner makes."""
        got = results[: len(self.outputs)]
        if DRAWN.fullmatch(self.name):
            kinds = [[(x.dtype, x.shape) for x in side] for side in (got, self.outputs)]
            return "drawn" if kinds[0] == kinds[1] else "wrong", ""
        try:
            Runner.assert_similar_outputs(self.outputs, got, self.rtol, self.atol)
        except AssertionError as error:
            verdict = "closer" if self._is_closer_than_stored(got) else "wrong"
            return verdict, " ".join(str(error).split())[:400]
        return "passed", ""

    def _is_closer_than_stored(self, results):
        """A few stored outputs carry rounding errors as large as their own tolerance. This tells
        whether the results are within it of ONNX's reference in f64, and nearer than those."""
        plain = {case.name: case for case in node_cases()}.get(self.name.split("_expanded")[0])
        if plain is None:
            return False
        wide = {
            k: x.astype(np.float64) if x.dtype.kind == "f" else x for k, x in self.inputs.items()
        }
        try:
            exact = ReferenceEvaluator(plain.model).run(None, wide)
        except Exception:  # Then nothing excuses the results.
            return False
        rows = list(zip(results, self.outputs, map(np.asarray, exact), strict=True))
        return all(
            (got.dtype, got.shape) == (stored.dtype, stored.shape) == (stored.dtype, true.shape)
            and got.dtype.kind == "f"
            and np.allclose(got, true, self.rtol, self.atol)
            for got, stored, true in rows
        ) and np.linalg.norm(rows[0][0] - rows[0][2]) < np.linalg.norm(rows[0][1] - rows[0][2])


@cache
def node_cases():
    """The cases whose inputs and outputs are all numeric tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases()
    cases = []
    for case in found:
        graph, ((inputs, outputs),) = case.model.graph, case.data_sets
        types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
        if not {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}.intersection(types):
            named = {info.name: _array(x) for info, x in zip(graph.input, inputs, strict=False)}
            expected = list(map(_array, outputs))
            if case.name in _MISTAKEN_BEFORE_1_24 and onnx.__version__.startswith("1.23."):
                expected = peer(case.model).run(None, named)
            cases.append(Case(case.name, case.model, named, expected, case.rtol, case.atol))
    return sorted(cases, key=lambda case: case.name)


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def opened(model, kept=()):
    """A copy whose inputs, but for those that are kept, have no fixed or named dimension."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for info in copy.graph.input:
        for dim in () if info.name in kept else info.type.tensor_type.shape.dim:
            dim.Clear()
    return copy


def _imported(case, is_open):
    """An input whose value decides a shape is a constant, whether the others are open or not."""
    program = parse_for_inputs(Model.open(case.model), case.inputs)
    if is_open:
        values = program.source.constants
        program = dotfuse.parse_onnx(opened(case.model, values), input_values=values)
        binder_of(program.get_main_module()).bind({k: x.shape for k, x in case.arguments.items()})
    return program


def outcomes(cases, target, is_open=False, **options):
    """Yields each case's name, its verdict and why.

    A verdict is passed, closer, drawn, refused, wrong or failed. An open import may also be
    `pinned`, if it needs a size, or `excluded`, if its requirements leave out its shapes.
    """
    batch, size = {}, 0
    for case in cases:
        try:
            program = _imported(case, is_open)
            if target == "ref":
                arguments = {name: case.arguments[name] for name in program.get_parameter_shapes()}
                yield case.name, *case.judge(program.eval(arguments))
                continue
        except dotfuse.DotfuseError as error:
            yield case.name, *_stopped_by(error)
            continue
        key = structure_key(program.get_main_module())
        size += 0 if key in batch else sum(map(len, program.modules))
        batch.setdefault(key, (program, []))[1].append(case)
        if size >= _BATCH_INSTRUCTIONS or len(batch) >= _BATCH_PROGRAMS:
            yield from _run_together(list(batch.values()), target, options)
            batch, size = {}, 0
    if batch:
        yield from _run_together(list(batch.values()), target, options)


def assert_all_pass(cases, target, **options):
    found = list(outcomes(cases, target, **options))
    faults = [": ".join(outcome) for outcome in found if outcome[1] != "passed"]
    assert len(found) == len(cases) > 0 and not faults, "\n".join(faults)


def _stopped_by(error):
    verdict = "refused" if isinstance(error, UnsupportedError) else "failed"
    verdict = {NeedsNumberError: "pinned", SizeError: "excluded"}.get(type(error), verdict)
    return verdict, " ".join(str(error).split())[:600]


def _run_together(batch, target, options):
    """Each entry is a program and the cases that import to it. A batch that fails is halved."""
    try:
        executable = dotfuse.compile(_merged(p for p, _ in batch), target, cache=False, **options)
        found = [
            outcome
            for turn in range(max(len(cases) for _, cases in batch))
            for outcome in _run_once(executable, batch, turn)
        ]
    except Exception as error:
        found = [(case.name, *_stopped_by(error)) for case in batch[0][1]]
        if half := len(batch) // 2:
            halves = (batch[:half], batch[half:])
            found = [outcome for part in halves for outcome in _run_together(part, target, options)]
    return found


def _merged(programs):
    main, results = dotfuse.Module("main"), []
    for position, program in enumerate(programs):
        dims = {name: dim.named(f"{position}/{name}") for name, dim in program.dims.items()}
        module = program.get_main_module().copy(dims=dims)
        shapes = module.get_parameter_shapes()
        inputs = [main.add_parameter(f"{position}/{name}", shapes[name]) for name in sorted(shapes)]
        results += dotfuse.Builder(main).inline(module, inputs)
    main.add_return(results)
    return dotfuse.Program(main)


def _run_once(executable, batch, turn):
    arguments = {
        f"{position}/{name}": cases[turn % len(cases)].arguments[name]
        for position, (program, cases) in enumerate(batch)
        for name in program.get_parameter_shapes()
    }
    results = iter(executable.run(arguments))
    for program, cases in batch:
        names = program.get_main_module().result_names
        own = trim_results(names, [next(results) for _ in names])
        if turn < len(cases):
            yield cases[turn].name, *cases[turn].judge(own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ref")
    parser.add_argument("--portable", action="store_true")
    parser.add_argument("--open", action="store_true", help="leave every dimension open")
    parser.add_argument("--match", default="", help="only cases whose name matches this pattern")
    parser.add_argument("--results", type=Path, help="keep outcomes here, and skip those it has")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after about this long")
    flags = parser.parse_args()
    deadline = time.monotonic() + flags.seconds
    cases = [case for case in node_cases() if re.search(flags.match, case.name)]
    kept = json.loads(flags.results.read_text()) if flags.results and flags.results.exists() else {}
    done = {
        name: outcome for name, outcome in kept.items() if outcome[0] not in ("wrong", "failed")
    }
    waiting = (case for case in cases if case.name not in done and time.monotonic() < deadline)
    options = {"portable": True} if flags.portable else {}
    try:
        for name, *outcome in outcomes(waiting, flags.target, flags.open, **options):
            kept[name] = outcome
            if outcome[0] != "passed":
                print(name, *outcome, sep=": ", flush=True)
    finally:
        if flags.results:
            write_atomically(flags.results, json.dumps(kept, indent=0, sort_keys=True))
    counts = Counter(kept.get(case.name, ["not run"])[0] for case in cases)
    print(f"{flags.target}: {len(cases)} cases,", ", ".join(f"{n} {k}" for k, n in counts.items()))
    return 1 if counts["wrong"] or counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
