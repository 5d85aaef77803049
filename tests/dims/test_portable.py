"""Every primitive by the portable route, compiled once and run at several sizes."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.passmanager import PassManager

import dotfuse as df
from dotfuse.dialects.dims import NeedsNumberError, Sizes
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.pipelines.iree.arithmetic import Integers
from dotfuse.pipelines.iree.build import Build
from dotfuse.pipelines.iree.process import IreeError
from tests.dims.families import FAMILIES, K, M, N, OpenCases
from tests.dims.support import assert_right_at
from tests.dims.test_precisions import TOKENS, quantized, samples_of
from tests.dims.test_rewrites import BATCH, LENGTH
from tests.onnx.export import model_path
from tests.onnx.support import peer
from tests.passes import networks
from tests.runtime.programs import run_in_stock_iree
from tests.support import TARGETS, assert_close, relative_error, require


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", TARGETS)
def test_matches_the_reference(family, target):
    require(target)
    family(cases := OpenCases())
    cases.check(target)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_compiles_for_cuda_with_threads_that_share_nothing(family):
    family(cases := OpenCases())
    assembly = df.read_stage(cases.program, "asm", arch="sm_90", portable=True)
    assert ".entry" in assembly and ".shared" not in assembly


SAMPLE = """
    dim n[max=100]
    x = @param:x -> f32[b,n,8]
    past = @param:past -> f32[b,m,8]
    both = concat[axis=1](past, x)
    keys = transpose[permutation={0,2,1}](both)
    scores = dot(x, keys)
    mean = reduce_mean[axes={1}](scores)
    best = topk[k=2,axis=2](x)
    values = get_tuple_elem[index=0](best)
    places = get_tuple_elem[index=1](best)
    @return(mean, values, places)"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_sample_at_sizes_of_0_and_1_and_under_stock_iree(target, tmp_path):
    """IREE packs the two results of a topk into one buffer, at an open offset."""
    require(target)
    sizes = [(2, 5, 3), (0, 1, 1), (1, 0, 4), (1, 1, 0), (3, 70, 9)]
    samples = [dict(zip("bnm", each, strict=True)) for each in sizes]
    program = df.parse_text(SAMPLE)
    executable = assert_right_at(program, target, samples, portable=True)
    for sample in samples[:: 4 if target == "vulkan" else 2]:
        inputs = df.generate_inputs(program.with_dims(sample))
        results = run_in_stock_iree(executable, inputs, tmp_path)
        for got, want in zip(results, program.eval(inputs), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize(("least", "guards"), [(0, 2), (1, 0)])
def test_only_a_tensor_that_may_be_empty_is_read_under_a_condition(least, guards):
    dims = f"dim n[min={least}]\ndim m[min={least}]\n"
    program = df.parse_text(dims + "x = @param:x -> i8[n]\ny = @param:y -> i8[m]\nz = concat(x, y)")
    assert df.lower(program, "cpu", portable=True).mlir.count("scf.if") == guards


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_branch_need_not_suit_the_sizes_unless_it_is_taken(target):
    require(target)
    program = df.parse_text("""
        go = @param:go -> bool[]
        x = @param:x -> f32[n,2,2]
        y = @param:y -> f32[m,2,2]
        z = if(go, x, y), [both, one]
        r = get_tuple_elem(z)
        module both
        a = @param:a -> f32[n,2,2]
        b = @param:b -> f32[m,2,2]
        c = multibroadcast[out_lens={n,2,2}](b)
        d = dot(a, c)
        e = add(d, c)
        module one
        a = @param:a -> f32[n,2,2]
        b = @param:b -> f32[m,2,2]
        c = neg(a)""")
    executable = df.compile(program, target, portable=True)
    x = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    assert_close(executable.run({"go": True, "x": x, "y": x})[0], x @ x + x)
    assert_close(executable.run({"go": False, "x": x, "y": x[:0]})[0], -x)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_more_workgroups_than_vulkan_has_along_an_axis(target):
    require(target)
    text = "x = @param:x -> f32[n]\ny = abs(x)\nz = reduce_sum[axes={0}](y)\n@return(y, z)"
    assert_right_at(text, target, [{"n": 70_000 * 64 + 1}], portable=True)


@pytest.mark.slow
def test_a_call_is_refused_if_a_temporary_is_beyond_vulkans_indices():
    require("vulkan")
    program = df.parse_text("q = @param:q -> f32[n,2]\ny = attention(q, q, q)")
    executable = df.compile(program, "vulkan", portable=True)
    with pytest.raises(df.InputError, match=r"'line 2' needs n\*n <= 1073741824, but .* 40000"):
        executable.run({"q": np.zeros((40_000, 2), np.float32)})


@pytest.mark.slow
def test_more_lengths_than_vulkan_can_pass_to_a_dispatch_must_be_pinned():
    cases = OpenCases()
    parts = [cases.random("f32", N * K + n, N * M) for n in range(15)]  # Each takes two words.
    cases.add("parts", cases.build("concat", *parts))
    with pytest.raises(NeedsNumberError, match=r"the code that IREE makes of .* the size of k"):
        df.compile(cases.program, arch="ampere", portable=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "allowed"),
    [("fp16", 5e-3), ("bf16", 4e-2), ("int8", 5e-2), ("fp8", 0.15), ("int4_weights", 1e-4)],
)
@pytest.mark.parametrize("target", TARGETS)
def test_a_transformer_at_each_precision(target, precision, allowed):
    """Where activations are rounded, it may stray from the reference as that does from f32."""
    require(target)
    program = networks.transformer(batch=BATCH, length=LENGTH)
    samples = samples_of(program, TOKENS)
    narrow, _ = quantized(program, calibration=samples, **{precision: True})
    executable = df.compile(narrow, target, portable=True)
    for sample in samples:
        assert relative_error(executable.run(sample)[0], narrow.eval(sample)[0]) < allowed


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_published_minilm(target):
    require(target)
    executable = df.compile(df.parse_onnx(path := model_path("minilm")), target, portable=True)
    session, rng = peer(path), np.random.default_rng(0)
    for lens in ((1, 1), (3, 17), (2, 128)):
        feed = {
            "input_ids": rng.integers(0, 30000, lens),
            "attention_mask": (np.arange(lens[1]) <= rng.integers(0, lens[1], (lens[0], 1))) * 1,
            "token_type_ids": np.zeros(lens, np.int64),
        }
        (got,), (want,) = executable.run(feed), session.run(None, feed)
        print(f"{lens}: relative error {relative_error(got, want):.1e}")
        assert got.shape == want.shape and relative_error(got, want) < 1e-4


@pytest.mark.parametrize("passes", ["", "lower-affine"])
def test_irees_arithmetic_is_read_back_as_lengths(passes):
    with ir.Context():
        module = ir.Module.parse("""
            func.func @count(%n: index) -> (index, index, index, index) {
              %a = affine.apply affine_map<()[n] -> (n ceildiv 64)>()[%n]
              %b = affine.apply affine_map<(n) -> ((n - 9) floordiv 4)>(%n)
              %c = affine.apply affine_map<(n) -> ((n - 9) mod 4)>(%n)
              %d = affine.min affine_map<()[n] -> (n * 3, 200)>()[%n]
              return %a, %b, %c, %d : index, index, index, index
            }""")
        PassManager.parse(f"builtin.module({passes})").run(module.operation)
        block = module.body.operations[0].regions[0].blocks[0]
        integers = Integers({block.arguments[0]: N})
        lengths = [integers[value] for value in list(block)[-1].operands]
    assert lengths[0] == (N + 63) // 64
    for n in range(130):
        assert Sizes({"n": n}).of(lengths[1:]) == (*divmod(n - 9, 4), min(3 * n, 200))


@pytest.mark.slow
def test_results_that_iree_packs_together_get_a_block_each():
    cases = OpenCases()
    cases.add("fixed", cases.build("topk", cases.random("f32", 32), k=16))
    cases.add("open", cases.build("topk", cases.random("f32", N, 4), k=2, axis=1))
    returned = df.read_stage(cases.program, "plan", "cpu", portable=True).splitlines()[-1]
    assert "+" not in returned and len(set(re.findall(r"%\d+", returned))) == 4


def test_a_failure_of_iree_on_open_lengths_asks_for_them(monkeypatch):
    def fail(*_, **__):
        raise IreeError("IREE crashed")

    monkeypatch.setattr(Build, "run", fail)
    program = df.parse_text("x = @param:x -> f32[n]\ny = neg(x)")
    with pytest.raises(NeedsNumberError, match=r"IREE crashed. For .*line 2.* the size of n"):
        df.compile(program, "cpu", portable=True, cache=False)


@dataclass(frozen=True)
class Square(Elementwise, name="test_open_square"):
    def infer(self, x):
        return x

    def compute(self, x):
        return x * x


@dataclass(frozen=True)
class Same(df.Operator, name="test_open_same"):
    def infer(self, x):
        return x

    def compute(self, x):
        return x


df.register_lowering(Square)(lambda op, x: arith.mulf(x, x))
df.register_lowering(Same)(lambda op, x: x)


def test_a_users_elementwise_lowering_takes_open_lengths():
    text = "x = @param:x -> f32[n,3]\ny = test_open_square(x)"
    assert_right_at(text, "cpu", [{"n": 0}, {"n": 11}], portable=True)


@pytest.mark.parametrize("portable", [False, True])
def test_a_users_lowering_on_tensors_needs_the_sizes(portable):
    program = df.parse_text("x = @param:x -> f32[n,3]\ny = test_open_same(x)")
    with pytest.raises(NeedsNumberError, match=r"lowering of test_open_same .* the size of n"):
        df.compile(program, "cpu", portable=portable)


CONVOLUTIONS = """
    x = @param:x -> f32[b,3,3,n]
    narrow = convert[target_type=bf16](x)
    w = @literal{seed=1} -> bf16[3,3,1,4]
    strided = convolution[padding={0,3,0,2},stride={3,3}](narrow, w)
    rectified = relu(strided)
    y = @param:y -> f8e4m3fn[3,8,n,1]
    v = @literal{seed=2} -> f8e4m3fn[4,8,3,4]
    padded = quant_convolution[padding={1,4,2,1}](y, v)
    @return(rectified, padded)"""


@pytest.mark.slow
def test_a_cpu_keeps_no_open_image_of_a_convolution_on_its_stack():
    assert_right_at(CONVOLUTIONS, "cpu", [{"b": 2, "n": 7}], portable=True)
