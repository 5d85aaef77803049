"""ONNX's own node cases, and the models that other compilers have got wrong."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import dotfuse.backend
from dotfuse import InferenceSession, InputError
from dotfuse.dialects.onnx.tensors import read_tensor_file
from tests.onnx.conformance import Case, assert_all_pass, node_cases, outcomes

TRAPS = sorted((Path(__file__).parent / "traps").iterdir())


def test_every_case_is_right_on_the_reference_or_refused():
    found = list(outcomes(node_cases(), "ref"))
    assert [outcome for outcome in found if outcome[1] in ("wrong", "failed")] == []
    assert sum(verdict == "passed" for _, verdict, _ in found) >= 0.95 * len(found) > 1900


def test_a_seeded_sample_is_right_when_compiled(target):
    found = list(outcomes(random.Random(0).sample(node_cases(), 24), target))
    assert [outcome for outcome in found if outcome[1] in ("wrong", "failed")] == []
    assert sum(verdict == "passed" for _, verdict, _ in found) >= 20


def test_a_wrong_answer_is_called_wrong():
    case = next(case for case in node_cases() if case.name == "test_attention_4d_causal_fp16")
    assert case.judge([x * np.float16(1.01) for x in case.outputs])[0] == "wrong"
    assert case.judge([x[:1] for x in case.outputs])[0] == "wrong"


def _trap(folder):
    def arrays(prefix):
        return [read_tensor_file(p)[1] for p in sorted(folder.glob(f"test_data_set_0/{prefix}*"))]

    path = folder / "model.onnx"
    names = [x.name for x in InferenceSession(path, target="ref").get_inputs()]
    inputs = dict(zip(names, arrays("input"), strict=True))
    return Case(folder.name, path, inputs, arrays("output"), atol=1e-6)


def test_known_traps(any_target):
    assert_all_pass([_trap(folder) for folder in TRAPS], any_target)


def test_the_backend_interface():
    case = next(case for case in node_cases() if case.name == "test_top_k")
    assert dotfuse.backend.supports_device("CPU") and not dotfuse.backend.supports_device("TPU")
    results = dotfuse.backend.run_model(case.model, list(case.inputs.values()))
    assert case.judge(results) == ("passed", "")
    assert results["indices"] is results[1]
    with pytest.raises(InputError, match=r"1 input.* for \['x', 'k'\]"):
        dotfuse.backend.prepare(case.model, "REF").run(case.inputs["x"])
    node = onnx.helper.make_node("Softmax", ["x"], ["y"])
    (old,) = dotfuse.backend.run_node(node, [np.zeros((1, 2, 2), "f")], "REF", opset_version=11)
    assert old.tolist() == [[[0.25, 0.25], [0.25, 0.25]]]
