"""Bisecting finds a fault that is planted in a real model, wherever that is."""

import math
import random

import pytest

import dotfuse as df
from dotfuse.tools.cuts import body, is_view, needed_by
from tests.tools.support import Plant, Target

pytestmark = pytest.mark.slow
SIDE_BRANCHES = (
    "/embeddings/token_type_embeddings/Gather",
    "/encoder/layer.1/attention/self/value/MatMul",
    "/encoder/layer.3/output/LayerNorm/Sqrt",
)


@pytest.fixture(scope="module")
def minilm():
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return df.parse_onnx(path, dims={"batch_size": 1, "sequence_length": 8})


def places(program):
    """The first node that computes on an input, the last, three side branches, and 15 by lot."""
    main, computed = program.get_main_module(), set()
    for found in needed_by(main, main.results):
        if found.name == "@param" or computed.intersection(found.inputs):
            computed.add(found)
    floats = [x for x in body(main) if x in computed and x.inputs and x.shape.dtype.is_float]
    nodes = list(dict.fromkeys(x.origin[0] for x in floats if not is_view(x)))
    fixed = [nodes[0], nodes[-1], *SIDE_BRANCHES]
    return fixed + random.Random(0).sample([n for n in nodes if n not in fixed], 15)


class PlantFirst:
    """A real target, with a fault planted before its passes."""

    def __init__(self, name, node):
        self._real, self._plant, self.name, self.context = (
            df.get_target(name),
            Plant(node),
            name,
            None,
        )

    @property
    def passes(self):
        return [self._plant, *self._real.passes]


def assert_found(program, target, node):
    result = df.verify(program, target, mode="bisect")
    assert result.fault.instruction.origin == (node,)
    assert len(result.checks) <= 1 + math.ceil(math.log2(len(program.get_main_module())))


@pytest.mark.parametrize("place", range(20))
def test_after_the_real_passes_on_the_reference(minilm, place):
    node = places(minilm)[place]
    assert_found(minilm, Target((Plant(node),)), node)


@pytest.mark.parametrize("place", [0, 3, 7])
def test_in_compiled_code(minilm, place):
    node = places(minilm)[place]
    assert_found(minilm, PlantFirst("cpu", node), node)
