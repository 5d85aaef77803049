"""Scripts for MIGraphX that have dynamic dimensions, branches or loops."""

import numpy as np
import pytest

import dotfuse as df
import dotfuse.migraphx as migraphx
from dotfuse.migraphx import macro, op, shape
from tests.tools.support import BIAS, embed, embedding_model

dd = shape.dynamic_dimension
MODEL = embedding_model().SerializeToString()
ROWS = shape(dyn_dims=[dd(1, 4), dd(3, 3)])
X = np.float32([1, -2, 3])


def built(**shapes):
    p = migraphx.program()
    m = p.get_main_module()
    return p, m, *(m.add_parameter(name, s) for name, s in shapes.items())


def rows(count):
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


def element(m, value, index=0):
    return m.add_instruction(op("get_tuple_elem", index=index), [value])


def test_one_compile_takes_every_size_in_range_and_survives_saving():
    ranges = {"ids": [dd(1, 4, {1, 2, 4}), dd(2, 2**64 - 1)]}
    p = migraphx.parse_onnx_buffer(MODEL, map_dyn_input_dims=ranges)
    p.compile(migraphx.get_target("cpu"))
    for each in (p, migraphx.load_buffer(migraphx.save_buffer(p))):
        assert each.get_parameter_shapes()["ids"].dyn_dims()[0] == dd(1, 4, {2})
        assert (
            repr(each.get_output_shapes()) == "[dynamic, float_type, {[1..4], [2..2147483647], 4}]"
        )
        for lens in ((1, 2), (4, 9)):
            ids, bias = np.arange(np.prod(lens)).reshape(lens) % 10, np.ones(4, np.float32)
            [y] = each.run({"ids": ids, BIAS: bias})
            assert y.get_shape().lens() == [*lens, 4]
            np.testing.assert_allclose(np.array(y), embed(ids, bias), atol=1e-5)
        with pytest.raises(df.InputError, match="makes batch 5, but it must be from 1 to 4"):
            each.run({"ids": np.zeros((5, 2), int), BIAS: bias})


@pytest.mark.parametrize(
    ("options", "ids", "bias"),
    [
        ({"default_dyn_dim_value": dd(1, 4)}, "{[1..4], [1..4]}", "{4}, {1}"),
        ({"dim_params": {"length": dd(2, 8)}}, "{1, [2..8]}", "{4}, {1}"),
        ({"map_dyn_input_dims": {"ids": [dd(1, 3)]}}, "{[1..3]}", "{4}, {1}"),
        ({"map_dyn_input_dims": {BIAS: [dd(1, 8)]}}, "{1, 1}, {1, 1}", "{4}, {1}"),
    ],
)
def test_each_way_to_give_a_range(tmp_path, options, ids, bias):
    (tmp_path / "m.onnx").write_bytes(MODEL)
    shapes = migraphx.parse_onnx(str(tmp_path / "m.onnx"), **options).get_parameter_shapes()
    assert repr(shapes["ids"]).endswith(ids) and repr(shapes[BIAS]).endswith(bias)


@pytest.mark.parametrize(
    ("step", "meaning"),
    [
        (op("add"), np.add),
        (op("concat", axis=1), lambda a, b: np.concatenate([a, b], 1)),
        (macro("mul"), np.multiply),
        (macro("einsum", equation="ij,ik->jk"), lambda a, b: a.T @ b),
        (macro("gemm", transA=True), lambda a, b: a.T @ b),
    ],
)
def test_ranges_that_meet_must_be_equal(step, meaning):
    p, m, a, b = built(a=ROWS, b=ROWS)
    is_macro = isinstance(step, macro)
    m.add_return(m.add_macro(step, [a, b]) if is_macro else [m.add_instruction(step, [a, b])])
    for count in (1, 4):
        [y] = p.run({"a": rows(count), "b": rows(count) + 1})
        np.testing.assert_array_equal(np.array(y), meaning(rows(count), rows(count) + 1))
    with pytest.raises(df.InputError, match=r"a\.0"):
        p.run({"a": rows(2), "b": rows(3)})


def test_ranges_that_do_not_meet_stay_apart_and_broadcasts_follow_them():
    p, m, a, b = built(a=ROWS, b=ROWS)
    both, row = m.add_instruction(op("concat", axis=0), [a, b]), m.add_literal(X)
    wide = [
        m.add_instruction(x, [row, both]) for x in (op("multibroadcast"), op("broadcast", axis=1))
    ]
    m.add_return([m.add_instruction(op("add"), [both, x]) for x in wide])
    assert repr(both.shape()) == "dynamic, float_type, {[2..8], 3}"
    for y in p.run({"a": rows(1), "b": rows(3)}):
        np.testing.assert_array_equal(np.array(y), np.concatenate([rows(1), rows(3)]) + X)


def branches_and_loop():
    """Each trip adds x to the state, or takes half of it away, and stacks the state."""
    flag, number = shape(type="bool"), shape(type="int64")
    p, m, trips, go, adds, x = built(trips=number, go=flag, adds=flag, x=shape(lens=[3]))
    half = m.add_literal(np.full(3, 0.5, np.float32))
    body, yes, no = map(p.create_module, ("body", "yes", "no"))
    body.add_parameter("trip", number)
    again, state = body.add_parameter("again", flag), body.add_parameter("state", x.shape())
    yes.add_return([yes.add_instruction(op("add"), [state, x])])
    no.add_return(no.add_macro(macro("mul"), [state, half]))
    chosen = element(body, body.add_instruction(op("if"), [adds], [yes, no]))
    body.add_return([again, chosen, chosen])
    loop = m.add_instruction(op("loop", max_iterations=3), [trips, go, x], [body])
    m.add_return([element(m, loop, 0), element(m, loop, 1)])
    return p


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_a_branch_in_a_loop_reads_both_modules_around_it(target):
    p = migraphx.load_buffer(migraphx.save_buffer(branches_and_loop()))
    p.compile(migraphx.get_target(target))
    for trips, go, adds, last, stack in [
        (2, True, True, 3, [2, 3, 0]),
        (4, True, False, 1 / 16, [1 / 2, 1 / 4, 1 / 8]),
        (0, True, True, 1, [0, 0, 0]),
        (2, False, True, 1, [0, 0, 0]),
    ]:
        results = p.run({"trips": trips, "go": go, "adds": adds, "x": X})
        np.testing.assert_array_equal(np.array(results[0]), last * X)
        np.testing.assert_array_equal(np.array(results[1]), np.outer(stack, X))


def test_a_body_ends_its_loop_and_knows_its_trip():
    number = shape(type="int64")
    p, m, limit = built(limit=number)
    body = p.create_module("body")
    trip, _, total = map(body.add_parameter, "zyx", (number, shape(type="bool"), number))
    total = body.add_instruction(op("add"), [total, trip])
    body.add_return([body.add_instruction(op("less"), [total, limit]), total])
    first = [m.add_literal(x) for x in (np.int64(99), np.True_, np.int64(0))]
    m.add_return([element(m, m.add_instruction(op("loop"), first, [body]))])
    assert p.run({"limit": 7})[0].tolist() == [0 + 1 + 2 + 3 + 4]


def test_branches_may_be_used_twice_and_read_an_outer_tuple_of_open_shapes():
    p, m, flag, x = built(flag=shape(type="bool"), x=ROWS)
    same, negated, later = map(p.create_module, ("same", "negated", "later"))
    same.add_return([x])
    negated.add_return([negated.add_instruction(op("neg"), [x])])
    first = m.add_instruction(op("if"), [flag], [negated, same])
    later.add_return([later.add_instruction(op("add"), [element(later, first), x])])
    m.add_return([element(m, m.add_instruction(op("if"), [flag], [later, negated]))])
    for value, factor in ((True, 0), (False, -1)):
        [y] = p.run({"flag": value, "x": rows(2)})
        np.testing.assert_array_equal(np.array(y), factor * rows(2))


def test_mistakes_are_named():
    p, m, x = built(x=shape())
    inner = p.create_module("inner")
    hidden = inner.add_instruction(op("neg"), [x])
    parse = migraphx.parse_onnx_buffer
    for message, call in {
        "main cannot read": lambda: m.add_return([hidden]),
        "a parameter for each": lambda: m.add_instruction(op("loop"), [x, x], [inner]),
        "in reverse": lambda: m.add_instruction(op("loop", scan_output_directions=[1]), [x, x]),
        r"\[4..1\] is empty": lambda: parse(MODEL, default_dyn_dim_value=dd(4, 1)),
        "names 'idz', but the inputs are ids": lambda: parse(MODEL, map_dyn_input_dims={"idz": []}),
        "is given the length -1": lambda: parse(MODEL, map_input_dims={"ids": [-1, 2]}),
        "one size from each range": lambda: migraphx.generate_argument(ROWS),
    }.items():
        with pytest.raises(df.InputError, match=message):
            call()
