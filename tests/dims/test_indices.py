"""The check of a caller's indices, where lengths are open."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.indices import IndexRanges
from dotfuse.runtime.signature import Specialization

PROGRAM = """dim b
    dim n
    table = @param:table -> f32[10,2]
    rows = @param:rows -> f32[n,2]
    tokens = @param:tokens -> i64[b,n]
    places = @param:places -> i64[b]
    shifted = @param:shifted -> i32[n]
    pairs = @param:pairs -> i64[b,2]
    flat = reshape[dims={b*n},allow_zero=true](tokens)
    words = gather(table, flat)
    narrow = convert[target_type=i32](places)
    chosen = gather(rows, narrow)
    two = @literal{2} -> i32[]
    twos = multibroadcast[out_lens={n}](two)
    moved = add(shifted, twos)
    later = gather(table, moved)
    second = slice[axes={1},starts={1},ends={2}](pairs)
    column = reshape[dims={b},allow_zero=true](second)
    paired = gather(table, column)
    @return(words, chosen, later, paired)"""


def test_indices_are_followed_through_open_views():
    program = df.parse_text(PROGRAM)
    inputs = {x.name: x for x in Specialization.of(program.get_main_module()).inputs}
    assert inputs["tokens"].index_limit == 10
    assert inputs["places"].index_limit == program.dims["n"]
    assert inputs["shifted"].index_ranges == IndexRanges((1,), (-12,), (7,))
    assert inputs["pairs"].index_ranges == IndexRanges((1, 1), (None, -10), (None, 9))


def test_an_index_into_a_measured_axis_is_not_checked_before_the_call():
    program = df.parse_text("""dim n[min=1,max=4]
        count = @param:count -> i64[1]
        rows = @param:rows -> f32[4]
        places = @param:places -> i64[2]
        measured = measure[lengths={n}](count)
        some = slice[axes={0},starts={0},ends={n}](rows)
        chosen = gather(some, places)
        @return(chosen)""")
    inputs = {"count": np.int64([3]), "rows": np.float32([5, 6, 7, 8]), "places": np.int64([0, -1])}
    assert df.compile(program, "cpu").run(inputs)[0].tolist() == [5, 7]
    assert df.generate_inputs(program)["places"].tolist() == [0, 0]


def test_an_index_into_an_open_axis_is_checked_at_each_size(tmp_path):
    program = df.parse_text(PROGRAM)
    df.compile(program, "cpu").save(tmp_path / "model.vmfb")
    executable = df.load(tmp_path / "model.vmfb")

    def run(n):
        inputs = df.generate_inputs(program.with_dims({"b": 2, "n": n}))
        return executable.run(inputs | {"places": np.array([-1, 4])})[1], inputs["rows"]

    chosen, rows = run(5)
    np.testing.assert_array_equal(chosen, rows[[-1, 4]])
    with pytest.raises(df.InputError, match="places holds 4, but it indexes an axis of 4 entries"):
        run(4)
