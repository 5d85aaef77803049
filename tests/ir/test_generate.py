"""Generated data is fixed by its seed, and valid for the program."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.domains import safe_index_limits
from dotfuse.dialects.indices import index_ranges
from tests.ir.test_text import TENSOR_TYPES


def test_a_seed_gives_the_same_data_everywhere():
    floats = df.generate_argument(df.Shape("f32", (3,))) * 2**23
    assert floats.tolist() == [-2506110, -6090773, -8201769]
    assert df.generate_argument(df.Shape("i8", (4,)), 1).tolist() == [127, 115, -26, 59]


@pytest.mark.parametrize("dtype", TENSOR_TYPES, ids=str)
def test_every_type_gets_varied_data_with_its_strides(dtype):
    values = df.generate_argument(df.Shape(dtype, (20, 5), (10, 1)))
    assert (values.dtype, values.strides) == (dtype.numpy, (10 * dtype.size, dtype.size))
    wide = values.astype(np.float64)
    assert wide.min() < wide.max()
    assert (wide.min() < 0) == (dtype.limits[0] < 0)
    assert np.abs(wide).max() <= (1 if dtype.is_float else 255)


def test_each_parameter_has_its_own_data_and_given_ones_are_kept():
    program = df.parse_text("\n".join(f"{name} = @param:{name} -> f32[8]" for name in "abc"))
    inputs = df.generate_inputs(program, {"c": "mine"})
    assert not np.array_equal(inputs["a"], inputs["b"])
    assert not np.array_equal(inputs["a"], df.generate_inputs(program, seed=1)["a"])
    assert inputs["c"] == "mine"


@pytest.mark.parametrize(
    ("path", "safe", "certain"),
    [
        ("j = reshape[dims={20,10}](i)", 50, 50),
        ("j = convert[target_type=i64](i)", 50, 50),
        ("j = convert[target_type=i8](i)", 50, 50),
        ("j = slice[axes={0},starts={0},ends={150}](i)", 50, None),
        ("k = @literal{8} -> i32[200]\nj = add(i, k)", 42, None),
        ("k = @literal{8} -> i32[200]\nj = mul(k, i)", 7, None),
        ("j = mul(i, i)", 1, None),
        ("t = @literal{0} -> f32[9]\nu = gather(t, i)\nj = identity(i)", 9, 9),
    ],
)
def test_integers_that_feed_an_index_stay_in_range(path, safe, certain):
    program = df.parse_text(
        f"i = @param:i -> i32[200]\n{path}\nd = @param:d -> f32[2,50]\ny = gather[axis=-1](d, j)"
    )
    assert safe_index_limits(program.get_main_module()) == {"i": safe}
    valid = index_ranges(program.get_main_module()).get("i")
    assert (valid and valid.limit) == certain
    inputs = df.generate_inputs(program)
    assert 0 <= inputs["i"].min() <= safe // 2 <= inputs["i"].max() < safe
    program.eval(inputs)


def test_an_index_is_followed_into_a_submodule():
    program = df.parse_text("""
        c = @param:c -> bool[]
        i = @param:i -> i64[4]
        y = if(c, i), [lookup, lookup]
        module lookup
        i = @param:x0 -> i64[4]
        t = @literal{1, 2, 3} -> f32[3]
        y = gather(t, i)""")
    assert safe_index_limits(program.get_main_module()) == {"i": 3}
    assert index_ranges(program.get_main_module()) == {}


def test_a_mask_looks_like_a_padded_sequence():
    program = df.parse_text("m = @param:attention_mask -> i64[2,4]")
    assert df.generate_inputs(program)["attention_mask"].tolist() == [[1, 1, 1, 0]] * 2


def test_what_feeds_a_square_root_is_positive():
    program = df.parse_text("x = @param:x -> f16[8,8]\nt = flatten(x)\ny = rsqrt(t)")
    assert np.isfinite(program.eval(df.generate_inputs(program))[0]).all()
