"""A GPU's products and attention at open lengths, on both sides of each tile's and class's edge."""

import re

import pytest

import dotfuse as df
from dotfuse.dialects.builder import Builder
from dotfuse.lowering.kernels.gpu import tiles
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.compiler import lower
from dotfuse.pipelines.tuning.problems import tunable_ops
from dotfuse.pipelines.tuning.trials import Subject
from tests.dims.support import assert_right_at
from tests.kernels.test_products import contraction, weights, with_epilogue
from tests.kernels.test_tuning import KEY, VERSION_1
from tests.support import slow

RAGGED = [0, 1, 2, 5, 15, 16, 17, 33, 64, 65, 130]


class Model:
    def __init__(self):
        self.program = df.Program()
        self.build = Builder(self.program.get_main_module())

    def input(self, dtype, *lens):
        module = self.build.module
        return module.add_parameter(f"x{len(module.bound_parameters)}", df.Shape(dtype, lens))

    def returning(self, *results):
        self.build.module.add_return(list(results))
        return self.program


def dims(names, **options):
    return [df.Dim(name=name, **options) for name in names.split()]


def edges(lowered, most=3000):
    """The last length of each size class, and the first of the next."""
    ends = re.findall(r"_to(\d+)\b", lowered.mlir)
    return sorted({int(end) + step for end in ends for step in (0, 1) if int(end) < most})


def check(program, target, samples, along=None, **options):
    """`along` names the dimension that the classes go by."""
    lowered = lower(program, target, **options)
    assert lowered.fallbacks == {}
    if along:
        samples = samples + [samples[-1] | {along: n} for n in edges(lowered)]
    assert_right_at(program, target, samples, **options)
    return lowered


@pytest.mark.parametrize("dtype", ["f16", *map(slow, ["f32", "i8", "bf16"])])
def test_open_rows(gpu, dtype):
    model, (m,) = Model(), dims("m")
    operands = model.input(dtype, m, 200), weights(model, dtype, 200, 136)
    product = model.build(contraction("dot", dtype), *operands)
    check(model.returning(with_epilogue(model, product)), gpu, [{"m": n} for n in RAGGED], "m")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "f16", "i8", "bf16"])
def test_every_length_open(gpu, dtype):
    model, (b, m, n, k) = Model(), dims("b m n k", max=200, typical=20)
    operands = model.input(dtype, b, m, k), model.input(dtype, b, k, n)
    program = model.returning(model.build(contraction("dot", dtype), *operands))
    sizes = [(1, 1, 1, 1), (2, 3, 5, 0), (0, 3, 5, 7), (2, 3, 0, 7), (3, 17, 33, 65)]
    sizes += [(1, 64, 64, 64), (2, 130, 15, 200), (9, 65, 129, 16), (1, 70, 72, 136)]
    check(program, gpu, [dict(zip("bmnk", each, strict=True)) for each in sizes])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_views_of_open_operands(gpu, dtype):
    model, (b, s) = Model(), dims("b s", max=140, typical=8)
    build = model.build
    x, y = model.input(dtype, b, s, 48), model.input(dtype, b, s, 48)
    turned = build.transpose(y, [0, 2, 1])
    projected = build("dot", x, build.broadcast(weights(model, dtype, 48, 64), [b, 48, 64]))
    heads = build.transpose(build.reshape(projected, [b, s, 4, 16]), [0, 2, 1, 3])
    table = build("slice", weights(model, dtype, 140, 24), axes=[0], starts=[0], ends=[s])
    program = model.returning(
        build("dot", x, turned),
        build("dot", turned, x),
        build("add", heads, model.input(dtype, b, 4, s, 16)),
        projected,
        build("dot", model.input(dtype, b, s), table),
    )
    check(program, gpu, [{"b": 1 + n % 3, "s": n} for n in (*RAGGED, 72, 136)])


@pytest.mark.slow
def test_bands_of_rows_cross_large_weights(gpu, monkeypatch):
    monkeypatch.setattr(tiles, "_CACHED_BYTES", 0)
    monkeypatch.setattr(tiles, "_BAND", 3)
    model, (m,) = Model(), dims("m", max=1100)
    product = model.build("dot", model.input("f32", 2, m, 16), model.input("f32", 2, 16, 300))
    check(model.returning(product), gpu, [{"m": n} for n in (1, 40, 100, 600, 1100)])


@pytest.mark.parametrize("dtype", ["f16", *map(slow, ["f32", "i8"])])
def test_open_images(gpu, dtype):
    model, (n,) = Model(), dims("n", max=3, typical=1)
    h, w = dims("h w", min=1, max=40, typical=12)
    results = []
    for channels, filters, attributes in [
        (16, (24, 16, 3, 3), {"padding": [1, 1]}),
        (3, (16, 3, 7, 7), {"padding": [3, 3], "stride": [2, 2]}),
        (32, (32, 16, 1, 1), {"group": 2, "stride": [1, 2]}),
    ][: 1 if dtype == "f16" else 3]:
        operands = model.input(dtype, n, channels, h, w), weights(model, dtype, *filters)
        result = model.build(contraction("convolution", dtype), *operands, **attributes)
        results.append(with_epilogue(model, result, axis=1))
    sizes = [(0, 5, 5), (1, 1, 1), (2, 1, 9), (1, 8, 8), (3, 13, 7), (2, 40, 33)]
    samples = [dict(zip("nhw", each, strict=True)) for each in sizes]
    check(model.returning(*results), gpu, samples)


def four_bit_product(rows, columns=128):
    model, lens = Model(), [3, 32, columns]
    build = model.build
    scale, zero = (build.broadcast(weights(model, t, 3, 1, columns), lens) for t in ("f16", "i4"))
    matrix = build("dequantizelinear", weights(model, "i4", *lens), scale, zero)
    product = build("dot", model.input("f16", rows, 96), build.reshape(matrix, [96, columns]))
    return model.returning(with_epilogue(model, product))


@pytest.mark.slow
@pytest.mark.parametrize("typical", [1, 128])
def test_four_bit_weights_at_any_number_of_rows(gpu, typical):
    program = four_bit_product(df.Dim(typical=typical, name="m"))
    assert 4 in edges(check(program, gpu, [{"m": n} for n in (3, *RAGGED)], "m"))


@pytest.mark.parametrize("dtype", ["f32", *map(slow, ["f16", "bf16"])])
def test_open_queries_and_keys(gpu, dtype):
    model, (b, m, n) = Model(), dims("b m n")
    build = model.build
    q, k, v = (build.transpose(model.input(dtype, b, x, 2, 32), [0, 2, 1, 3]) for x in (m, n, n))
    bias = build.broadcast(model.input(dtype, b, 1, 1, n), [b, 2, m, n])
    program = model.returning(build("attention", q, k, v, bias, scale=0.5))
    pairs = [(0, 3), (3, 0), (1, 1), (1, 200), (16, 16), (17, 15), (33, 64), (64, 65), (130, 7)]
    pairs += [(70, 64), (5, 132)]
    check(program, gpu, [{"b": 1 + m % 2, "m": m, "n": n} for m, n in pairs])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "widest"), [("f16", 40), ("f32", 40), ("f32", 1000)])
def test_masked_attention_with_a_past_and_open_heads(gpu, dtype, widest):
    model, (s, past), (d,) = Model(), dims("s past"), dims("d", min=1, max=widest)
    q, k, v = (model.input(dtype, 3, tokens, d) for tokens in (s, past + s, past + s))
    mask = model.build.broadcast(model.input("bool", s, past + s), [3, s, past + s])
    program = model.returning(model.build("attention", q, k, v, mask, fill=-9.0))
    sizes = [(1, 0, 1), (1, 70, 40), (16, 0, 16), (17, 3, 7), (32, 32, 32), (70, 1, 33)]
    check(program, gpu, [{"s": s, "past": past, "d": d} for s, past, d in sizes])


@pytest.mark.slow
def test_masked_self_attention_on_both_sides_of_alignment(gpu):
    model, (s,) = Model(), dims("s")
    q, k, v = (model.input("f16", 2, s, 16) for _ in range(3))
    mixed = model.build("attention", q, k, v, model.input("f16", 2, s, s))
    samples = [{"s": n} for n in (0, 1, 60, 63, 64, 67, 68, 128, 196)]
    assert "attention_aligned" in check(model.returning(mixed), gpu, samples, "s").mlir


def plain_product(rows):
    model = Model()
    operands = model.input("f16", rows, 64), weights(model, "f16", 64, 32)
    return model.returning(model.build("dot", *operands))


@pytest.mark.parametrize("make", [plain_product, slow(four_bit_product)])
def test_all_classes_share_one_packing_of_the_weights(make):
    opened, fixed = (lower(make(rows), arch="sm_80") for rows in (df.Dim(name="m"), 128))
    assert edges(opened, most=1 << 30)
    (ours,), (theirs,) = opened.assembly.code.values(), fixed.assembly.code.values()
    assert sorted(x.key for x in ours.repacked.values()) == sorted(
        x.key for x in theirs.repacked.values()
    )


def test_an_open_product_is_tuned_at_its_typical_size():
    program, device = plain_product(df.Dim(1, 30, 24, name="m")), ARCHITECTURES["sm_80"]
    ((problem, op),) = tunable_ops(program, device).items()
    assert problem.key == KEY
    assert not Subject.of(op).module.dims
    assert "workgroup_size = [64," in lower(program, device=device, tuning=VERSION_1).mlir


def test_the_classes_of_a_product_take_one_turn_in_the_plan():
    (code,) = lower(plain_product(df.Dim(name="m")), arch="sm_80").assembly.code.values()
    assert len(code.job.launches) > len(code.job.in_turns()) == 1
