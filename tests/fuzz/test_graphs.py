"""Random graphs on the reference: each pass keeps the result, and the stored forms round-trip."""

import tempfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

import dotfuse as df
from dotfuse.dialects.ir.operator import OPERATORS
from dotfuse.dialects.program import format_program
from dotfuse.pipelines.passes import PASSES
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from tests.fuzz.rules import case_of, cases, seeded


def assert_round_trips(program):
    assert df.parse_text(format_program(program, full=True)) == program
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := f"{folder}/saved.dfp")
        assert df.Program.load(path) == program


def assert_pipeline_keeps_results(case):
    def check(applied, program):
        assert not case.complaint(program.eval(case.inputs)), f"after {applied.name}"

    program = case.program.copy()
    program.apply([*optimization_passes(), *fusion_passes()], check)
    return program


@seeded(60)
@given(cases())
def test_the_pipeline_keeps_the_result_at_every_step(case):
    assert_round_trips(case.program)
    assert_round_trips(assert_pipeline_keeps_results(case))


@seeded(30)
@given(cases())
def test_each_pass_alone_keeps_the_result(case):
    for name, make_pass in PASSES.items():
        if name not in ("fp_to_double", "keep_last_logits"):  # These exist to change results.
            program = case.program.copy()
            program.apply([make_pass()])
            assert not case.complaint(program.eval(case.inputs)), f"after {name}"


def test_zeros_do_not_pass_for_a_result():
    for seed in range(200):
        case = case_of(seed)
        for want, tolerance in zip(case.expected, case.tolerances, strict=True):
            alone = replace(case, expected=[want], tolerances=[tolerance])
            assert alone.complaint([np.zeros_like(want)]) or not want.astype(float).any(), seed


@pytest.mark.slow
def test_the_rules_reach_every_operator():
    reached = {found.name for seed in range(1000) for found in case_of(seed).graph.module}
    built_in = {name for name, make in OPERATORS.items() if _is_built_in(make)}
    made_by_fusion, only_in_pairs = {"pointwise", "mlir_op"}, {"extend_cache", "cache_positions"}
    assert built_in - reached == made_by_fusion | only_in_pairs


def _is_built_in(make):
    return getattr(make, "func", make).__module__.startswith("dotfuse.dialects")
