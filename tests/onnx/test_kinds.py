"""Random nodes of each kind against onnxruntime, and ONNX's reference where that falls short."""

import warnings

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from tests.onnx.conformance import Case, assert_all_pass
from tests.onnx.kinds import KINDS, Dice
from tests.onnx.support import peer
from tests.support import TARGETS

_DECLINES = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.NotImplemented)


def _case(kind, seed):
    model, feed = KINDS[kind](Dice(seed))
    try:
        expected = peer(model).run(None, feed)
    except _DECLINES:
        expected = None
    # onnxruntime computes this transformation in f32, so a whole coordinate may round down.
    if expected is None or b"half_pixel_symmetric" in model.SerializeToString():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = list(map(np.asarray, ReferenceEvaluator(model).run(None, feed)))
    name = f"{kind}, seed {seed}: {model.graph.name}"
    exact = not any(x.dtype.kind == "f" for x in expected)
    return Case(name, model, feed, expected, *((0, 0) if exact else (1e-4, 1e-4)))


@pytest.mark.parametrize("kind", KINDS)
def test_on_the_reference(kind):
    assert_all_pass([_case(kind, seed) for seed in range(15)], "ref")


def test_the_kinds_shared_out_among_the_targets(target):
    kinds = list(KINDS)[TARGETS.index(target) % 2 :: 2]
    assert_all_pass([_case(kind, 0) for kind in kinds], target)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_compiled(kind, target):
    assert_all_pass([_case(kind, seed) for seed in range(10)], target)
