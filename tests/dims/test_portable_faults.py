"""Faults of IREE that random graphs met on the portable route, each with others of its kind."""

import re

import pytest
from iree.compiler import ir

import dotfuse as df
from dotfuse.lowering.types import storage_dtype
from dotfuse.pipelines.iree.faults import keep_sound_divisors
from tests.dims.support import assert_right_at
from tests.fuzz.graphs import ALL_TYPES
from tests.fuzz.open_rules import open_case_of
from tests.fuzz.test_compiled import assert_agree
from tests.support import TARGETS, require, slow

DEVICES = [name for name in TARGETS if name != "rocm"]
SEEDS = (148, 295, 553, 645, 647, 654, 739, 2080, 2811)

# IREE reads -4 as 2^64 - 4, and so takes 3*n - 4*(n//2) for a multiple of 3.
PAD = """
    dim n[min=1,max=200]
    x = @param:x -> f32[1,32,3,n]
    y = pad[pads={0,0,0,n-2*(n//2),0,0,0,n-2*(n//2)}](x)"""
# Likewise the 3*((n+2)//3) - 1 columns that the windows cover.
CONVOLUTION = """
    dim n[min=4,max=70]
    x = @param:x -> f32[1,32,2,3,n]
    w = @param:w -> f32[17,32,2,3,3]
    y = convolution[padding={1,1,1,1,2,0},stride={1,1,3},dilation={1,1,2}](x, w)"""
# A length of max(-k, 0) is a multiple of -1 to IREE, which then cuts the axis into blocks of -1.
NEGATED = """
    dim n[min=1]
    x = @param:x -> i64[2,n]
    y = slice[axes={-1},starts={n//2},ends={3},steps={2}](x)"""
# With no loop, IREE would add a scalar to a vector of no axes.
NO_LOOP = """
    dim n[min=1]
    x = @param:x -> i32[n]
    i = @param:i -> i64[]
    z = @param:z -> i32[]
    picked = gather(x, i)
    y = add(picked, z)"""
# IREE's vectors would add a term that no operand gives once for each tile, not for each element.
CONSTANT_TERMS = """
    dim n[min=0,max=200]
    x = @param:x -> f32[n]
    s = @param:s -> f32[]
    k = @literal{1.25} -> f32[]
    count = iota[length=1,start=n]()
    size = convert[target_type=f32](count)
    ks = multibroadcast[out_lens={n,4}](k)
    sizes = multibroadcast[out_lens={16,n}](size)
    scalars = multibroadcast[out_lens={n,4}](s)
    turned = multibroadcast[out_lens={4,n}](k)
    total = reduce_sum[axes={0}](ks)
    product = reduce_prod[axes={1}](turned)
    fixed = reduce_sum[axes={0}](sizes)
    given = reduce_sum[axes={0}](scalars)
    square = dot(turned, ks)
    @return(total, product, fixed, given, square)"""
PROGRAMS = {"pad": PAD, "convolution": CONVOLUTION, "negated": NEGATED, "no_loop": NO_LOOP}
PROGRAMS["constant_terms"] = CONSTANT_TERMS


@pytest.mark.parametrize(
    "name", ["pad", *map(slow, ("convolution", "negated", "no_loop", "constant_terms"))]
)
@pytest.mark.parametrize("target", DEVICES)
def test_open_lengths_give_the_reference_results(name, target):
    require(target)
    sizes = (1, 2, 3, 8) if name == "negated" else (4, 6, 7, 8, 70)
    assert_right_at(PROGRAMS[name], target, [{"n": n} for n in sizes], portable=True)


@pytest.mark.parametrize("name", ["negated", "no_loop", slow("constant_terms")])
def test_compiles_for_cuda(name):
    program = df.parse_text(PROGRAMS[name])
    assert ".entry" in df.read_stage(program, "asm", arch="sm_90", portable=True)


@pytest.mark.parametrize(
    ("name", "workgroups"),
    [("pad", "(3*n-4*(n//2)+63)//64"), slow("convolution", "3*((n+2)//3)-1")],
)
def test_the_grid_of_a_padding_on_cuda_covers_every_column(name, workgroups):
    plan = df.read_stage(df.parse_text(PROGRAMS[name]), "plan", arch="sm_90", portable=True)
    (grid,) = re.findall(r"launch \w+_elementwise_\w+<(.*), 1, 1>", plan)
    ratios = {eval(f"({grid}) / ({workgroups})", {"n": n}) for n in range(4, 200)}
    assert len(ratios) == 1


def test_a_kernel_assumes_only_divisors_that_are_powers_of_2():
    with ir.Context():
        module = ir.Module.parse(f"""
            util.func @kernel(%a: index, %b: index) {{
              %0:2 = util.assume.int
                %a[<umin = 3, umax = 960, udiv = 96>, <udiv = {2**64 - 1}>],
                %b[<udiv = 8>, <umax = 9>] : index, index
              util.return
            }}""")
        keep_sound_divisors(module)
        kept = re.findall(r"<(u[^>]*)>", str(module))
    assert kept == ["umin = 3, umax = 960, udiv = 32", "udiv = 1", "udiv = 8", "umax = 9"]


# Each reads `s`, a slice that IREE's SPIR-V would start at a whole vector. `w` is f32[32,32].
READERS = {
    "neg": ("f32", "neg(s)"),
    "half": ("f16", "neg(s)"),
    "byte": ("i8", "neg(s)"),
    "rows": ("f32", "reduce_sum[axes={1}](s)"),
    "left": ("f32", "dot(s, w)"),
    "right": ("f32", "dot(w, s)"),
    "copy": ("f32", "identity(s)"),
    "total": ("f32", "reduce_sum[axes={0,1}](s)"),
    "turned": ("f32", "transpose[permutation={1,0}](s)"),
    "softmax": ("f32", "softmax[axis=1](s)"),
    "scan": ("f32", "prefix_scan_sum[axis=0](s)"),
    "argmax": ("f32", "argmax[axis=0](s)"),
    "joined": ("f32", "concat[axis=0](s, w)"),
}


@pytest.mark.parametrize("names", [["neg"], slow(list(READERS))], ids=["one", "all"])
def test_a_slice_may_start_inside_a_vector(names, target):
    lines = ["w = @param:w -> f32[32,32]"]
    for position, name in enumerate(names):
        (dtype, reader), start = READERS[name], 1 + position % 3
        lines += [
            f"x_{name} = @param:x_{name} -> {dtype}[32,64]",
            f"s_{name} = slice[axes={{1}},starts={{{start}}},ends={{{start + 32}}}](x_{name})",
            f"{name} = " + re.sub(r"\bs\b", f"s_{name}", reader),
        ]
    text = "\n".join([*lines, f"@return({', '.join(names)})"])
    assert_right_at(text, target, [{}], portable=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", DEVICES)
def test_the_random_graphs_agree_with_the_reference(target):
    require(target)
    assert_agree(SEEDS, df.get_target(target, portable=True), open_case_of)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_the_random_graphs_compile_for_cuda(seed):
    stored = df.get_target(arch="sm_90").device.types
    case = open_case_of(seed, [dtype for dtype in ALL_TYPES if storage_dtype(dtype) in stored])
    assert ".entry" in df.read_stage(case.program, "asm", arch="sm_90", portable=True)
