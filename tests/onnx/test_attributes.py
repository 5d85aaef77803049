"""No attribute is ignored in silence."""

import dis
import inspect
from functools import partial

import numpy as np
import pytest

from dotfuse import InputError, parse_onnx
from dotfuse.dialects.onnx import registry
from tests.onnx.support import single_node

INERT = {
    "EmbedLayerNormalization.mask_index_type": "it says only whether an output is wanted",
    "Gemm.broadcast": "it only permits a broadcast",
    "GroupQueryAttention.qk_output": "the output that it describes is refused",
    "MatMulNBits.accuracy_level": "it only permits less precision",
    "Optional.type": "an empty optional gives no tensor",
    "Range.stash_type": "a range is computed in f64",
    "SequenceEmpty.dtype": "an empty sequence gives no tensor",
    "TopK.sorted": "it only permits another order",
}


def _unread_attributes(function):
    while isinstance(function, partial):
        function = function.func
    read = set(function.__code__.co_cellvars)
    for step in dis.get_instructions(function):
        if "LOAD_FAST" in step.opname:
            read.update(np.atleast_1d(step.argval))
    spec = inspect.signature(function).parameters.values()
    named = {p.name for p in spec if p.kind is p.KEYWORD_ONLY}
    return named.intersection(function.__code__.co_varnames) - read


def test_a_converter_reads_each_attribute_that_could_change_its_result():
    unread = {
        f"{name}.{attribute}"
        for (_, name), versions in registry._CONVERTERS.items()
        for version in versions
        for attribute in _unread_attributes(version.function)
    }
    assert unread == set(INERT)


IMAGE, WEIGHTS = np.ones((1, 1, 4, 4), "f"), np.ones((1, 1, 3, 3), "f")
CODED = [np.float32(1), np.uint8(0)]
BYTES = [IMAGE.astype("u1"), WEIGHTS.astype("u1")]
OTHER_WINDOW = {"kernel_shape": [2, 2]}
CONTRADICTIONS = [
    ("Conv", [IMAGE, WEIGHTS], OTHER_WINDOW),
    ("ConvInteger", BYTES, OTHER_WINDOW),
    ("ConvTranspose", [IMAGE, WEIGHTS], OTHER_WINDOW),
    ("DeformConv", [IMAGE, WEIGHTS, np.zeros((1, 18, 2, 2), "f")], OTHER_WINDOW),
    ("QLinearConv", [BYTES[0], *CODED, BYTES[1], *CODED, *CODED], OTHER_WINDOW),
    ("Conv", [IMAGE, WEIGHTS], {"pads": [1, 1, 1, 1], "auto_pad": "VALID"}),
    ("Conv", [IMAGE, WEIGHTS], {"pads": [2, 2, 0, 0], "auto_pad": "SAME_UPPER"}),
    ("RNN", [np.ones((1, 1, 1), "f")] * 3, {"hidden_size": 2}),
    ("Attention", [IMAGE] * 3, {"kv_num_heads": 2}),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), CONTRADICTIONS)
def test_an_attribute_that_contradicts_the_node_is_refused(op, inputs, attributes):
    parse_onnx(single_node(op, *inputs, opset=23)[0])
    with pytest.raises(InputError, match=next(iter(attributes))):
        parse_onnx(single_node(op, *inputs, opset=23, **attributes)[0])


@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization", "GroupNormalization"])
def test_a_norm_computes_in_f64_if_it_asks_to(op):
    """In f32 the squares overflow."""
    inputs = [np.float32([[1e30, -1e30]]), np.float32([1, 1])]
    inputs += [np.float32([0, 0])] * (op != "RMSNormalization")
    groups = 1 if op == "GroupNormalization" else None
    model, feed = single_node(op, *inputs, opset=23, stash_type=11, num_groups=groups)
    assert parse_onnx(model).eval(feed)[0].tolist() == [[1, -1]]
