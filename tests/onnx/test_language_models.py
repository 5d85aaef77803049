"""Attention with a past, at open lengths and over several steps, against onnxruntime."""

import numpy as np
import pytest
from onnx import numpy_helper

import dotfuse as df
from dotfuse.pipelines.state import functions_of
from tests.onnx.support import Fixed, peer, single_node, text_model
from tests.support import TARGETS, assert_close, slow_on

RANDOM = np.random.default_rng(0)


def floats(*lens):
    return RANDOM.standard_normal(lens, np.float32)


def model_of(inputs, body, opset=21, **weights):
    """Its outputs are y, and a present for each past."""
    presents = "".join(f", present_{name}" for name in ("key", "value", "both") if name in inputs)
    model = text_model(
        f"g ({inputs}) => (y{presents}) {{ {body} }}", opset, domains=', "com.microsoft": 1'
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


PAST = "float[batch, 2, past, 16] past_key, float[batch, 2, past, 16] past_value"


def grouped(attributes="", more=""):
    """As onnxruntime's model builder writes it."""
    return model_of(
        f"float[batch, new, 128] x, int64[batch, total] mask, {PAST}",
        f"""ends = ReduceSum <keepdims = 0> (mask, one)  lasts = Sub (ends, one)
        last = Cast <to = 6> (lasts)  lens = Shape <start = 1> (mask)  all = Cast <to = 6> (lens)
        wide = Cast <to = 1> (mask)  sums = CumSum (wide, one)  bias = Unsqueeze (sums, middle)
        rows = ReduceMean (x, two)  column = Unsqueeze (rows, one)  biases = Mul (bias, column)
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1 {attributes}>
            (x, , , past_key, past_value, last, all, cos, sin {more})""",
        one=np.int64([1]),
        two=np.int64([2]),
        middle=np.int64([1, 2]),
        cos=floats(32, 8),
        sin=floats(32, 8),
        sinks=floats(4),
    )


def steps(counts, ends):
    """Each step's inputs but for the past. `ends` are the lengths of the sequences after it."""
    for total, count, lengths in zip(np.cumsum(counts), counts, ends, strict=True):
        mask = np.arange(total) < np.array(lengths)[:, None]
        yield {"x": floats(len(lengths), count, 128), "mask": mask.astype(np.int64)}


def fed_back(model, feeds):
    """Each step's whole inputs, and what onnxruntime gives for them."""
    session, results = peer(model), None
    names = [x.name for x in session.get_inputs() if x.name.startswith("past")]
    for feed in feeds:
        empty = np.zeros((len(feed["x"]), 2, 0, 16), np.float32)
        first = [np.stack([empty] * 2) if name == "past_both" else empty for name in names]
        whole = feed | dict(zip(names, results[1:] if results else first, strict=True))
        results = session.run(None, whole)
        yield whole, results


def assert_as_the_peer(model, feeds, run):
    for inputs, expected in fed_back(model, feeds):
        for got, want in zip(run(inputs), expected, strict=True):
            assert_close(got, want)


UNEQUAL = ([5, 1, 1, 1], [(3, 5), (4, 6), (5, 7), (6, 8)])
REWOUND = ([4, 3, 1, 2, 1], [(4,), (7,), (5,), (7,), (8,)])
VARIANTS = {
    "plain": ("", ""),
    "window": (", local_window_size = 3, rotary_interleaved = 1", ""),
    "softcap": (", softcap = 2.0, scale = 0.3", ""),
    "bias": ("", ", , biases"),
    "sinks": ("", ", , , sinks"),
    "smooth": (", smooth_softmax = 1", ""),
    "both ways": (", causal = 0", ""),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_grouped_attention_at_open_lengths(variant):
    model = grouped(*VARIANTS[variant])
    program = df.parse_onnx(model)
    assert set(program.dims) == {"batch", "new", "past"}
    for plan in (UNEQUAL, REWOUND):
        assert_as_the_peer(model, steps(*plan), program.eval)


@pytest.mark.slow
def test_grouped_attention_when_compiled(target):
    model = grouped()
    assert_as_the_peer(model, steps(*UNEQUAL), df.compile(df.parse_onnx(model), target).run)


def assert_with_a_state(model, target, prepare=None, tolerance=None):
    program = df.parse_onnx(model)
    df.keep_state(program)
    if prepare:
        prepare(program)
    for function in functions_of(program.get_main_module()):
        assert not any(tensor.is_copied for tensor in function.carried)
    executable = df.compile(program, target)
    for plan in (UNEQUAL, REWOUND):
        state = executable.new_state(capacity=16)
        for inputs, expected in fed_back(model, steps(*plan)):
            (got,) = executable.run({name: inputs[name] for name in ("x", "mask")}, state=state)
            assert_close(got, expected[0], tolerance)


@slow_on("vulkan", fixture="any_target", among=["ref", *TARGETS])
def test_a_state_only_appends_whatever_the_lengths_of_its_sequences(any_target):
    assert_with_a_state(grouped(*VARIANTS["window"]), any_target)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_with_a_state_in_f16(variant, target):
    assert_with_a_state(grouped(*VARIANTS[variant]), target, df.quantize_fp16, 1e-2)


def test_a_total_that_is_not_the_past_and_the_new_tokens_is_refused():
    inputs, _ = next(fed_back(grouped(), steps([3], [(3,)])))
    with pytest.raises(df.InputError, match=r"mask has shape \[1, 5\], but must have \[1, 3\]"):
        df.parse_onnx(grouped()).eval(inputs | {"mask": np.ones((1, 5), np.int64)})


def test_a_pinned_past_may_have_room_to_spare():
    model = grouped()
    program = df.parse_onnx(model, {"past": 9})
    past = dict(zip(["past_key", "past_value"], floats(2, 2, 2, 9, 16), strict=True))
    for feed in steps(*UNEQUAL):
        results = peer(model).run(None, feed | past)
        for got, want in zip(program.eval(feed | past), results, strict=True):
            assert_close(got, want)


PARTS = "q, k, v = Split <axis = 2> (x, sizes)"
OTHERS = {
    "Attention": f"""{PARTS}  y, present_key, present_value = Attention
        <is_causal = 1, q_num_heads = 4, kv_num_heads = 2> (q, k, v, , past_key, past_value)""",
    "MultiHeadAttention": f"""{PARTS}  m = Cast <to = 6> (mask)
        y, present_key, present_value = com.microsoft.MultiHeadAttention
        <num_heads = 2, unidirectional = 1> (v, k, v, , m, , past_key, past_value)""",
    "packed": """m = Cast <to = 6> (mask)  y, present_both = com.microsoft.Attention
        <num_heads = 2, unidirectional = 1> (x, weights, bias, m, past_both)""",
}


@pytest.mark.parametrize("name", OTHERS)
def test_the_present_is_a_concat_of_the_past_and_the_new_rows(name):
    past = "float[2, batch, 2, past, 16] past_both" if name == "packed" else PAST
    weights = {"sizes": np.int64([64, 32, 32]), "weights": floats(128, 96) / 9, "bias": floats(96)}
    inputs = f"float[batch, new, 128] x, int64[batch, total] mask, {past}"
    model = model_of(inputs, OTHERS[name], 23, **weights)
    program = df.parse_onnx(model)
    for present in program.get_main_module().results[1:]:
        assert present.name == "concat" and present.inputs[0].name == "@param"
    assert_as_the_peer(model, steps([3, 1, 2], [(3, 2), (4, 3), (6, 5)]), program.eval)


def microsoft(op, *inputs, **attributes):
    model, feed = single_node(op, *inputs, domain="com.microsoft", **attributes)
    return df.parse_onnx(model).eval(feed)


def test_the_scores_of_multi_head_attention():
    model = model_of(
        "float[2, 3, 8] q, float[2, 3, 8] k, float[1, 2, 3, 3] bias, int32[2] ends",
        "o, , , y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, k, , ends, bias)",
    )
    model.graph.output[0].type.tensor_type.elem_type = 1
    feed = {"q": floats(2, 3, 8), "k": floats(2, 3, 8), "bias": floats(1, 2, 3, 3)}
    feed["ends"] = np.int32([2, 3])
    assert_close(df.parse_onnx(model).eval(feed)[0], peer(model).run(None, feed)[0], 1e-7)


def test_what_onnxruntime_has_only_on_a_gpu_equals_its_longer_spelling():
    x, weights, past = floats(2, 3, 8), floats(8, 96) / 3, floats(2, 2, 2, 9, 16)
    q, k, v = np.split(x @ weights, 3, axis=2)
    angles = np.arange(9, dtype="f")[:, None] * 1e4 ** -(np.arange(4, dtype="f") / 4)
    turning = {"num_heads": 2, "rotary_embedding_dim": 8}
    q, k = (
        microsoft("RotaryEmbedding", x, [4], np.cos(angles), np.sin(angles), **turning)[0]
        for x in (q, k)
    )
    mask = RANDOM.integers(0, 2, (2, 1, 9, 9), np.int32) | np.eye(9, dtype=np.int32)
    inputs = [q, k, v, None, mask[:, 0, 4:7, :7], None, *past[..., :4, :]]
    want, *rows = microsoft("MultiHeadAttention", *inputs, num_heads=2, outputs=3)
    got, present = microsoft(
        *("Attention", x, weights, None, mask, past, None, np.int32([4])),
        do_rotary=1,
        past_present_share_buffer=1,
        outputs=2,
        **turning,
    )
    assert_close(got, want)
    assert_close(present, np.concatenate([np.stack(rows), past[..., 7:, :]], axis=3))


def test_grouped_attention_normalizes_each_head():
    (q, k, v), scales = floats(3, 1, 3, 32), floats(2, 16)
    rest = [v, None, None, np.int32([2]), Fixed(3, np.int32)]
    heads = [x.reshape(1, 3, 2, 16) for x in (q, k)]
    normal = [x / np.sqrt((x * x).mean(3, keepdims=True) + 1e-6) for x in heads]
    scaled = [(x * scale).reshape(q.shape) for x, scale in zip(normal, scales, strict=True)]
    counts = {"num_heads": 2, "kv_num_heads": 2}
    got = microsoft("GroupQueryAttention", q, k, *rest, *[None] * 7, *scales, **counts)
    assert_close(got[0], microsoft("GroupQueryAttention", *scaled, *rest, **counts)[0])
