"""ONNX's own node cases, and the models that other compilers have got wrong."""

import json
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import dotfuse.backend
from dotfuse import InferenceSession, InputError
from dotfuse.dialects.onnx.tensors import read_tensor_file
from tests.onnx.conformance import DRAWN, Case, assert_all_pass, node_cases, outcomes
from tests.support import TARGETS, slow_on

HERE = Path(__file__).parent
TRAPS = sorted((HERE / "traps").iterdir())
REFUSED = set((HERE / "refused.txt").read_text().split())
# Their stored outputs are further from the true result than the tolerance that they state.
INEXACT = {"test_attention_4d_causal_fp16_expanded", "test_dft_inverse", "test_dft_inverse_opset19"}


def _expected(name):
    return "refused" if name in REFUSED else "drawn" if DRAWN.fullmatch(name) else "passed"


def _assert_as_pinned(cases, target):
    """Each case passes, but for those that are named here."""
    found = {name: rest for name, *rest in outcomes(cases, target)}
    assert len(found) == len(cases)
    surprises = {
        name: (verdict, why)
        for name, (verdict, why) in found.items()
        if verdict != _expected(name) and not (verdict == "closer" and name in INEXACT)
    }
    assert surprises == {}


@pytest.mark.ci
def test_every_case_is_right_on_the_reference_or_refused():
    assert len(node_cases()) > 1800
    _assert_as_pinned(node_cases(), "ref")


@pytest.mark.ci
def test_a_seeded_sample_is_right_when_compiled(target):
    _assert_as_pinned(random.Random(0).sample(node_cases(), 24), target)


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
    stated = folder / "data.json"
    tolerances = json.loads(stated.read_text()) if stated.exists() else {"atol": 1e-6}
    return Case(folder.name, path, inputs, arrays("output"), **tolerances)


@slow_on("vulkan", fixture="any_target", among=["ref", *TARGETS])
@pytest.mark.ci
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
