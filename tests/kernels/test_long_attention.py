"""Attention that splits its keys, shares them among heads, or skips those that a mask hides."""

from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.dims import Sizes
from dotfuse.lowering.assembly import index_limits
from dotfuse.pipelines.backends.gpu import matrices
from dotfuse.runtime.timing import dispatches
from tests.kernels.masks import LOWEST, MASKS, Masked
from tests.kernels.support import assert_scheduled
from tests.support import Cases, assert_close, slow


def grouped(build, q, k, v, *masks, **attributes):
    """q is [batch, shared, group, queries, width]. k and v have no axis for the group."""
    *batch, queries, _ = q.shape.lens
    k, v = (build.reshape(x, [*batch[:2], 1, *x.shape.lens[2:]]) for x in (k, v))
    k, v = (build.broadcast(x, [*batch, *x.shape.lens[3:]]) for x in (k, v))
    masks = (build.broadcast(x, [*batch, queries, k.shape.lens[-2]]) for x in masks)
    return build("attention", q, k, v, *masks, **{"scale": 0.3, **attributes})


def add_case(cases, dtype, group, queries, keys, width, *masks, batch=1, shared=2, **attributes):
    q = cases.random(dtype, batch, shared, group, queries, width)
    k, v = (cases.random(dtype, batch, shared, keys, width) for _ in range(2))
    name = f"{group} heads of {width}, {queries} by {keys}, {attributes}"
    cases.add(name, grouped(cases.build, q, k, v, *map(cases.given, masks), **attributes))


def band(queries, keys, window=1 << 30):
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (distance >= 0) & (distance < window)


def as_bias(shown, low, dtype=np.float32):
    return np.where(shown, 0, low).astype(dtype)


STEPS = [(4, 1, 1100, 64), (1, 1, 70, 64), (7, 1, 1300, 128), (3, 2, 1029, 40), (2, 1, 1500, 10)]
STEPS += [(4, 5, 1100, 64), (16, 1, 2100, 32), (5, 1, 200, 80), (8, 1, 1030, 256)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_a_few_queries_over_many_keys(target, dtype):
    cases = Cases()
    for group, queries, keys, width in STEPS:
        add_case(cases, dtype, group, queries, keys, width)
    assert_scheduled(cases, target)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "rows"), [("f32", 2), ("f16", 2), ("f16", 19)])
def test_masks_keep_their_meaning_across_splits(target, dtype, rows):
    cases = Cases()
    for case in MASKS:
        case(Masked(cases, dtype, rows, keys=1100))
    assert_scheduled(cases, target)


def growing_cache(dtype, batch, new, width=32):
    """Keys and values lie with their growing axis outermost, as a state keeps them."""
    program, keys = df.Program(), df.Dim(name="past") + new
    build = df.Builder(main := program.get_main_module())
    q = main.add_parameter("q", df.Shape(dtype, [batch, 2, 3, new, width]))
    k, v = (main.add_parameter(x, df.Shape(dtype, [keys, batch, 2, width])) for x in "kv")
    k, v = (build.transpose(x, [1, 2, 0, 3]) for x in (k, v))
    key, first = build("iota", length=keys), build("iota", length=new, start=keys - new)
    later = build.elementwise("less", build.reshape(first, [new, 1]), key)
    bias = build.elementwise("where", later, -np.inf, build.literal(np.float32(0).reshape(())))
    main.add_return([grouped(build, q, k, v, bias, zero_nan_rows=True)])
    return program


def check_at(program, target, samples):
    executable, launched = df.compile(program, target), []
    for sizes in samples:
        inputs = df.generate_inputs(pinned := program.with_dims(sizes))
        (got,), (again,) = executable.run(inputs), executable.run(inputs)
        assert_close(got, pinned.eval(inputs)[0], name=str(sizes))
        np.testing.assert_array_equal(got, again)
        launched.append(dispatches(executable, inputs=inputs))
    return launched


@pytest.mark.parametrize("dtype", ["f32", slow("f16")])
def test_steps_launch_the_same_kernels_as_the_past_grows(target, dtype):
    pasts = [0, 5, 1100, 1101, 1102, 1103, 4500]
    program = growing_cache(dtype, df.Dim(name="b", typical=1), 1)
    launched = check_at(program, target, [{"past": n, "b": 1 + (n == 5)} for n in pasts])
    assert all(names == launched[-1] for names in launched[2:])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_prompt_after_any_past(target, dtype):
    program = growing_cache(dtype, df.Dim(name="b", typical=1), df.Dim(name="new"))
    sizes = [(1, 0, 1), (1, 0, 0), (2, 1200, 1), (1, 1200, 7), (1, 0, 300), (3, 77, 130)]
    sizes += [(1, 1200, 17), (1, 3, 3000)]
    check_at(program, target, [{"b": b, "past": past, "new": new} for b, past, new in sizes])


def causal(cases, dtype):
    """Some queries of a batch that is padded on the left see nothing, and get the mean."""
    shown = band(150, 260) & (np.arange(260) >= np.array([0, 130]).reshape(2, 1, 1, 1, 1))
    add_case(cases, dtype, 2, 150, 260, 16, as_bias(shown, LOWEST), batch=2)


def other_masks(cases, dtype):
    random, shown = np.random.default_rng(0), band(300, 333, window=140)
    add_case(cases, dtype, 2, 300, 333, 64, shown, fill=-np.inf)
    add_case(cases, dtype, 3, 300, 333, 32, as_bias(shown, -65504, np.float16), floor=LOWEST)
    slopes = random.normal(size=shown.shape).astype(np.float32)
    add_case(cases, dtype, 2, 300, 333, 24, slopes, shown, fill=LOWEST, bias_first=True)
    holes = band(256, 256) & (random.random(256) < 0.9) & (np.arange(256) > 20)
    add_case(cases, dtype, 2, 256, 256, 16, as_bias(holes, -np.inf), zero_masked_rows=True)
    add_case(cases, dtype, 2, 256, 256, 16, as_bias(holes, -np.inf), scale=-0.5)
    for used in (1, 700):
        add_case(cases, dtype, 4, 1, 1536, 64, as_bias(np.arange(1536) < used, -np.inf))
    add_case(cases, dtype, 4, 6, 1536, 64, as_bias(band(6, 1536, window=600), LOWEST))


def large_blocks(cases, dtype):
    add_case(cases, dtype, 4, 600, 700, 64, as_bias(band(600, 700), -np.inf), shared=8)
    add_case(cases, dtype, 4, 600, 600, 128, band(600, 600, 300), shared=8, fill=LOWEST)
    add_case(cases, dtype, 1, 600, 500, 64, batch=2, shared=20, zero_nan_rows=True)


@pytest.mark.parametrize(
    ("dtype", "masks"),
    [("f16", causal), slow("f32", causal), *(slow(x, other_masks) for x in ("f16", "bf16", "f32"))],
)
def test_hidden_keys_are_skipped(target, dtype, masks):
    masks(cases := Cases(), dtype)
    assert_scheduled(cases, target)


@pytest.mark.slow
def test_the_portable_route_ignores_spans(target):
    causal(cases := Cases(), "f32")
    cases.check(target, portable=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_enough_work_for_large_blocks(target, dtype):
    large_blocks(cases := Cases(), dtype)
    assert_scheduled(cases, target)


@pytest.mark.slow
@pytest.mark.parametrize("width", [40, 80, 160, 512])
def test_heads_of_any_width(target, width):
    add_case(cases := Cases(), "f16", 1, 70, 90, width, scale=0.1)
    assert_scheduled(cases, target)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_scores_may_jump_or_fall_in_any_block(target, dtype):
    cases = Cases()
    steps = np.repeat([0, 7, 16, -30, 60, 5000, 5001, -np.inf, 3e38], 128).astype(np.float32)
    for keys in (640, 896, 1152):
        bias = np.stack([steps[:keys], steps[:keys][::-1]]).reshape(2, 1, 1, 1, keys)
        add_case(cases, dtype, 1, 130, keys, 40, bias, batch=2, shared=1)
    assert_scheduled(cases, target)


@pytest.mark.slow
def test_an_open_number_of_queries_gives_the_same_bits_on_every_run(target):
    """A few large keys make only some rows raise their peaks."""
    program = df.parse_text("""
        dim n[min=300,max=1000,typical=700]
        q = @param:q -> f16[48,n,16]
        k = @param:k -> f16[48,n,16]
        y = attention[scale=0.25](q, k, k)""")
    random, executable = np.random.default_rng(0), df.compile(program, target)
    q, k = random.normal(size=(2, 48, 650, 16))
    inputs = {"q": np.float16(q), "k": np.float16(k * np.where(k[..., :1] > 2.3, 6, 0.7))}
    assert len({executable.run(inputs)[0].tobytes() for _ in range(3)}) == 1


def test_a_few_queries_with_heads_or_values_of_one_element(target):
    cases = Cases()
    for depth, width in [(32, 1), (1, 8)]:
        q, k, v = (cases.random("f32", *lens) for lens in [(2, depth), (65, depth), (65, width)])
        cases.add(f"{depth} and {width}", cases.build("attention", q, k, v, scale=0.5))
    assert_scheduled(cases, target)


@pytest.mark.parametrize("queries", [1, slow(70)])
def test_the_unused_part_of_a_cache_is_not_read(target, queries):
    add_case(
        cases := Cases(),
        "f32",
        2,
        queries,
        1024,
        16,
        np.arange(1024) <= np.arange(queries)[:, None] + 9,
        fill=-np.inf,
    )
    (want,) = cases.program.eval(cases.inputs)
    cases.inputs["x2"][:, :, 256:] = np.nan
    assert_close(df.compile(cases.program, target).run(cases.inputs)[0], want)


def test_what_heads_share_counts_once_against_the_reach_of_indices():
    lowered = df.lower(growing_cache("f16", 1, df.Dim(name="new")), arch="sm_90")
    limits = index_limits(lowered.program.get_main_module(), lowered.assembly)

    def allows(tokens):
        return all(Sizes({"past": 0, "new": tokens})[limit.length] >= 0 for limit in limits)

    assert allows(1 << 15) and not allows(1 << 16)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "probed"])
def test_kernels_for_tensor_cores_compile_without_a_card(arch):
    options = {"arch": arch}
    if arch == "probed":
        card = df.get_target(arch="ampere").device
        shapes = (*card.matrix_shapes, *matrices(16, df.DType.BF16))
        card = replace(card, features=card.features | {"nvidia_matrices"}, matrix_shapes=shapes)
        options = {"target": "vulkan", "device": card}
    program = growing_cache("f16", 1, df.Dim(name="new"), width=64)
    sign = {"sm_80": "mma.sync", "sm_90": "wgmma", "probed": "insert_thread_local"}[arch]
    assert sign in df.lower(program, **options).mlir
    df.compile(program, **options)
