"""f32 on matrix cores: its error beside that of plain f32, its special values, and its switches."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from iree.compiler import ir

import dotfuse as df
from dotfuse import Dim, DType, Shape
from dotfuse.dialects.device import Ability, MatrixShape
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.gpu import costs
from dotfuse.lowering.kernels.gpu.plans import plan_with
from dotfuse.lowering.kernels.gpu.split.cooperative import CooperativeX3, CooperativeX6
from dotfuse.lowering.kernels.gpu.split.terms import Bf16Terms
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.number import Number
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.cache import cache_key
from dotfuse.pipelines.tuning.problems import tunable_ops
from dotfuse.pipelines.tuning.record import add_tilings
from dotfuse.tools.cli import main
from tests.kernels.test_products import add_convolutions, add_dots, weights
from tests.support import Cases, assert_close, relative_error, require, slow

ROWS, COLUMNS = 72, 40
BF16_MATRICES = MatrixShape(16, 16, 16, DType.BF16, DType.F32)


def quick(device):
    """A Vulkan device, described as if its matrix cores were an H100's."""
    shapes = tuple(dict.fromkeys([*device.matrix_shapes, BF16_MATRICES]))
    features, types = device.features | {"quick_matrices"}, device.types | {DType.BF16}
    return replace(device, matrix_shapes=shapes, features=features, types=types)


class HeldAsF16(Bf16Terms):
    """The same terms for lavapipe, which has no bf16. f16 holds them at moderate sizes."""

    dtype, scale = DType.F16, 2.0**11

    def registers(self, device, values):
        def as_f16(pair):
            wide = vectors.pack([(pair << 16).value, (pair & 0xFFFF0000).value])
            halves = Number(wide).bitcast(ir.F32Type.get()).to_float(ir.F16Type.get())
            return vectors.lane_of(vectors.reinterpret(halves.value, pair.element), 0)

        return [as_f16(Number(pair)) for pair in super().registers(device, values)]


class Splitting:
    """Compiles for a GPU with one kind of unit, whatever the cost model would choose."""

    def __init__(self, device, unit):
        self.device, self.unit = device, unit
        self.is_emulated = df.get_target(device=device).device.can(Ability.EMULATED)

    def target(self, program, rank=0, **options):
        device, tuning = df.get_target(device=self.device, **options).device, {}
        for problem in tunable_ops(program, device):
            ranked = costs.ranked_tilings(problem, device)
            if own := [x for x in ranked if x.unit.startswith(self.unit)]:
                if self.is_emulated:  # Its driver takes long to load each fragment's code.
                    own.sort(key=lambda x: x.m * x.n * x.k // x.groups)
                tuning[problem.key] = asdict(own[rank % len(own)])
        assert tuning
        return df.get_target(device=self.device, tuning=tuning, **options)

    def compile(self, program, **options):
        return df.compile(program, self.target(program, **options), cache=False)


@pytest.fixture(params=["vulkan cooperative", "cuda wgmma", "cuda mma_sync"])
def splitting(request, monkeypatch):
    api, unit = request.param.split()
    device = require(api)
    can = df.get_target(device=device).device.can
    if can(Ability.EMULATED) and device.matrix_shapes:
        device = quick(device)
        for kind in (CooperativeX6, CooperativeX3):
            monkeypatch.setattr(kind, "terms", HeldAsF16(kind.terms.count, kind.terms.serves))
    elif not can(Ability.QUICK_MATRICES) or (unit == "wgmma" and device.arch != "sm_90"):
        pytest.skip(f"{device.name} does not split f32 for {unit}")
    return Splitting(device, unit)


def dot(depth, rows=ROWS):
    return df.parse_text(f"""
        a = @param:a -> f32[{rows},{depth}]
        b = @param:b -> f32[{depth},{COLUMNS}]
        c = dot(a, b)""")


def operands(depth, is_full_range):
    """Pairs of A and B, by name."""
    rng = np.random.default_rng(depth)
    a, b = rng.standard_normal((ROWS, depth)), rng.standard_normal((depth, COLUMNS))
    spread = 10 ** rng.uniform(-30, 30, depth)
    found = {"normal": (a, b), "positive": (abs(a), abs(b)), "huge": (a * 1e18, b * 1e17)}
    if is_full_range:
        found |= {
            "heavy tails": (a * np.exp(4 * rng.permuted(a)), b * np.exp(4 * rng.permuted(b))),
            "opposed scales": (a * spread, b / spread[:, None]),
            "subnormal operands": (a * 1e-41, b * 1e20),
            "subnormal results": (a * 1e-20, b * 1e-20),
            "some sums overflow when scaled": (a * 1e12, b * 1e12 / depth**0.5),
        }
    return {name: dict(zip("ab", map(np.float32, x), strict=True)) for name, x in found.items()}


def in_order(a, b):
    """Plain f32: one fused multiply-add after another."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for left, right in zip(a.T.astype(np.float64), b, strict=True):
        total = (total + np.outer(left, right)).astype(np.float32)
    return total


def special_operands(depth):
    a, b = operands(depth, is_full_range=False)["normal"].values()
    a[1, 2], a[2, 3], a[3, 1], a[4, :2] = np.inf, -np.inf, np.nan, (np.inf, -np.inf)
    b[5, 7], b[4, 11], b[2, 9], b[2, 10], b[2, 12] = np.inf, np.nan, 0, 1, -np.inf
    a[9], a[10], b[0] = a[9] * 1e36, 0, np.linspace(-2, 2, COLUMNS)
    a[10, 0] = np.finfo(np.float32).max
    return {"a": a, "b": b}


@pytest.mark.parametrize("depth", [64, slow(32), slow(250), slow(4096)])
def test_it_is_as_good_as_plain_f32(splitting, depth):
    executable = splitting.compile(dot(depth))
    for name, inputs in operands(depth, not splitting.is_emulated).items():
        if name.startswith("subnormal") and splitting.device.api == "vulkan":
            continue  # A driver may flush them, in plain f32 too.
        exact = inputs["a"].astype(np.float64) @ inputs["b"]
        error = relative_error(executable.run(inputs)[0], exact)
        assert error <= 2 * relative_error(in_order(**inputs), exact), name

    inputs = special_operands(depth)
    with np.errstate(all="ignore"):
        want = in_order(**inputs)
    assert np.isposinf(want[1]).any() and np.isnan(want[1, 9]) and np.isinf(want[10, 0])
    for row, (found, right) in enumerate(zip(executable.run(inputs)[0], want, strict=True)):
        assert_close(found, right, name=f"row {row}")


@pytest.mark.slow
@pytest.mark.parametrize("splits", [2, 3])
def test_a_cluster_shares_the_depth(splits):
    if require("cuda").arch != "sm_90":
        pytest.skip("it needs Hopper")
    program, device = dot(300), df.get_target("cuda").device
    (problem,) = tunable_ops(program, device)
    tiling = Tiling("wgmma_x6", 64, 64, 32, 1, 1, stages=3, splits=splits)
    assert plan_with(problem, device, tiling)
    executable = df.compile(program, "cuda", tuning={problem.key: asdict(tiling)})
    inputs = special_operands(300)
    inputs["a"][20, 299] = np.inf
    with np.errstate(all="ignore"):
        want = in_order(**inputs)
    for row, (found, right) in enumerate(zip(executable.run(inputs)[0], want, strict=True)):
        assert_close(found, right, name=f"row {row}")


@pytest.mark.slow
def test_a_row_does_not_depend_on_the_others(splitting):
    executable, inputs = splitting.compile(dot(96)), operands(96, is_full_range=False)["normal"]
    (alone,) = executable.run(inputs)
    inputs["a"][::2, 5] = np.inf
    np.testing.assert_array_equal(executable.run(inputs)[0][1::2], alone[1::2])


@pytest.mark.slow
def test_tf32_rounds_to_nearest_and_keeps_special_values(splitting):
    executable = splitting.compile(dot(256), tf32=True)
    inputs = operands(256, is_full_range=False)["positive"]
    (got,), exact = executable.run(inputs), inputs["a"].astype(np.float64) @ inputs["b"]
    assert 2e-7 < relative_error(got, exact) < 1e-4  # Cutting the operands would give 7e-4.
    inputs = special_operands(256)
    with np.errstate(all="ignore"):
        assert_close(executable.run(inputs)[0][:9], in_order(**inputs)[:9], tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("rank", [0, 23])
def test_awkward_shapes_and_tilings(splitting, tf32, rank):
    cases = Cases()
    add_dots(cases, "f32")
    add_convolutions(cases, "f32")
    turned = cases.build.transpose(cases.random("f32", 136, 264), [1, 0])
    cases.add("along the depth", cases.build("dot", cases.random("f32", 150, 264), turned))
    cases.inputs["x0"][0, 3] = cases.inputs[f"x{len(cases.inputs) - 1}"][149, 263] = np.inf
    target = splitting.target(cases.program, rank, tf32=tf32)
    with np.errstate(all="ignore"):
        cases.check(target, cache=False, tolerance=2e-3 if tf32 else None)


@pytest.mark.slow
def test_open_rows_and_depth(splitting):
    cases = Cases()
    rows, depth = Dim(1, 300, typical=200, name="rows"), Dim(0, 300, typical=256, name="depth")
    add = cases.build.module.add_parameter
    a, b = add("a", Shape("f32", [rows, depth])), add("b", Shape("f32", [depth, 64]))
    cases.add("product", cases.build("dot", a, b))
    executable, rng = splitting.compile(cases.program), np.random.default_rng(0)
    for m, k in [(200, 256), (201, 0), (199, 1), (200, 64), (257, 299), (3, 132), (300, 300)]:
        inputs = {"a": rng.standard_normal((m, k), "f"), "b": rng.standard_normal((k, 64), "f")}
        inputs["a"][-1, -1:] = np.inf
        assert_close(executable.run(inputs)[0], in_order(**inputs), name=f"{m} by {k}")


def layer(rows=2048):
    cases = Cases()
    x = cases.build.module.add_parameter("x", Shape("f32", [rows, 256]))
    cases.add("product", cases.build("dot", x, weights(cases, "f32", 256, 1024)))
    return cases.program


@pytest.mark.parametrize(
    ("arch", "options", "instruction"),
    [
        ("sm_90", {}, "k16.f32.bf16.bf16"),
        ("sm_90", {"tf32": True}, "k8.f32.tf32.tf32"),
        ("sm_90", {"plain_f32": True}, None),
        ("sm_80", {}, "m16n8k16.row.col.f32.bf16.bf16"),
        ("sm_89", {}, None),
        ("sm_89", {"tf32": True}, "m16n8k8.row.col.f32.tf32.tf32"),
        ("sm_75", {"tf32": True}, None),
    ],
)
def test_which_cards_use_their_tensor_cores(arch, options, instruction):
    mlir = df.lower(layer(), arch=arch, **options).mlir
    assert instruction in mlir if instruction else "mma" not in mlir


@pytest.mark.slow
def test_a_file_for_vulkan_says_that_it_needs_bf16_matrices():
    (needs,) = df.compile(layer(), device=quick(ARCHITECTURES["ampere"])).signature.devices
    assert BF16_MATRICES in needs.matrix_shapes and "quick_matrices" not in needs.features


@pytest.mark.slow
@pytest.mark.parametrize("tf32", [False, True])
def test_thin_and_tiled_kernels_share_their_weights(tf32):
    program = layer(Dim(1, 4096, typical=1, name="rows"))
    lowered = df.lower(program, arch="sm_90", tf32=tf32)
    assert "mma" in lowered.mlir and lowered.assembly.weights.size == 256 * 1024 * 4


def test_each_way_has_its_own_cache_entries_and_tunings(tmp_path):
    ways, record = [{}, {"tf32": True}, {"plain_f32": True}], tmp_path / "tuning.json"
    devices = [df.get_target(arch="sm_90", **way).device for way in ways]
    assert len({cache_key([dot(8)], [device], None) for device in devices}) == 3
    for stages, device in enumerate(devices, 2):
        add_tilings(record, device, {"problem": Tiling("fma", 64, 64, 32, 16, 8, 1, stages)})
    tunings = [df.get_target(arch="sm_90", tuning=record, **way).settings.tuning for way in ways]
    assert [tuning["problem"]["stages"] for tuning in tunings] == [2, 3, 4]
    assert df.get_target("cpu", tf32=True) == df.get_target("cpu")
    with pytest.raises(df.InputError, match="exclude each other"):
        df.get_target("cpu", tf32=True, plain_f32=True)


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
def test_plain_f32_holds_for_a_device_that_was_taken_from_a_target_with_tf32(arch):
    device = df.get_target(arch=arch, tf32=True).device
    assert df.get_target(device=device, plain_f32=True).device.f32_products != "tf32"


@pytest.mark.slow
def test_verify_allows_for_tf32_only_where_it_is_used(splitting):
    program = dot(256)
    rounding = splitting.target(program, tf32=True)
    assert df.verify(program, "cpu", tf32=True).tolerances.relative == 1e-3
    result = df.verify(program, rounding, cache=False)
    assert result.passed and result.tolerances.relative == 2e-2
    compiled = df.compile(program, rounding, cache=False)
    assert df.verify(program, compiled=compiled).tolerances.tf32


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "width"), [(128, 64), (700, 40), (70, 128)])
def test_attention_is_as_good_as_in_plain_f32(tokens, width):
    if not df.get_target(device=require("cuda")).device.can(Ability.QUICK_MATRICES):
        pytest.skip("the card does not split f32")
    cases = Cases()
    cases.add(
        "y", cases.build("attention", *(cases.random("f32", 3, tokens, width) for _ in "qkv"))
    )
    split, plain = (df.compile(cases.program, "cuda", plain_f32=x) for x in (False, True))
    assert "tf32" in df.lower(cases.program, "cuda").mlir
    normal = np.random.default_rng(0).standard_normal((3, 3, tokens, width))
    for scales in [(0.1, 1, 1), (0.5, 1, 1), (1e30, 1e-31, 1e35), (1e-38, 1e37, 1e-39)]:
        q, k, v = (np.float32(x * scale) for x, scale in zip(normal, scales, strict=True))
        v[0, 3, 5], v[0, 4, 6], k[1, 3, 5] = np.inf, -np.inf, np.nan
        with np.errstate(all="ignore"):
            weights = np.exp(q.astype(np.float64) @ k.swapaxes(1, 2))
            exact = weights / weights.sum(-1, keepdims=True) @ v
        inputs, finite = dict(zip(cases.inputs, (q, k, v), strict=True)), np.isfinite(exact)
        (got,), (other,) = split.run(inputs), plain.run(inputs)
        np.testing.assert_array_equal(got[~finite], exact[~finite])
        errors = [relative_error(x[finite], exact[finite]) for x in (got, other)]
        assert errors[0] <= 2 * errors[1], scales


def test_the_flags_reach_the_kernels(tmp_path, capsys):
    layer().save(path := tmp_path / "layer.dfp")
    command = ["read", str(path), "--arch", "sm_90", "--stage", "mlir"]
    for flag, has_tf32 in (("--tf32", True), ("--plain-f32", False)):
        assert main([*command, flag]) == 0
        mlir, notes = capsys.readouterr()
        assert ("mma" in mlir, "tf32" in mlir, "with TF32" in notes) == (has_tf32,) * 3
