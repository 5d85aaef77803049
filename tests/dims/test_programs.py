"""Programs with open dimensions: their text, their files, and calls at several sizes."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.dims import NeedsNumberError
from tests.dims.support import assert_right_at
from tests.runtime.programs import run_in_stock_iree

TEXT = """\
dim rows[min=0,max=900,typical=16]
dim "a b"[min=0,typical=128]

module main
require rows <= 600
x = @param:x -> f32[rows,8]
y = @param:y -> f32["a b",8]
@2 = concat(x, y) -> f32["a b"+rows,8]
@3 = iota[length="a b"+rows,start=rows,target_type=i64]() -> i64["a b"+rows]
@4 = convert[target_type=f32](@3) -> f32["a b"+rows]
@5 = broadcast[out_lens={"a b"+rows,8}](@4) -> f32["a b"+rows,8]
@6 = add(@2, @5) -> f32["a b"+rows,8]
@7 = slice[axes={0},starts={0},ends={rows},steps={2}](x) -> f32[(rows+1)//2,8]
@8 = pad[pads={1,0,2,0},value=7](@7) -> f32[(rows+1)//2+3,8]
@9 = transpose[permutation={1,0}](@6) -> f32[8,"a b"+rows]
@return(@9, @8)"""

BRANCH = """
    go = @param:go -> bool[]
    x = @param:x -> f32[n]
    y = @param:y -> f32[m]
    z = if(go, x, y), [both, one]
    r = get_tuple_elem(z)
    module both
    a = @param:a -> f32[n]
    b = @param:b -> f32[m]
    c = multibroadcast[out_lens={n}](b) from "the sum"
    d = add(a, c)
    module one
    a = @param:a -> f32[n]
    b = @param:b -> f32[m]
    c = neg(a)"""

SIZES = [{"rows": rows, "a b": other} for rows, other in [(5, 3), (0, 2), (600, 0), (0, 0), (1, 1)]]


def test_text_and_saved_programs_keep_ranges_and_requirements(tmp_path):
    program = df.parse_text(TEXT)
    assert str(program) == TEXT
    program.save(tmp_path / "open.dfp")
    assert df.Program.load(tmp_path / "open.dfp") == program
    assert df.parse_text(TEXT.replace("max=900", "max=901")) != program
    assert df.parse_text(TEXT.replace("<= 600", "<= 601")) != program


def test_the_reference_means_what_each_fixed_shape_does():
    program = df.parse_text(TEXT)
    for sizes in SIZES:
        inputs = df.generate_inputs(pinned := program.with_dims(sizes))
        for got, want in zip(program.eval(inputs), pinned.eval(inputs), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_one_build_takes_every_size_and_refuses_the_rest(target, tmp_path):
    program = df.parse_text(TEXT)
    executable = assert_right_at(program, target, SIZES * 2)
    assert executable.dims["rows"].max == 600
    inputs = df.generate_inputs(program)
    for got, want in zip(
        run_in_stock_iree(executable, inputs, tmp_path), program.eval(inputs), strict=True
    ):
        np.testing.assert_array_equal(got, want)
    inputs["x"] = np.zeros((601, 8), np.float32)
    with pytest.raises(df.InputError, match=r"input x .* rows 601, but it must be from 0 to 600"):
        executable.run(inputs)
    with pytest.raises(AssertionError, match="out of its range, 0 to 600"):
        run_in_stock_iree(executable, inputs, tmp_path)


def test_an_empty_launch_gives_iree_no_count_but_0():
    """It would pass a grid of 0 by 1 by 1 on to CUDA, which refuses that."""
    text = df.read_stage(df.parse_text("x = @param:x -> f32[n]\ny = neg(x)"), "hal", arch="sm_90")
    (counts,) = re.findall(r"workgroups\(\[(.*?)\]\)", text)
    assert [count.startswith("%c") for count in counts.split(", ")] == [False] * 3


def test_a_requirement_in_a_branch_holds_only_if_that_is_taken(target):
    program, x = df.parse_text(BRANCH), np.arange(3, dtype=np.float32)
    for run in (program.eval, df.compile(program, target).run):
        assert run({"go": True, "x": x, "y": x})[0].tolist() == [0, 2, 4]
        assert run({"go": False, "x": x, "y": x[:2]})[0].tolist() == [0, -1, -2]
        with pytest.raises(df.InputError, match="'the sum' needs m == n, but m is 2 and n is 3"):
            run({"go": True, "x": x, "y": x[:2]})


def test_memory_stays_flat_over_many_sizes(target):
    executable = df.compile(df.parse_text("x = @param:x -> f32[n]\ny = neg(x)"), target)
    pool, sizes = executable._open().queue.pool, np.random.default_rng(0).integers(1, 1 << 16, 300)
    before = len(pool.blocks)
    for size in sizes:
        assert executable.run({"x": np.ones(size, np.float32)})[0].sum() == -size
    assert len(pool.blocks) - before < 40


@dataclass(frozen=True)
class Halve(df.Operator, name="test_halve_unless_single"):
    def infer(self, x):
        return x if x.lens[0] == 1 else x.with_lens([x.lens[0] // 2])


def test_a_users_code_cannot_compare_an_open_length_in_silence():
    main = df.Program().get_main_module()
    x = main.add_parameter("x", df.Shape("f32", [df.Dim(1, 8, name="n")]))
    with pytest.raises(NeedsNumberError, match=r"'test_halve_unless_single' needs the size of n"):
        main.add_instruction(Halve(), x)


def test_a_users_pass_builds_on_open_values_without_pinning():
    class Doubling:
        name = "doubling"

        def apply(self, module):
            build = df.Builder(module)
            module.add_return([build.reshape(build.elementwise("mul", module.last, 2), [-1])])

    program = df.parse_text("x = @param:x -> f32[n,m]")
    program.apply([Doubling()])
    assert program.eval({"x": np.ones((1, 2), np.float32)})[0].tolist() == [2, 2]


def test_a_new_range_keeps_what_it_does_not_state():
    program = df.parse_text("dim n[min=2,max=90,typical=4]\nx = @param:x -> f32[n]")
    for given, wanted in [(df.Dim(max=64), (2, 64, 4)), (df.Dim(8), (8, 90, 8))]:
        narrowed = program.with_dims({"n": given}).dims["n"]
        assert (narrowed.min, narrowed.max, narrowed.typical) == wanted
    with pytest.raises(df.InputError, match="n must be from 2 to 90"):
        program.with_dims({"n": df.Dim(1, 64)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dim n[min=4,max=2]", "line 1, column 5: dimension n needs min <= typical <= max"),
        ("x = @param:x -> f32[n]\ny = reshape[dims={m}](x)", "'m' is no dimension"),
        ("x = @param:x -> f32[n]\ndim n[min=1]", "declared twice, or after its first use"),
        ("x = @param:x -> f32[n]\ny = @literal{1} -> f32[n]", "a literal cannot be open"),
        ("x = @param:x -> f32[n" + "//m" * 100 + "]", "column 21: this length has too many"),
        ("x = @param:x -> f32[n" + "*m" * 100 + "]", "column 21: this length has too many"),
        ("x = @param:x -> f32[n//0]", "divided by 0"),
        ("x = @param:x -> f32[n]\nrequire n+1 <= 0", "no size in range meets"),
    ],
)
def test_a_mistake_in_the_text_is_located(text, message):
    with pytest.raises(df.InputError, match=message):
        df.parse_text(text)


def test_every_dimension_must_show_in_an_input():
    with pytest.raises(df.InputError, match="no input's shape gives the size of the dimension n"):
        df.compile(df.parse_text("dim n\nx = iota[length=n]()"), "cpu")
