"""Passes on open programs: the same fusion as at a fixed shape, and the same values at any."""

import pytest

import dotfuse as df
from dotfuse.dialects.ir.interface import narrowing
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from tests.passes import networks
from tests.passes.contract import assert_fused
from tests.passes.support import GPU, as_program, assert_same_values, mlir_ops, operators, roots

BATCH, LENGTH, HEIGHT, WIDTH = (df.Dim(name=name) for name in "bnhw")


def fused_at(source, samples, device=None):
    """The fused program, once it is seen to give the values of the source at each of the sizes."""
    source = as_program(source)
    program = source.with_dims(narrowing(source.get_main_module()))
    program.apply([*optimization_passes(device), *fusion_passes(device)])
    assert_fused(program)
    for sizes in samples:
        assert_same_values(program.with_dims(sizes), source.with_dims(sizes))
    return program


def outline_of(program):
    """For each mlir_op, what it computes."""
    views = ("@param", "@literal", "reshape", "multibroadcast")
    return [
        {name: n for name, n in operators(group.modules[0]).items() if name not in views}
        for group in mlir_ops(program)
    ]


def test_a_transformer_fuses_as_at_a_fixed_shape():
    samples = [{"b": b, "n": n} for b, n in [(2, 6), (1, 1), (0, 3), (3, 0)]]
    opened = fused_at(networks.transformer(2, batch=BATCH, length=LENGTH), samples)
    assert roots(opened).count("attention") == 2
    assert outline_of(opened) == outline_of(fused_at(networks.transformer(2), []))


@pytest.mark.parametrize("device", [None, GPU])
def test_a_residual_network_fuses_as_at_a_fixed_shape(device):
    samples = [{"b": b, "h": h, "w": w} for b, h, w in [(2, 20, 13), (1, 1, 1), (0, 4, 6)]]
    opened = fused_at(networks.residual_network(BATCH, HEIGHT, WIDTH), samples, device)
    assert roots(opened) == roots(fused_at(networks.residual_network(), [], device))


@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("lens", "axes", "stages"),
    [("2,n", "1", 2), ("b,n,96", "0,1,2", 2), ("b,3,n", "0,2", 2), ("b,n", "1", 1)],
)
def test_a_few_rows_that_may_be_long_are_reduced_in_two_stages(kind, lens, axes, stages):
    text = f"x = @param:x -> f32[{lens}]\ny = reduce_{kind}[axes={{{axes}}}](x)"
    sizes = [{"b": 2, "n": n} if "b" in lens else {"n": n} for n in (0, 1, 512, 1500)]
    assert len(mlir_ops(fused_at(text, sizes))) == stages


def test_positions_and_a_causal_mask_cost_no_dispatch():
    net, n = networks.Network(), df.Dim(0, 64, name="n")
    positions = net("iota", length=n)
    x = net.elementwise("add", net.input(BATCH, n, 8), net("gather", net.weights(64, 8), positions))
    shown = net.elementwise("less", positions, net.reshape(net("iota", length=n, start=1), (n, 1)))
    for _ in range(2):
        x = net("attention", x, x, x, net.broadcast(shown, (BATCH, n, n)), fill=-1e9)
        x = net.elementwise("add", x, net.convert(net.reshape(positions, (n, 1)), df.DType.F32))
    program = fused_at(net.finish(x), [{"b": 2, "n": n} for n in (0, 1, 5)])
    assert roots(program) == ["pointwise", "attention", "attention"]
    assert "gather" not in outline_of(program)[0]
