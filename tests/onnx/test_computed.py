"""Arguments that decide a shape and are computed from data: one import for all their values."""

import itertools
import warnings

import numpy as np
import pytest

import dotfuse as df
from tests.onnx.support import peer, text_model

X = np.arange(24, dtype=np.float32).reshape(4, 6)
FAR = 2**63 - 1


def _each(*choices):
    return list(itertools.product(*choices))


# The inputs beside `x`, the nodes, and the values that those inputs take in turn.
CASES = {
    "slice": (
        "int64[1] a, int64[1] b",
        "axis = Constant<value_ints = [1]>() y = Slice(x, a, b, axis)",
        _each([[0], [2], [-2], [-9], [9]], [[0], [5], [-1], [-FAR], [FAR]]),
    ),
    "slice by steps": (
        "int64[2] a, int64[2] b, int64[2] c",
        'y = Slice(x, a, b, "", c)',
        _each([[0, 1], [-1, 9], [-9, -9]], [[9, -1], [-9, 0], [2, -FAR]], [[1, 2], [-1, -4]]),
    ),
    "slice to an end": (
        "int32[1] b",
        """a = Constant<value = int32[1] {1}>() c = Constant<value = int32[1] {2}>()
        y = Slice(x, a, b, a, c)""",
        _each([[0], [4], [5], [-1], [99]]),
    ),
    "window": (
        "int64[1] a",
        "k = Constant<value_ints = [3]>() b = Add(a, k) y = Slice(x, a, b)",
        _each([[0], [1], [3], [-4], [-2], [7]]),
    ),
    "range": (
        "int64 a, int64 b, int64 c",
        "y = Range(a, b, c)",
        _each([0, 7], [-3, 7, 12], [1, 5, -2]),
    ),
    "range of floats": (
        "float a, float b, float c",
        "y = Range(a, b, c)",
        _each([0], [0.3, 1, -1], [0.1, -0.5]),
    ),
    "reshape": ("int64[2] a", "y = Reshape(x, a)", _each([[3, 8], [-1, 2], [0, -1], [24, 1]])),
    "reshape in part": (
        "int64[1] a",
        """rest = Constant<value_ints = [-1, 2]>() shape = Concat<axis = 0>(a, rest)
        y = Reshape(x, shape)""",
        _each([[0], [3], [12]]),
    ),
    "expand": (
        "int64[1] a",
        """rest = Constant<value_ints = [-1, 6]>() given = Concat<axis = 0>(a, rest)
        one = Constant<value_int = 1>() keep = Constant<value_int = -1>() kept = Equal(given, keep)
        shape = Where(kept, one, given) y = Expand(x, shape)""",
        _each([[0], [3], [-1]]),
    ),
    "fill": ("int64[2] a", "y = ConstantOfShape(a)", _each([[2, 3], [0, 5]])),
    "tile": ("int64[2] a", "y = Tile(x, a)", _each([[1, 1], [2, 3], [0, 2]])),
    "pad": ("int64[4] a", "y = Pad(x, a)", _each([[0] * 4, [1, 2, 0, 3], [-1, 2, 1, -3]])),
    "reflect": ("int64[4] a", 'y = Pad<mode = "reflect">(x, a)', _each([[0] * 4, [1, 2, 0, 3]])),
    "top": ("int64[1] a", "y, places = TopK(x, a)", _each([[0], [1], [6]])),
    "split": ("int64[2] a", "first, y = Split<axis = 1>(x, a)", _each([[0, 6], [4, 2], [6, 0]])),
    "one hot": (
        "float a",
        """values = Constant<value_floats = [2.0, 5.0]>() i = Cast<to = 7>(x)
        y = OneHot(i, a, values)""",
        _each([1, 7]),
    ),
    "resize to sizes": (
        "int64[2] a",
        'y = Resize<mode = "linear">(x, "", "", a)',
        _each([[4, 6], [1, 9], [7, 2]]),
    ),
    **{
        f"resize by scales, {mode}, {how}": (
            "float[2] a",
            f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{how}">(x, "", a)',
            _each([[1, 1], [2, 1.7], [0.3, 0.6]]),
        )
        for mode, how in [
            ("nearest", "asymmetric"),
            ("linear", "align_corners"),
            ("linear", "half_pixel_symmetric"),
            ("cubic", "pytorch_half_pixel"),
        ]
    },
    "a float of lengths": (
        "float[n] a",
        """n = Size(a) f = Cast<to = 1>(n) root = Sqrt(f) side = Cast<to = 7>(root)
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>()
        y = Range(zero, side, one)""",
        _each([[0] * 3, [0] * 17]),
    ),
}
QUICK = ("slice by steps", "reshape", "pad")


def _model(inputs, nodes, x="4, 6"):
    return text_model(f"computed (float[{x}] x, {inputs}) => (y) {{ {nodes} }}")


def _feeds(model, calls):
    inputs = model.graph.input[1:]
    types = [
        {1: np.float32, 6: np.int32, 7: np.int64}[x.type.tensor_type.elem_type] for x in inputs
    ]
    for values in calls:
        given = zip(inputs, values, types, strict=True)
        yield {"x": X} | {x.name: np.array(value, dtype) for x, value, dtype in given}


def _assert_right(name, target, x):
    inputs, nodes, calls = CASES[name]
    model = _model(inputs, nodes, x)
    session, executable = peer(model), df.compile(df.parse_onnx(model), target)
    for feed in _feeds(model, calls):
        (got,), (want,) = executable.run(feed), session.run(None, feed)
        assert got.shape == want.shape and got.dtype == want.dtype, feed
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=str(feed))


def _waits(program):
    return sum(x.name == "measure" for module in program.modules for x in module)


@pytest.mark.parametrize("x", ["4, 6", "rows, columns"])
@pytest.mark.parametrize("name", CASES)
def test_one_import_takes_every_value(name, x):
    _assert_right(name, "ref", x)
    assert _waits(df.parse_onnx(_model(*CASES[name][:2], x))) <= 1


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_one_compile_takes_every_value(name, target):
    _assert_right(name, target, "rows, columns")


def test_a_window_that_surely_fits_has_a_fixed_shape():
    nodes = """low = Constant<value_ints = [0]>() high = Constant<value_ints = [1]>()
        k = Constant<value_ints = [3]>() above = Max(a, low) start = Min(above, high)
        end = Add(k, start) y = Slice(x, start, end)"""
    program = df.parse_onnx(_model("int64[1] a", nodes))
    assert program.get_output_shapes() == [df.Shape("f32", [3, 6])] and not _waits(program)
    np.testing.assert_array_equal(program.eval({"x": X, "a": np.int64([5])})[0], X[1:])


def test_arithmetic_on_a_measured_length_is_not_measured_again():
    nodes = """filled = ConstantOfShape(a) two = Constant<value_ints = [2]>() twice = Mul(a, two)
        long = ConstantOfShape(twice) shape = Shape(filled) rows = Concat<axis = 0>(two, shape)
        y = Reshape<allowzero = 1>(long, rows)"""
    program = df.parse_onnx(_model("int64[1] a", nodes))
    assert _waits(program) == 1
    assert program.eval({"x": X, "a": np.int64([5])})[0].shape == (2, 5)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("fill", [[2, -3]]),
        ("fill", [[2, 2**40]]),
        ("fill", [[2**30, 2**30]]),
        ("range", [0, 5, 0]),
        ("top", [[7]]),
        ("reshape", [[5, 5]]),
        ("split", [[4, 4]]),
        ("pad", [[-3, 0, -2, 0]]),
        ("slice by steps", [[0, 0], [1, 1], [1, 0]]),
        ("resize by scales, nearest, asymmetric", [[1, -1]]),
    ],
    ids=str,
)
def test_a_length_that_cannot_be_names_its_node(name, values, any_target):
    model = _model(*CASES[name][:2])
    model.graph.node[-1].name = "culprit"
    (feed,) = _feeds(model, [values])
    with pytest.raises(df.DotfuseError, match="'culprit'"):
        df.compile(df.parse_onnx(model), any_target).run(feed)


def test_a_session_compiles_once_for_all_values():
    imports, model = [], _model(*CASES["range"][:2])
    session = df.InferenceSession(model, target="ref", prepare=imports.append)
    for feed in _feeds(model, CASES["range"][2]):
        np.testing.assert_array_equal(session.run(None, feed), peer(model).run(None, feed))
    assert len(imports) == 1


@pytest.mark.parametrize(
    ("nodes", "calls"),
    [
        ("shaped = Reshape(x, a) y = Squeeze(shaped)", [[3, 8], [24, 1]]),
        ("ones = ConstantOfShape(a) y = Add(x, ones)", [[4, 6], [1, 6], [4, 1], [4, 6]]),
    ],
)
def test_a_session_takes_the_values_where_measuring_will_not_do(nodes, calls):
    model = _model("int64[2] a", nodes)
    session = df.InferenceSession(model, target="ref")
    with warnings.catch_warnings(action="ignore"):
        for feed in _feeds(model, _each(calls)):
            np.testing.assert_array_equal(session.run(None, feed), peer(model).run(None, feed))


@pytest.mark.parametrize("node", ["GatherElements(x, i)", "ScatterElements(x, i, part)"])
def test_indices_that_only_repeat_move_whole_rows(node):
    nodes = f"""shape = Constant<value_ints = [2, 6]>() i = Expand(a, shape)
        part = ConstantOfShape(shape) y = {node}"""
    model = _model("int64[2, 1] a", nodes)
    program, (feed,) = df.parse_onnx(model), _feeds(model, [[[[-1], [1]]]])
    np.testing.assert_array_equal(program.eval(feed), peer(model).run(None, feed))
    assert all(x.shape.elements <= 2 for x in program.get_main_module() if x.shape.dtype.is_integer)


def test_a_padded_length_stays_simple():
    nodes = """n = Shape<start = 1>(x) f = Cast<to = 1>(n) most = ReduceMax(f)
        unit = Constant<value_float = 32.0>() units = Div(most, unit) whole = Ceil(units)
        padded = Mul(whole, unit) long = Cast<to = 7>(padded) more = Sub(long, n)
        pads = Concat<axis = 0>(a, a, a, more) y = Pad(x, pads)"""
    program = df.parse_onnx(_model("int64[1] a", nodes, "4, n"), input_values={"a": [0]})
    assert str(program.get_output_shapes()) == "[f32[4,32*((n+31)//32)]]"


@pytest.mark.parametrize(
    ("count", "columns"), [(6, "6"), pytest.param(70, "columns", marks=pytest.mark.slow)]
)
def test_many_filtered_lists_share_their_kernels_and_join(count, columns, target):
    """70 lists are more than a dispatch has constants for their lengths."""
    lists = [
        f"t{i} = Constant<value_float = {i / 3}>() m{i} = Greater(x, t{i}) q{i} = NonZero(m{i}) "
        f"k{i} = Shape<start = 1>(q{i}) p{i}, places{i} = TopK(q{i}, k{i})"
        for i in range(count)
    ]
    joined = f"all = Concat<axis = 1>({', '.join(f'p{i}' for i in range(count))})"
    model = _model("int64 a", f"{' '.join(lists)} {joined} y = CumSum(all, a)", f"4, {columns}")
    executable = df.compile(df.parse_onnx(model, input_values={"a": 0}), target)
    (want,) = peer(model).run(None, {"x": X, "a": np.array(0)})
    np.testing.assert_array_equal(executable.run({"x": X})[0], want)
    (function,) = executable.signature.specializations
    kernels = [name for op in function.mlir_ops for name in op.dispatches]
    assert len({name.split("_")[0] for name in kernels if "topk" in name}) == 1
