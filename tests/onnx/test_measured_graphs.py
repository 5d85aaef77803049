"""Models whose shapes depend on data, against onnxruntime."""

import numpy as np
import pytest

import dotfuse as df
from tests.onnx.conformance import Case, assert_all_pass
from tests.onnx.support import Fixed, peer, single_node, text_model

# These select some elements, none, one, and all.
INPUTS = [
    np.float32(x)
    for x in (
        [[1, -2, 3], [-4, 5, 3]],
        [[-1, -2, -3], [-4, -5, -6]],
        [[-1, -2, -3], [-4, 9, -6]],
        [[6, 2, 3], [4, 2, 1]],
    )
]
CONSTANTS = """float zero = {0}, bool go = {1}, int64 none = {0}, int64 one = {1},
    int64 last = {-1}, int64 endless = {9223372036854775807}, int64[1] front = {0},
    int64[1] second = {1}, int64[1] back = {-1}"""
SELECT = """flat = Reshape (x, back)  mask = Greater (flat, zero)  some = Compress (flat, mask)
    top = ReduceMax <keepdims = 0> (x)  positive = Greater (top, zero)"""
TRIP = "int64 i, bool c"
HALVING = """half = Constant <value_float = 0.5> ()  w = Mul (v, half)
    big = ReduceMax <keepdims = 0> (w)  again = Greater (big, half)"""

# By name, the outputs and the nodes after SELECT.
EXACT = {
    "a scan and a softmax": ("y, z", "y = CumSum (some, none)  z = Softmax (some)"),
    "a concat and a pad": (
        "y, z",
        "y = Concat <axis = 0> (some, flat, some)  p = Concat <axis = 0> (second, second)"
        "  z = Pad (some, p)",
    ),
    "an outer product": ("y", "column = Unsqueeze (some, second)  y = Mul (column, some)"),
    "a selection of a selection": (
        "y, first, inverse, counts, at",
        "y, first, inverse, counts = Unique <sorted = 0> (some)  at = NonZero (some)",
    ),
    "a 1 that stretches": (
        "y, z",
        """best = Equal (flat, top)  peak = Compress (flat, best)  y = Add (peak, flat)
        both = Concat <axis = 0> (some, some)  z = Sub (both, peak)""",
    ),
    "branches of different shapes": (
        "y, z, absent",
        """y, z, absent = If (positive) <
            then_branch = t () => (a, b, c) {
                a = Transpose (x)  big = Greater (some, zero)  b = Compress (some, big)  c = Neg (x)
            },
            else_branch = e () => (d, f, g) {
                d = Neg (x)  f = Identity (flat)  g = Constant <value = float[0,3] {}> () }>""",
    ),
    "a state that grows, and a stack": (
        "y, twin, all",
        f"""v0, y, twin, all = Loop (endless, positive, x, x, x) <
            body = b ({TRIP}, v, s, t) => (again, w, longer, other, big) {{ {HALVING}
                longer = Concat <axis = 0> (s, w)  other = Concat <axis = 0> (w, t) }}>""",
    ),
    "a state that shrinks": (
        "y",
        """y = Loop ("", positive, flat) <body = b (int64 i, bool c, v) => (again, w) {
            mean = ReduceMean (v)  above = Greater (v, mean)  w = Compress (v, above)
            size = Size (w)  again = Greater (size, one) }>""",
    ),
    "a stack of selections": (
        "all",
        f"""v0, all = Loop (endless, go, x) <body = b ({TRIP}, v) => (again, w, picked) {{ {HALVING}
            own = Reshape (v, back)  big_ones = Greater (own, zero)
            picked = Compress (own, big_ones) }}>""",
    ),
    "a sequence that is appended to": (
        "stacked, joined, count, final",
        f"""empty = SequenceEmpty ()
        v0, all = Loop ("", go, x, empty) <body = b ({TRIP}, v, s) => (again, w, t) {{ {HALVING}
            t = SequenceInsert (s, w) }}>
        stacked = ConcatFromSequence <axis = 1, new_axis = 1> (all)
        joined = ConcatFromSequence <axis = 1> (all)
        count = SequenceLength (all)  final = SequenceAt (all, last)""",
    ),
    "a sequence of growing elements, read as it grows": (
        "joined, final",
        f"""start = SequenceConstruct (x)
        v0, all = Loop ("", go, x, start) <body = b ({TRIP}, v, s) => (again, w, t) {{ {HALVING}
            before = SequenceAt (s, last)  wider = Concat <axis = 1> (before, w)
            t = If (again) <then_branch = p () => (a) {{ a = SequenceInsert (s, wider) }},
                            else_branch = q () => (d) {{ d = Identity (s) }}> }}>
        joined = ConcatFromSequence <axis = -1> (all)  final = SequenceAt (all, last)""",
    ),
    "a sequence of selected rows": (
        "y",
        """more = Concat <axis = 0> (some, flat)  parts = SplitToSequence (more)
        longer = SequenceInsert (parts, some)  y = ConcatFromSequence <axis = 0> (longer)""",
    ),
    "a recurrence over a selection": (
        "y, h",
        """more = Concat <axis = 0> (some, flat)  axes = Constant <value_ints = [1, 2]> ()
        steps = Unsqueeze (more, axes)  w = Constant <value = float[1,4,1] {1, -1, 0.5, 0.25}> ()
        y, h = LSTM <hidden_size = 1> (steps, w, w)""",
    ),
}
# The same, with the shapes and the lengths of the results that were released.
PADDED = {
    "arithmetic on two selections": (
        "y",
        "best = Equal (flat, top)  peak = Compress (flat, best)  y = Mul (some, peak)",
        {"y": (6,), "y:length-of-axis-0": ()},
    ),
    "slices": (
        "y, z",
        "y = Slice (some, second, back)  z = Slice (some, front, second)",
        {"y": (5,), "z": (1,), "y:length-of-axis-0": (), "z:length-of-axis-0": ()},
    ),
    "slices that are always empty": (
        "y, z, flattened",
        """far = Constant <value_ints = [-9]> ()  y = Slice (some, second, far)
        z = Slice (some, second, second)  column = Unsqueeze (some, second)
        hollow = Slice (column, front, front, second)  flattened = Reshape (hollow, back)""",
        {"y": (5,), "z": (0,), "flattened": (0,)}
        | {f"{name}:length-of-axis-0": () for name in ("y", "z", "flattened")},
    ),
    "a reshape to the shape of another selection": (
        "y",
        """at = NonZero (x)  pairs = Transpose (at)  lens = Shape (pairs)
        run = Reshape (pairs, back)  y = Reshape (run, lens)""",
        {"y": (6, 2), "y:length-of-axis-0": ()},
    ),
    "batches of rows by a matrix": (
        "y",
        """at = NonZero (x)  numbers = Cast <to = 1> (at)  axis = Constant <value_ints = [2]> ()
        tall = Unsqueeze (numbers, axis)  row = Unsqueeze (flat, front)  y = MatMul (tall, row)""",
        {"y": (2, 6, 6), "y:length-of-axis-1": ()},
    ),
    "unique values": (
        "y, inverse",
        "y, first, inverse = Unique (x)",
        {"y": (6,), "inverse": (6,), "y:length-of-axis-0": ()},
    ),
    "a selection inside and outside a branch": (
        "y",
        """y = If (positive) <then_branch = t () => (a) { a = ReduceMean (some) },
            else_branch = e () => (d) {
                low = Less (flat, top)  rest = Compress (flat, low)  d = ReduceMin (rest) }>""",
        {"y": (1,)},
    ),
    "a stack that stops early": (
        "all",
        f"""trips = Constant <value_int = 9> ()
        v0, all = Loop (trips, positive, x) <body = b ({TRIP}, v) => (again, w, seen) {{ {HALVING}
            seen = Neg (v) }}>""",
        {"all": (9, 2, 3), "all:length-of-axis-0": ()},
    ),
}
GRAPHS = EXACT | PADDED


def model_of(name, lens="2,3"):
    outputs, nodes, *_ = GRAPHS[name]
    return text_model(f"g (float[{lens}] x) => ({outputs}) <{CONSTANTS}> {{ {SELECT} {nodes} }}")


def cases_of(name):
    """With no trip, onnxruntime guesses the shape of a stack, so there it gets other inputs."""
    model = model_of(name)
    inputs = [x for x in INPUTS if x.max() > 0 or "stack" not in name]
    return [Case(name, model, {"x": x}, peer(model).run(None, {"x": x})) for x in inputs]


def test_the_reference_matches_onnxruntime():
    assert_all_pass([case for name in GRAPHS for case in cases_of(name)], "ref")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"portable": True}], ids=["kernels", "portable"])
def test_compiled_models_match_onnxruntime(target, options):
    assert_all_pass([case for name in GRAPHS for case in cases_of(name)], target, **options)


@pytest.mark.parametrize("name", GRAPHS)
def test_an_open_input_changes_nothing(name):
    program = df.parse_onnx(model_of(name, "height,3"))
    for case in cases_of(name):
        assert case.judge(program.eval(case.inputs)) == ("passed", "")


@pytest.mark.parametrize("name", GRAPHS)
def test_a_model_is_padded_whole_or_not_at_all(name):
    program = df.parse_onnx(model_of(name))
    shapes = [shape.lens for shape in program.get_output_shapes()]
    found = dict(zip(program.get_output_names(), shapes, strict=True))
    assert bool(program.get_main_module().measured_dims) == (name in EXACT)
    assert found == PADDED[name][2] if name in PADDED else list(found) == EXACT[name][0].split(", ")


def test_an_index_into_at_most_one_element_is_padded():
    model = text_model("""g (float[1] x) => (y) <int64 none = {0}> {
        values = Unique (x)  y = Gather (values, none) }""")
    program = df.parse_onnx(model)
    assert not program.get_main_module().measured_dims and program.eval({"x": [3.0]}) == [3]


def test_a_slice_whose_length_stops_being_measured_keeps_no_padding():
    nodes = "y = Slice (some, back, front)  far = Constant <value_ints = [-9]> ()"
    nodes += "  two = Constant <value_ints = [2]> ()  z = Slice (some, front, far, front, two)"
    model = text_model(f"g (float[2,3] x) => (y, z) <{CONSTANTS}> {{ {SELECT} {nodes} }}")
    assert [x.shape for x in df.parse_onnx(model).eval({"x": INPUTS[3]})] == [(0,), (0,)]


def test_lengths_that_do_not_broadcast_are_an_error_that_names_the_node():
    model = text_model(f"g (float[2,3] x) => (y) <{CONSTANTS}> {{ {SELECT} y = Add (some, flat) }}")
    with pytest.raises(df.InputError, match=r"'Add:y' needs .*, but compress_some is 4"):
        df.parse_onnx(model).eval({"x": INPUTS[0]})


def test_a_rank_that_depends_on_data_is_refused_without_advice_to_pin():
    model = text_model(f"g (float[2,3] x) => (y) <{CONSTANTS}> {{ {SELECT} y = Squeeze (some) }}")
    with pytest.raises(df.UnsupportedError, match=r"Squeeze .* a length that depends on data"):
        df.parse_onnx(model)


def suppression(seed, batches, classes, count, most, threshold):
    """Boxes that crowd each other, with some tied and some infinite scores."""
    random = np.random.default_rng(seed)
    low = random.uniform(0, count**0.5, (batches, count, 2))
    boxes = np.float32(np.concatenate([low, low + random.uniform(0, 4, low.shape)], 2))
    scores = np.float32(random.integers(-count, 4 * count + 1, (batches, classes, count)))
    scores[..., ::17] = -np.inf
    limits = [Fixed([most]), Fixed([0.3], np.float32), threshold and Fixed([threshold], np.float32)]
    model, inputs = single_node("NonMaxSuppression", boxes, scores, *limits)
    for info, axis in zip(model.graph.input, (1, 2), strict=True):
        info.type.tensor_type.shape.dim[axis].dim_param = "count"
    return model, inputs


@pytest.mark.parametrize("sizes", [(2, 3, 150, 7, 2.5), (1, 1, 1300, 2**63 - 1, None)])
def test_suppression_takes_any_number_of_boxes(sizes):
    batches, classes, largest, *limits = sizes
    for count in (0, 1, 20, largest):
        model, inputs = suppression(count, batches, classes, count, *limits)
        (want,) = peer(model).run(None, inputs)
        for dims in ({}, {"count": count}):
            np.testing.assert_array_equal(df.parse_onnx(model, dims).eval(inputs)[0], want)


def test_half_precision_does_not_overflow_the_areas_of_boxes():
    boxes = np.float32([[[0, 0, 900, 900], [0, 0, 900, 880], [0, 0, 300, 300]]])
    limits = Fixed([9]), Fixed([0.5], np.float32)
    model, inputs = single_node("NonMaxSuppression", boxes, np.float32([[[3, 2, 1]]]), *limits)
    df.quantize_fp16(program := df.parse_onnx(model))
    assert program.eval(inputs)[0][:, 2].tolist() == [0, 2]


@pytest.mark.slow
def test_padded_models_compile_for_an_absent_card():
    models = [*map(model_of, PADDED), suppression(0, 2, 3, 150, 7, 2.5)[0]]
    for model in models:
        program = df.parse_onnx(model)
        program = df.parse_onnx(model, dict.fromkeys(program.dims, 150))
        assert (
            df.compile(program, "rocm", arch="gfx942").get_output_names()
            == program.get_output_names()
        )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"portable": True}], ids=["kernels", "portable"])
def test_compiled_suppression_takes_any_number_of_boxes(target, options):
    for counts, dims in (((0, 1, 20, 700), {"count": df.Dim(0, 700)}), ((700,), {"count": 700})):
        cases = [suppression(count, 2, 2, count, 600, 2.5) for count in counts]
        executable = df.compile(df.parse_onnx(cases[0][0], dims), target, **options)
        for model, inputs in cases:
            np.testing.assert_array_equal(
                executable.run(inputs)[0], peer(model).run(None, inputs)[0]
            )
