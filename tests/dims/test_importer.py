"""One import with open dimensions, against imports of the same model at fixed shapes."""

import itertools

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.dims import MAX_LENGTH, NeedsNumberError
from dotfuse.dialects.dims.binding import SizeError
from dotfuse.dialects.onnx.constants import NeedsValuesError
from tests.onnx.support import text_model

INTEGERS = ", ".join(
    f"int64[1] {name} = {{{n}}}"
    for name, n in [
        *((f"i{n}", n) for n in range(9)),
        *((f"m{n}", -n) for n in range(1, 5)),
        ("end", 2**63 - 1),
        ("front", -(2**63)),
    ]
)


def model_of(inputs, body, constants="", opset=21):
    """The result is `y`. `i3` is [3], `m2` is [-2], and `s1` is the scalar 1."""
    given = ", ".join(filter(None, [INTEGERS, "int64 s0 = {0}, int64 s1 = {1}", constants]))
    return text_model(f"g ({inputs}) => (y) <{given}> {{ {body} }}", opset, ', "com.microsoft": 1')


def ranges_of(program):
    return {name: (dim.min, dim.max) for name, dim in program.dims.items()}


def assert_as_if_fixed(model, target="ref", **sizes):
    """At every combination of the sizes."""
    program = df.parse_onnx(model)
    run = program.eval if target == "ref" else df.compile(program, target).run
    for chosen in itertools.product(*sizes.values()):
        fixed = df.parse_onnx(model, dict(zip(sizes, chosen, strict=True)))
        inputs = df.generate_inputs(fixed)
        got, want = run(inputs)[0], fixed.eval(inputs)[0]
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=f"at {chosen}", strict=True)
    return program


def test_a_dimension_that_is_not_pinned_stays_open():
    model = model_of("float[batch, n, ?] x, float[k] z", "y = Neg (x)")
    program = df.parse_onnx(model, {"n": df.Dim(2, 9, 4), "x.2": 5})
    found = {name: (dim.min, dim.max, dim.typical) for name, dim in program.dims.items()}
    assert found == {"batch": (0, MAX_LENGTH, 1), "n": (2, 9, 4), "k": (0, MAX_LENGTH, 128)}
    assert str(program.get_output_shapes()) == "[f32[batch,n,5]]"
    with pytest.raises(df.InputError, match="'x' has 1 for 'n', which must be from 2 to 9"):
        df.parse_onnx(model, {"n": df.Dim(2, 9)}, {"x": (1, 1, 1)})


def test_a_formula_is_a_dimension_of_its_own_until_the_model_ties_it():
    inputs = 'float[past] old, float[n] new, float["past + 1"] mask'
    program = df.parse_onnx(model_of(inputs, "j = Concat <axis = 0> (old, new) y = Add (j, mask)"))
    assert program.get_parameter_shapes()["mask"].lens == (
        program.dims["past"] + program.dims["n"],
    )
    alone = model_of('float["2*k + 1"] x', "y = Neg (x)")
    assert ranges_of(df.parse_onnx(alone, {"k": df.Dim(1, 8)})) == {"2*k + 1": (3, 17)}


def test_a_tied_dimension_keeps_its_range():
    model = model_of(
        "float[a] x, float[b] z, float[c] w", "j = Concat <axis = 0> (x, z) y = Add (j, w)"
    )
    program = df.parse_onnx(model, {"c": df.Dim(0, 4)})
    with pytest.raises(SizeError, match="<= 4"):
        program.eval({name: np.ones(n, "f") for name, n in zip("xzw", (3, 3, 6), strict=True)})


@pytest.mark.parametrize(
    "lookup",
    [
        "p = Slice (table, i0, n)",
        "k = Squeeze (n) r = Range (s0, k, s1) p = Gather (table, r)",
        "k = Squeeze (n) r = Range (s0, k, s1) j = Sub (r, k) p = Gather (table, j)",
    ],
)
def test_a_table_of_positions_limits_the_length(lookup):
    body = f"n = Shape (x) {lookup} y = Add (x, p)"
    program = assert_as_if_fixed(
        model_of("float[n] x", body, "float[3] table = {4, 5, 6}"), n=[0, 1, 3]
    )
    assert ranges_of(program) == {"n": (0, 3)}
    assert "min(" not in str(program) and not program.get_main_module().requirements


def test_a_range_that_the_model_cannot_take_is_refused():
    model = model_of("float[n] x", '["join"] y = Add (x, table)', "float[3] table = {4, 5, 6}")
    assert not df.parse_onnx(model).dims
    with pytest.raises(df.InputError, match=r"cannot broadcast to \[3\]\. At 'join'"):
        df.parse_onnx(model, {"n": df.Dim(4, 9)})
    twice = model_of(
        "float[n] x, float[3] a, float[4] b",
        "p = Add (x, a) q = Add (x, b) y = Concat <axis = 0> (p, q)",
    )
    with pytest.raises(df.InputError, match=r"needs n == 4.* pin a dimension to 1"):
        df.parse_onnx(twice)


def test_one_error_names_every_dimension_that_needs_a_number():
    body = '["first"] a = Squeeze (x) b = Squeeze (z) c = Add (a, b) y = Add (c, w)'
    model = model_of("float[n] x, float[m] z, float[k] w", body)
    with pytest.raises(NeedsNumberError, match="--dim n=N --dim m=N") as caught:
        df.parse_onnx(model)
    assert caught.value.dims == ("n", "m") and "'first' (Squeeze)" in caught.value.culprit
    assert list(df.parse_onnx(model, {"n": 1, "m": 1}).dims) == ["k"]
    assert list(df.parse_onnx(model, {"n": df.Dim(2), "m": 1}).dims) == ["n"]


def test_values_are_asked_for_beside_numbers():
    body = "a = Squeeze (x) b = Unsqueeze (z, axes) y = Add (a, b)"
    model = model_of("float[n] x, float[m] z, int64[1] axes", body)
    with pytest.raises(NeedsValuesError) as caught:
        df.parse_onnx(model)
    assert caught.value.inputs == ("axes",)
    assert list(df.parse_onnx(model, {"n": 1}, input_values={"axes": [-1]}).dims) == ["m"]


def test_a_branch_that_the_ranges_decide_is_inlined():
    body = """n = Shape (x) c = Less (n, i4) y = If (c) <then_branch = a () => (p) { p = Neg (x) },
        else_branch = b () => (q) { q = %s }>"""
    assert_as_if_fixed(model_of("float[n] x", body % "Abs (x)"), n=[3, 4])
    other_shape = model_of("float[n] x", body % "Unsqueeze (x, i0)")
    assert str(df.parse_onnx(other_shape, {"n": df.Dim(4)}).get_output_shapes()) == "[f32[1,n]]"
    with pytest.raises(NeedsNumberError):
        df.parse_onnx(other_shape)


ARITHMETIC = [
    "k = Mul (n, n)",
    "d = Sub (n, i5) q = Div (d, i2) k = Add (q, i4)",
    "d = Sub (n, i5) q = Div (d, m2) k = Abs (q)",
    "d = Sub (n, i5) k = Mod (d, i3)",
    "d = Mod (n, m3) k = Neg (d)",
    "d = Sub (n, i5) r = Mod <fmod = 1> (d, i3) k = Add (r, i2)",
    "a = Min (n, i5) k = Max (a, i2)",
    "c = Greater (n, i3) k = Where (c, i2, n)",
    "c = Equal (n, i3) e = Not (c) k = Cast <to = 7> (e)",
    "j = Concat <axis = 0> (n, i3, n) k = ReduceProd (j)",
    "j = Concat <axis = 0> (i3, n) u = ScatterElements (j, i0, n) k = ReduceSum (u)",
    "h = Cast <to = 6> (n) k = Cast <to = 7> (h)",
    "f = Cast <to = 1> (n) g = Mul (f, most) r = Floor (g) k = Cast <to = 7> (r)",
    "f = Cast <to = 1> (n) g = Div (f, three) r = Ceil (g) k = Cast <to = 7> (r)",
    "f = Cast <to = 1> (n) g = Div (f, three) r = Sub (three, g) k = Cast <to = 7> (r)",
]


@pytest.mark.parametrize("body", ARITHMETIC)
def test_shape_arithmetic(body):
    floats = "float most = {0.75}, float three = {3}"
    model = model_of("float[n] x", f"n = Shape (x) {body} y = ConstantOfShape (k)", floats)
    assert_as_if_fixed(model, n=range(8))


def test_a_product_that_a_float_rounds_is_measured():
    body = """n = Shape (x) f = Cast <to = 1> (n) g = Mul (f, s) k = Cast <to = 7> (g)
        y = ConstantOfShape (k)"""
    program = df.parse_onnx(model_of("float[n] x", body, "float s = {0.7}"))
    assert [len(program.eval({"x": np.zeros(n, "f")})[0]) for n in (0, 9, 10)] == [0, 6, 7]


@pytest.mark.parametrize("step", ["i1", "i2", "m1", "m3"])
def test_slices_with_open_ends(step):
    bounds = ["i1", "m2", "end", "front", "d"]
    pairs = enumerate(itertools.product(bounds, bounds))
    slices = {f"p{i}": f"Slice (x, {a}, {b}, i0, {step})" for i, (a, b) in pairs}
    body = " ".join(f"{name} = {call}" for name, call in slices.items())
    body = f"m = Shape (z) d = Sub (m, i3) {body} y = Concat <axis = 0> ({', '.join(slices)})"
    assert_as_if_fixed(model_of("float[n] x, float[m] z", body), n=[0, 1, 4], m=[0, 3, 8])


IMAGE = "float[1, 2, n, m] x"
KERNEL = "float[2, 2, 3, 2] w"
GRAPHS = {
    "a known entry": (
        "float[n, 3, m] x",
        "s = Shape (x) k = Gather (s, i1) a = Sub (k, i1) y = Unsqueeze (x, a)",
    ),
    "a length as data": (
        "float[n, m] x",
        "s = Size (x) f = Cast <to = 1> (s) r = Sqrt (f) y = Div (x, r)",
    ),
    "expand's idiom": (
        "float[n, 1] x, float[m] z",
        "m = Shape (z) s = Concat <axis = 0> (m1, m) c = Equal (s, m1) k = Where (c, i1, s) "
        "y = Expand (x, k)",
    ),
    "a last column stretches": ("float[n, m] x", "c = Slice (x, m1, end, i1) y = Sub (x, c)"),
    "reshape's 0 and -1": (
        "float[n, m, 4] x",
        "s = Concat <axis = 0> (i0, m1, i2) y = Reshape (x, s)",
    ),
    "an absent cache": ("float[n, m] x, float[0] z", "y = Concat <axis = 1> (z, x, x)"),
    "the last row": ("float[n, m] x", "y = Gather (x, m1)"),
    "a range": ("float[n, m] x", "s = Size (x) k = Squeeze (m3) y = Range (s, s1, k)"),
    "trilu": ("float[n, m] x", "y = Trilu (x, s1)"),
    "a diagonal": ("float[n, n, m] x", 'y = Einsum <equation = "iij->ji"> (x)'),
    "same padding": (
        f"{IMAGE}, {KERNEL}",
        'y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3]> (x, w)',
    ),
    "same pooling": (
        IMAGE,
        'y = AveragePool <auto_pad = "SAME_UPPER", kernel_shape = [3, 2], strides = [2, 2]> (x)',
    ),
    "transposed": (
        f"{IMAGE}, {KERNEL}",
        'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)',
    ),
    "pooled indices": (IMAGE, "p, y = MaxPool <kernel_shape = [3, 2], pads = [1, 1, 1, 0]> (x)"),
    "grid": (
        f"{IMAGE}, float[1, m, 2, 2] g",
        'y = GridSample <padding_mode = "reflection", align_corners = 1> (x, g)',
    ),
    "causal": (
        "float[1, 2, n, 4] q, float[1, 1, n, 4] k, float[1, 1, m, 4] past",
        'y = Attention <is_causal = 1> (q, k, k, "", past, past)',
    ),
    "one-way": (
        "float[1, n, 4] q, float[1, m, 4] k",
        "y = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (q, k, k)",
    ),
    "recurrent": (
        "float[n, m, 2] x, float[1, 6, 2] w",
        'y = GRU <hidden_size = 2, direction = "reverse"> (x, w, w)',
    ),
    "a loop over a length": (
        "float[n, m] x",
        """s = Shape (x) k = Gather (s, s0) z = ReduceSum <keepdims = 0> (x, i0)
        t, y = Loop (k, "", z) <body = b (int64 i, bool c, float[m] a) => (d, e, f) {
            d = Identity (c) r = Gather (x, i) e = Add (a, r) f = Neg (e) }>""",
    ),
    "a mask": (
        "float[n, m] x",
        "z = Floor (x) c = NonZero (z) t = Transpose (c) y = GatherND (x, t)",
    ),
    **{
        f"{mode} padding": (
            "float[n, m] x",
            f"p = Concat <axis = 0> (i2, m1, i7, i1) w = Concat <axis = 1> (x, x) "
            f'y = Pad <mode = "{mode}"> (w, p)',
        )
        for mode in ("constant", "edge", "reflect", "wrap")
    },
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph(name):
    assert_as_if_fixed(model_of(*GRAPHS[name], opset=23), n=[1, 4], m=[1, 5])


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_when_compiled(name, target):
    assert_as_if_fixed(model_of(*GRAPHS[name], opset=23), target, n=[1, 4, 37], m=[1, 5])


def resize_of(transformation, mode, scale=None):
    """To the length of `z`, or by a scale."""
    kind = f'mode = "{mode}"' if mode in ("linear", "cubic") else f'nearest_mode = "{mode}"'
    call = f'Resize <coordinate_transformation_mode = "{transformation}", {kind}>'
    body = f'y = {call} (x, "", s)' if scale else f'k = Shape (z) y = {call} (x, "", "", k)'
    return model_of("float[n] x, float[m] z", body, f"float[1] s = {{{scale or 1}}}")


TRANSFORMATIONS = [
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "asymmetric",
    "align_corners",
]
MODES = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "linear", "cubic"]


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_resizing_needs_no_f64(transformation):
    for mode, scale in zip(MODES, itertools.cycle([2, 0.7, 1.5, 1 / 3]), strict=False):
        by_size = assert_as_if_fixed(resize_of(transformation, mode), n=[1, 6], m=[1, 4, 9])
        by_scale = assert_as_if_fixed(resize_of(transformation, mode, scale), n=[3, 10], m=[1])
        assert "f64" not in f"{by_size} {by_scale}"


def test_plain_repetition_is_a_view():
    program = assert_as_if_fixed(resize_of("asymmetric", "floor", 3), n=[1, 5], m=[1])
    assert "gather" not in str(program)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["round_prefer_floor", "linear"])
def test_resizing_when_compiled(mode, target):
    assert_as_if_fixed(resize_of("half_pixel", mode), target, n=[1, 6, 70000], m=[1, 9, 50000])


def test_grouped_attention_takes_its_total_from_the_mask():
    inputs = "float[1, n, 16] q, float[1, n, 8] k, float[1, 1, m, 8] past"
    body = """n = Shape <start = 1, end = 2> (q) m = Shape <start = 2, end = 3> (past)
        all = Add (n, m) total = Cast <to = 6> (all) k1 = Sub (all, i1) last = Cast <to = 6> (k1)
        y = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
            (q, k, k, past, past, last, total)"""
    assert_as_if_fixed(model_of(inputs, body), n=[1, 3], m=[0, 2])
