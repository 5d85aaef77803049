"""The whole pipeline on random programs and on very long ones."""

import sys

import pytest

from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from tests.passes.contract import assert_fused
from tests.passes.graphs import random_program
from tests.passes.networks import Network
from tests.passes.support import GPU, fused
from tests.passes.test_concats import separate_inputs, table


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_random_programs_keep_their_values_and_reach_the_contract(first):
    for seed in range(first, first + 50):
        fused(random_program(seed), GPU if seed % 2 else None, tolerance=1e-3)


def layers(net, x):
    return net("layernorm", net("add", net("relu", net.linear(x, 4)), x))


def views(net, x):
    return net.reshape(net.transpose(net.reshape(x, (2, 8)), [1, 0]), (4, 4))


def fan(net, x):
    shared = net.module.get_parameter("x0")
    return net("add", x, net("softmax", net.elementwise("mul", shared, len(net.module))))


SHAPES = {
    "elementwise": lambda net, x: net("tanh", net("add", x, x)),
    "transposes": lambda net, x: net("relu", net.transpose(x, [1, 0])),
    "views": views,
    "layers": layers,
    "fan": fan,
}


def calls_to_compile(step, size):
    net = Network()
    x = net.input(4, 4)
    while len(net.module) < size:
        x = step(net, x)
    return calls_to_fuse(net.finish(x))


def calls_to_fuse(program):
    """A measure of work that does not depend on the machine's speed."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        program.apply([*optimization_passes(GPU), *fusion_passes(GPU)])
    finally:
        sys.setprofile(None)
    assert_fused(program)
    return calls


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("size", [600, pytest.param(20000, marks=pytest.mark.slow)])
def test_work_grows_linearly(name, size):
    assert calls_to_compile(SHAPES[name], size) < 5 * calls_to_compile(SHAPES[name], size // 4)


@pytest.mark.parametrize("concat", [table, separate_inputs])
def test_work_grows_linearly_with_the_parts_of_a_concat(concat):
    assert calls_to_fuse(concat(320)) < 5 * calls_to_fuse(concat(80))
