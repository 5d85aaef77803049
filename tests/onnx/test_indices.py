"""An index that is out of range is refused, by the reference and before a compiled call."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime.signature import Specialization
from tests.onnx.support import Fixed, single_node, text_model
from tests.support import Cases

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
ONES = np.ones((2, 2), np.float32)
STEPS, CELL = np.ones((2, 1, 1), np.float32), np.ones((1, 1, 1), np.float32)


def node(op, *inputs, **attributes):
    """The one input that is not a float array is the index, given at the ends of its range."""
    (position,) = (i for i, x in enumerate(inputs) if x is not None and x.dtype.kind != "f")
    fixed = [x if x is None or i == position else Fixed(x) for i, x in enumerate(inputs)]
    model, feed = single_node(op, *fixed, opset=24, **attributes)
    return model, feed[f"x{position}"]


def path(kind, nodes, extremes):
    """`nodes` turn the input i into the indices j of a table of three rows."""
    given = np.array(extremes, kind)
    name = {"int64": "int64", "uint8": "uint8", "float32": "float"}[given.dtype.name]
    return text_model(f"""g ({name}{list(given.shape)} i) => (y)
        <float[3] t = {{1, 2, 3}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
        int64[1] far = {{9}}, int64[1] flat = {{-1}}, int64[2] shifts = {{1, 2}},
        int64[3] picks = {{1, 0, 1}}> {{ {nodes}  y = Gather (t, j) }}"""), given


UNUSED = 77
# Each model, and an input whose elements are the lowest or highest that they may be.
MODELS = {
    "Gather": node("Gather", TABLE, np.int64([-3, 2])),
    "GatherElements": node("GatherElements", TABLE, np.int64([[-4, 3], [3, -4]]), axis=1),
    "GatherND": node("GatherND", TABLE, np.int64([[-3, 3], [2, -4]])),
    "GatherND by batch": node("GatherND", TABLE, np.int64([[3], [-4], [3]]), batch_dims=1),
    "ScatterElements": node("ScatterElements", TABLE, np.int32([[-3, 2], [2, -3]]), ONES),
    "ScatterND": node("ScatterND", TABLE, np.int64([[-3, 3], [2, -4]]), ONES[0]),
    "TensorScatter": node("TensorScatter", TABLE[:2], ONES, np.int64([0, 2]), axis=1),
    "ReverseSequence": node("ReverseSequence", TABLE[:, :2], np.int64([0, 3])),
    "RNN": node("RNN", STEPS, CELL, CELL, None, np.int32([2])),
    "RoiAlign": node(
        "RoiAlign", TABLE.reshape(3, 1, 2, 2), TABLE[:2] / 8, np.int64([0, 2]), sampling_ratio=1
    ),
    "a loss": node("NegativeLogLikelihoodLoss", TABLE[:2], np.int64([-4, 3])),
    "narrowed": path("i8", "j = Cast <to = 6> (i)", [-3, 2]),
    "unsigned": path("u1", "j = Cast <to = 7> (i)", [2, 2]),
    "float": path("f4", "j = Cast <to = 7> (i)", [-3.5, 2.5]),
    "sliced": path("i8", "j = Slice (i, one, far)", [UNUSED, -3, 2]),
    "picked": path("i8", "j = Gather (i, picks)", [-3, 2, UNUSED]),
    "shifted": path("i8", "j = Add (shifts, i)", [[-4, 0], [1, -5]]),
    "padded": path("i8", "k = Pad (i, shifts, one)  j = Slice (k, zero, far)", [-3, 2]),
    "many views": path(
        "i8",
        "a = Transpose (i)  b = Reshape (a, flat)  c = Concat <axis = 0> (b, zero)"
        "  d = Slice (c, one, far)  j = Cast <to = 6> (d)",
        [[UNUSED, -3], [2, 2]],
    ),
}


def steps_outside(extremes):
    """The input with each element that is an index moved one step out of range."""
    for place in zip(*np.nonzero(extremes != UNUSED), strict=True):
        moved = extremes.copy()
        moved[place] += 1 if extremes[place] > 0 or (extremes[place] == 0 > extremes.min()) else -1
        yield moved


@pytest.mark.parametrize("name", MODELS)
def test_the_reference_refuses_just_what_is_out_of_range(name):
    model, extremes = MODELS[name]
    session = df.InferenceSession(model, target="ref")
    (given,) = (x.name for x in session.get_inputs())
    session.run(None, {given: extremes})
    for moved in steps_outside(extremes):
        with pytest.raises(df.InputError, match="out of bounds"):
            session.run(None, {given: moved})


def test_a_compiled_call_refuses_just_the_same(target, tmp_path):
    cases = Cases()
    for name, (model, extremes) in MODELS.items():
        main = df.parse_onnx(model).get_main_module()
        cases.add(name, *cases.build.inline(main, [cases.given(extremes)]))
    cases.check(target).save(tmp_path / "indices.vmfb")
    executable = df.load(tmp_path / "indices.vmfb")
    for name, extremes in cases.inputs.items():
        for moved in steps_outside(extremes):
            with pytest.raises(df.InputError, match=f"parameter {name} holds"):
                executable.run(cases.inputs | {name: moved})


def test_a_session_names_the_element():
    session = df.InferenceSession(MODELS["GatherND"][0], target="cpu")
    with pytest.raises(df.InputError, match=r"x1 holds 3 at \[1, 0\], .* must be at most 2"):
        session.run(None, {"x1": np.int64([[0, 3], [3, 0]])})


def test_an_index_on_the_device_is_clamped_along_its_own_axis(target):
    executable = df.compile(df.parse_onnx(MODELS["GatherND"][0]), target)
    wild = df.get_target(target).copy_to(np.int64([[0, 2**32 + 1], [1, -9]]))
    assert executable.run({"x1": wild})[0].tolist() == [3, 4]


def test_the_ranges_of_many_rows_are_stated_once():
    model, _ = node("GatherND", TABLE, np.zeros((1000, 2), np.int64))
    (described,) = Specialization.of(df.parse_onnx(model).get_main_module()).inputs
    valid = described.index_ranges
    assert (valid.counts, valid.lows, valid.highs) == ((1, 1), (-3, -4), (2, 3))


def test_a_cast_may_wrap_if_every_result_is_valid():
    program = df.parse_text("""
        i = @param:i -> i64[2]
        j = convert[target_type=u8](i)
        t = @literal{seed=1} -> f32[256]
        y = gather(t, j)""")
    (described,) = Specialization.of(program.get_main_module()).inputs
    assert described.index_limit is described.index_ranges is None


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
def test_a_constant_index_is_refused_at_import(op):
    with pytest.raises(df.InputError, match="index 3 is outside -3 to 2"):
        df.parse_onnx(single_node(op, TABLE, Fixed([[3, 0]]))[0])
