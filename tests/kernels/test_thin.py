"""Dots of a few rows, with the norms before them and the epilogues that cut their columns."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse import DType, Shape
from dotfuse.dialects.seeded import generate_argument
from dotfuse.pipelines.compiler import lower
from dotfuse.pipelines.lowered import mlir_ops
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from tests.dims.support import assert_right_at
from tests.kernels.support import assert_scheduled
from tests.support import Cases, assert_matches_reference, require, slow


class Layers:
    """The parts of a decoder's layer, with seeded weights of one kind."""

    def __init__(self, build, dtype="f16", stored=None):
        self.build, self.dtype, self.stored = build, DType.of(dtype), stored
        self.random = np.random.default_rng(0)

    def constant(self, *lens, size=1.0):
        values = self.random.uniform(0.5, 1.5, lens) * self.random.choice([-size, size], lens)
        return self.build.literal(values.astype(self.dtype.numpy))

    def weights(self, depth, columns):
        build = self.build
        if self.stored is None:
            return self.constant(depth, columns, size=depth**-0.5)
        block = depth if self.stored == "i8" else 16 if depth % 32 else 32
        codes, zeros = (
            build.literal(
                generate_argument(Shape(self.stored, lens), int(self.random.integers(99)))
            )
            for lens in ([depth // block, block, columns], [depth // block, 1, columns])
        )
        size = depth**-0.5 / DType.of(self.stored).limits[1]
        scale = self.constant(depth // block, 1, columns, size=size)
        decoded = build.elementwise("dequantizelinear", codes, scale, zeros)
        return build.reshape(decoded, [depth, columns])

    def project(self, x, columns):
        return self.build("dot", x, self.weights(x.shape.lens[1], columns))

    def norm(self, x, centered=False):
        build, wide = self.build, self.build.widen(x)
        if centered:
            wide = build.elementwise("sub", wide, build("reduce_mean", wide, axes=[1]))
        mean = build("reduce_mean", build("mul", wide, wide), axes=[1])
        normed = build.elementwise(
            "mul", wide, build("rsqrt", build.elementwise("add", mean, 1e-5))
        )
        gain = self.constant(x.shape.lens[1])
        return build.elementwise("mul", build.convert(normed, self.dtype), gain)

    def halves(self, x):
        axis, half = x.shape.rank - 1, x.shape.lens[-1] // 2
        return [self.build("slice", x, axes=[axis], starts=[i], ends=[i + half]) for i in (0, half)]

    def turned(self, x, cos, sin):
        """By `rotate_half`, or else by halves where the tables are half a head wide."""
        build, mul = self.build, lambda a, b: self.build.elementwise("mul", a, b)
        low, high = self.halves(x)
        if cos.shape.lens[-1] == x.shape.lens[-1]:
            rotated = build("concat", build("neg", high), low, axis=-1)
            return build("add", mul(x, cos), mul(rotated, sin))
        first = build("sub", mul(low, cos), mul(high, sin))
        return build("concat", first, build("add", mul(low, sin), mul(high, cos)), axis=-1)

    def heads(self, x, cos, sin, width=16, counts=(4, 2, 2)):
        """Queries, keys and values, each [head, row, width]. The values go behind a first row."""
        build, normed = self.build, self.norm(x)
        q, k, v = (
            build.transpose(
                build.reshape(self.project(normed, n * width), [x.shape.lens[0], n, width]),
                [1, 0, 2],
            )
            for n in counts
        )
        cached = build("concat", self.constant(counts[2], 1, width), v, axis=1)
        return [self.turned(q, cos, sin), self.turned(k, cos, sin), cached]

    def gated(self, x, inner):
        build, normed = self.build, self.norm(x)
        gate, up = self.project(normed, inner), self.project(normed, inner)
        hidden = build("mul", build("mul", gate, build("sigmoid", gate)), up)
        return build("add", x, self.project(hidden, x.shape.lens[1]))


def decoder_program(rows, dtype="f16", stored=None, table=16):
    program = df.Program()
    main = program.get_main_module()
    layers = Layers(df.Builder(main), dtype, stored)
    x, y, cos, sin = (
        main.add_parameter(name, Shape(dtype, [rows, n]))
        for name, n in (("x", 64), ("y", 64), ("cos", table), ("sin", table))
    )
    main.add_return([*layers.heads(x, cos, sin), layers.gated(y, 96)])
    return program


def gpu(target):
    if target == "cpu":
        pytest.skip(f"{target} has kernels of its own")
    return target


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("stored", [None, "u4", "i4", "i8", "u8"])
def test_thin_dots_of_awkward_shapes(target, dtype, stored):
    cases = Cases()
    layers = Layers(cases.build, dtype, stored)
    for rows, depth, columns in [(1, 576, 200), (3, 48, 37), (4, 2080, 64), (1, 16416, 64)]:
        x = layers.norm(cases.random(dtype, rows, depth), centered=rows == 3)
        cases.add(f"{rows} rows", layers.project(x, columns))
    cases.add("no norm", layers.project(cases.random(dtype, 2, 8224 if stored else 8230), 128))
    assert_scheduled(cases, gpu(target), tolerance={"f16": 4e-3}.get(dtype))


@pytest.mark.slow
def test_a_device_without_shuffles():
    found = require("vulkan")
    device = replace(found, features=found.features - {"subgroup_shuffle"})
    assert_matches_reference(decoder_program(3, "f32", "i8"), "vulkan", device=device)


@pytest.mark.parametrize(
    ("rows", "stored", "table", "launches"), [(1, None, 16, 4), (1, "u8", 8, 4), (40, None, 8, 6)]
)
def test_a_layer_takes_few_launches(rows, stored, table, launches):
    """Three dots, and the copy of the values. Many rows leave the two norms apart."""
    code = lower(decoder_program(rows, "f16", stored, table), arch="sm_90").assembly.code
    assert sum(len(each.kernels) for each in code.values()) == launches


@pytest.mark.parametrize(("dtype", "stored"), [("f16", "u4"), slow("f32", "i8")])
def test_a_fused_step(target, dtype, stored):
    program = decoder_program(1, dtype, stored, table=8)
    assert_matches_reference(program, target, tolerance={"f16": 5e-3}.get(dtype))


@pytest.mark.parametrize(
    ("dtype", "stored", "table"), [slow("f32", None, 8), slow("f16", "u4", 16), ("f16", None, 16)]
)
def test_fused_layers_at_any_rows(target, dtype, stored, table):
    program = decoder_program(df.Dim(0, 300, typical=1, name="rows"), dtype, stored, table)
    sizes = [{"rows": rows} for rows in (0, 1, 2, 4, 5, 77)]
    assert_right_at(program, gpu(target), sizes, tolerance={"f16": 5e-3}.get(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, df.Dim(1, 9, typical=1, name="rows")])
def test_fused_layers_by_the_portable_route(target, rows):
    sizes = [{} if rows == 1 else {"rows": 3}]
    assert_right_at(decoder_program(rows, "f32"), gpu(target), sizes, portable=True)


def fused(program):
    device = df.get_target(arch="sm_90").device
    program.apply([*optimization_passes(device), *fusion_passes(device)])
    return {op.op.op.name: op for op in mlir_ops(program)}


def test_slices_that_no_kernel_takes_stay_outside():
    cases = Cases()
    product = Layers(cases.build).project(cases.random("f16", 2, 32), 96)
    parts = (
        cases.build("slice", product, axes=[1], starts=[i], ends=[i + 32]) for i in (0, 32, 64)
    )
    cases.add("three partners", cases.build("clip", *parts))
    assert fused(cases.program)["dot"].shape.lens == (2, 96)


def test_a_norm_that_others_read_stays_outside():
    cases = Cases()
    layers = Layers(cases.build)
    normed = layers.norm(cases.random("f16", 1, 32))
    cases.add("residual", cases.build("add", normed, layers.project(normed, 32)))
    assert fused(cases.program).keys() == {"reduce_mean", "dot"}


@pytest.mark.parametrize(
    ("arch", "dtype", "stored"),
    [("sm_90", "f16", None), slow("ampere", "f32", None), slow("ampere", "f16", "u4")],
)
def test_one_packing_serves_every_number_of_rows(arch, dtype, stored):
    programs = [decoder_program(rows, dtype, stored) for rows in (1, 200)]
    sizes = [lower(some, arch=arch).assembly.weights.size for some in (programs[:1], programs)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("stored", [None, "u4", "i8"])
def test_a_tied_table_is_stored_once(stored):
    cases = Cases()
    build = cases.build
    weights = Layers(build, stored=stored).weights(64, 512)
    matrix = (weights.inputs[0].inputs[0] if stored else weights).literal.reshape(64, 512)
    rows = build("gather", build.literal(matrix.T.copy()), cases.given(np.array([7, 500])))
    cases.add("logits", build("dot", build.convert(rows, DType.F16), weights))
    assembly = lower(cases.program, arch="sm_90").assembly
    for op, code in assembly.code.items():  # A plan adds those that no kernel repacks.
        repacked = {argument.position for argument in code.repacked}
        for position, value in enumerate(op.inputs):
            if value.literal is not None and position not in repacked:
                assembly.weight_of(value)
    once = matrix.nbytes // (2 if stored == "u4" else 1)
    assert once <= assembly.weights.size < 1.2 * once


def test_fp16_keeps_rotary_angles_in_f32():
    cases = Cases()
    build, frequencies = cases.build, np.float32([[[1], [0.37]]])
    positions = build.convert(cases.given(np.array([[[2049, 30001]]])), DType.F32)
    angles = build.transpose(build("dot", build.literal(frequencies), positions), [0, 2, 1])
    cases.add("cos", build("cos", build("concat", angles, angles, axis=2)))
    (want,) = (program := cases.program).eval(cases.inputs)
    df.quantize_fp16(program)
    np.testing.assert_allclose(program.eval(cases.inputs)[0], want, atol=1e-3)


def random_cuts(build, product, rng):
    """Some values that slices, concats, views and arithmetic make of a product."""
    values, (rows, columns) = [product], product.shape.lens
    for _ in range(rng.randint(2, 9)):
        x = rng.choice(values[-3:])
        last, width = x.shape.rank - 1, x.shape.lens[-1]
        alike = [y for y in values if y.shape.lens == x.shape.lens]
        match rng.choice(["halves", "halves", "part", "heads", "join", "mul", "mul", "turn"]):
            case "halves" if width % 2 == 0:
                values += Layers(build).halves(x)
            case "part":
                start, end = sorted(rng.sample(range(0, width + 1, math.gcd(width, 16)), 2))
                values.append(build("slice", x, axes=[last], starts=[start], ends=[end]))
            case "heads" if last == 1 and width % 32 == 0:
                values.append(build.reshape(x, [rows, width // 32, 32]))
            case "join" if width < columns:
                values.append(build("concat", x, rng.choice(alike), axis=rng.randint(1, last)))
            case "turn" if last == 2:
                values.append(build.transpose(x, [0, 2, 1]))
            case _:
                values.append(build("mul", build("tanh", x), rng.choice(alike)))
    return [x for x in values if not x.user_count or rng.random() < 0.15]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_cuts(target, seed):
    cases, rng = Cases(), random.Random(seed)
    for _ in range(8):
        layers = Layers(cases.build, *rng.choice([("f32", None), ("f16", None), ("f16", "u4")]))
        x = cases.random(layers.dtype, rng.choice([1, 3, 70, 300]), 64)
        product = layers.project(x, rng.choice([64, 96, 320, 768]))
        for value in random_cuts(cases.build, product, rng):
            cases.add(str(product.shape), value)
    assert_scheduled(cases, gpu(target), tolerance=5e-3)
