"""Dimensions that `measure`, `if` and `loop` define."""

from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.errors import CompilerError, InputError
from dotfuse.dialects.ir.interface import checks_of, narrowing
from dotfuse.pipelines.passes.lengths import settled
from dotfuse.pipelines.pipeline import fusion_passes, named_passes, optimization_passes
from dotfuse.runtime.timing import final_sizes
from tests.dims.measured import BRANCH, LOOP, MEASURE, inputs_for
from tests.planning.simulator import plan_of
from tests.support import assert_close

PROGRAMS = pytest.mark.parametrize("text", [MEASURE, BRANCH, LOOP], ids=["measure", "if", "loop"])


def shapes_at(text, k, flag=True):
    program = df.parse_text(text)
    return [x.shape for x in program.eval(inputs_for(program, k, flag))]


def find(program, name):
    return next(x for x in program.get_main_module() if x.name == name)


def test_the_reference_gives_each_its_size():
    assert shapes_at(MEASURE, 5) == [(3, 5), (5,), (3, 1)]
    assert shapes_at(MEASURE, 0) == [(3, 0), (0,), (3, 1)]
    assert shapes_at(BRANCH, 2) == [(3, 2)]
    assert shapes_at(BRANCH, 2, flag=False) == [(3, 16)]
    assert shapes_at(LOOP, 4) == [(3, 12), (12,)]
    assert shapes_at(LOOP, 4, flag=False) == [(3, 8), (8,)]


@pytest.mark.parametrize(("k", "rule"), [(-1, "0 or more"), (9, "at most 8")])
def test_a_size_out_of_range_names_the_node(k, rule):
    with pytest.raises(InputError, match=f"'line 7' computes the length n as {k}.*{rule}"):
        shapes_at(MEASURE, k)


@PROGRAMS
def test_inputs_bind_none_of_them_and_they_are_stored(text, tmp_path):
    program = df.parse_text(text)
    assert list(program.dims) == ["rows"]
    assert "n" in [dim.name for dim in program.get_main_module().measured_dims]
    program.save(tmp_path / "p.dfp")
    assert df.Program.load(tmp_path / "p.dfp") == program == program.copy()
    assert program.copy().sort().validate() is None


@PROGRAMS
def test_the_passes_keep_the_results(text):
    program, fused = df.parse_text(text), df.parse_text(text)
    fused.apply([*optimization_passes(), *fusion_passes()])
    for k in (0, 1, 5):
        inputs = inputs_for(program, k)
        for got, want in zip(fused.eval(inputs), program.eval(inputs), strict=True):
            assert_close(got, want)


def test_a_requirement_is_checked_once_its_dimensions_are_measured():
    program = df.parse_text(
        MEASURE.replace("x = ", "require n == rows\nx = ", 1).replace("dim n", "dim rows\ndim n")
    )
    main = program.get_main_module()
    assert list(checks_of(main)) == [None, find(program, "measure")]
    assert not narrowing(main)
    assert program.eval(inputs_for(program, 3))[0].shape == (3, 3)
    with pytest.raises(InputError, match=r"needs n == rows, but n is 2 and rows is 3"):
        program.eval(inputs_for(program, 2))


def test_a_definer_lives_as_long_as_its_dimension_is_used():
    program = df.parse_text(MEASURE)
    main = program.get_main_module()
    main.add_return([find(program, "iota")])
    program.apply(named_passes("dead_code_elimination"))
    with pytest.raises(InputError, match=r"cannot remove measure.*iota"):
        main.remove_instruction(find(program, "measure"))
    main.add_return([program.get_parameter("x")])
    program.apply(named_passes("dead_code_elimination"))
    assert not main.measured_dims and len(main) == 3


def test_a_pass_that_moves_a_use_ahead_of_the_definer_is_caught():
    @dataclass
    class Hoist:
        name = "hoist"

        def apply(self, module):
            module.move_instruction(find(program, "iota"), find(program, "measure"))

    program = df.parse_text(MEASURE)
    with pytest.raises(CompilerError, match=r"iota.*measured later"):
        program.apply([Hoist()])
    program.get_main_module().restore_order()
    assert program.validate() is None


def test_a_dimension_has_one_definer():
    twice = MEASURE.replace("cut =", "again = measure[lengths={n}](k)\ncut =", 1)
    assert df.parse_text(twice).validate().name == "measure"


def test_branches_that_come_to_agree_lose_their_dimension():
    program = df.parse_text("""
        dim n
        module main
        x = @param:x -> f32[rows]
        flag = @param:flag -> bool[]
        r = if[lengths={n}](flag, x), [then, else]
        y = get_tuple_elem(r)
        positions = iota[length=n]()
        @return(y, positions)
        module then
        x0 = @param:x0 -> f32[rows]
        module else
        x0 = @param:x0 -> f32[rows]
        y = @literal{1} -> f32[4]
    """)
    pinned = program.with_dims({"rows": 4})
    assert [x.lens for x in pinned.get_output_shapes()] == [(4,), (4,)]
    y, _ = program.with_dims({"rows": 2}).eval({"x": np.float32([1, 2]), "flag": False})
    assert y.shape == (4,)


@PROGRAMS
def test_constants_settle_what_they_decide(text):
    text = text.replace("k = @param:k", "k = @literal{5}").replace("@param:flag", "@literal{false}")
    program = df.parse_text(text)
    known = df.Program(settled(program.get_main_module()))
    assert bool(known.get_main_module().measured_dims) == ("loop" in text)
    inputs = inputs_for(program, 5)
    for got, want in zip(known.eval(inputs), program.eval(inputs), strict=True):
        assert_close(got, want)


def test_measures_that_are_ready_together_stand_side_by_side():
    program = df.parse_text("""
        dim n
        dim m
        dim total
        k = @param:k -> i64[1]
        a = measure[lengths={n}](k)
        first = iota[length=n]()
        sum = reduce_sum[axes={0}](first)
        b = measure[lengths={total}](sum)
        twice = add(k, k)
        c = measure[lengths={m}](twice)
        second = iota[length=m+total]()
    """)
    program.apply(named_passes("gather_measures"))
    names = [x.name for x in program.get_main_module()]
    assert names == ["@param", "add", "measure", "measure", "iota", "reduce_sum", "measure", "iota"]
    assert program.eval({"k": [3]})[0].shape == (9,)


def test_a_module_that_is_inlined_twice_measures_twice():
    inner, program = df.parse_text(MEASURE).get_main_module(), df.Program()
    main, (k, x) = program.get_main_module(), inner.bound_parameters
    build, x = df.Builder(main), main.add_parameter("x", x.shape)
    main.add_return([build.inline(inner, [main.add_parameter(n, k.shape), x])[1] for n in "jk"])
    results = program.eval({"x": np.zeros((1, 8), np.float32), "j": [2], "k": [7]})
    assert [len(x) for x in results] == [2, 7]


@PROGRAMS
@pytest.mark.parametrize("mode", ["per_instruction", "reduce"])
def test_every_part_can_be_verified(text, mode):
    program = df.parse_text(text)
    precision = df.Precision(fp16=True)
    result = df.verify(program, "ref", inputs_for(program, 3), mode=mode, precision=precision)
    assert result.passed and len(result.checks) > 2


def test_a_search_finds_a_fault_after_a_measure():
    @dataclass
    class Spoil:
        name = "spoil"

        def apply(self, module):
            for x in (x for x in module if x.name == "reduce_sum"):
                x.replace(df.make_op("reduce_max", axes=[1]))

    target = SimpleNamespace(name="spoilt", passes=[Spoil()], context=None)
    program = df.parse_text(MEASURE)
    result = df.verify(program, target, inputs_for(program, 3), mode="bisect")
    assert result.fault.instruction is find(program, "reduce_sum")


def test_a_compiled_program_is_evaluated_verified_and_profiled():
    program = df.parse_text(MEASURE).with_dims({"rows": df.Dim(1, 4)})
    assert len(df.verify(program, "cpu", {"k": [3]}).sizes) > 1
    inputs, compiled = inputs_for(program, 5), program.copy()
    compiled.compile(df.get_target("cpu"))
    assert list(compiled.dims) == ["rows"]
    for got, want in zip(compiled.eval(inputs), program.eval(inputs), strict=True):
        assert_close(got, want)
    assert final_sizes(df.compile(program, "cpu"), inputs).by_name == {"rows": 3, "n": 5}


def test_a_kernel_that_measured_lengths_share_is_skipped_where_either_is_0():
    program = df.parse_text("""
        dim n[max=8]
        dim m[max=8]
        k = @param:k -> i64[2]
        x = @param:x -> f32[8]
        measured = measure[lengths={n,m}](k)
        a = slice[axes={0},starts={0},ends={n}](x)
        b = slice[axes={0},starts={0},ends={m}](x)
        c = neg(a)
        d = neg(b)
        @return(c, d)
    """)
    first, second = plan_of(df.lower(program, arch="plain")).commands
    assert first.kernel == second.kernel
    for n, m in ((0, 3), (3, 0)):
        sizes = Sizes({"n": n, "m": m})
        assert sorted(all(sizes.of(x.grid)) for x in (first, second)) == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "waits"), [(MEASURE, 1), (BRANCH, 2), (LOOP, 5)], ids=["measure", "if", "loop"]
)
def test_a_call_waits_once_for_each_length_and_each_condition(text, waits, monkeypatch):
    """The branch measures a length. The loop makes four trips, and its state grows with no wait."""
    program = df.parse_text(text)
    executable = df.compile(program, "cpu")
    queue = executable._open().queue
    monkeypatch.setattr(queue, "download", download := Mock(wraps=queue.download))
    executable.submit(inputs_for(program, 4))
    assert download.call_count == waits
