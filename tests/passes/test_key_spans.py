"""Which attention gets spans, and what they hold."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.pipelines.pipeline import named_passes

LOWEST = df.DType.F32.limits[0]
PAST, NEW = df.Dim(name="past"), df.Dim(name="new")


def layers(queries, keys, mask_lens, count=2, heads=4, fill=None):
    program = df.Program()
    build = df.Builder(main := program.get_main_module())
    x, k = (
        main.add_parameter(a, df.Shape("f32", [heads, n, 8]))
        for a, n in (("q", queries), ("k", keys))
    )
    mask = main.add_parameter("mask", df.Shape("f32" if fill is None else "bool", mask_lens))
    mask = build.broadcast(mask, [heads, queries, keys])
    for _ in range(count):
        x = build("attention", x, k, k, mask, fill=fill)
    main.add_return([x])
    program.apply(named_passes("find_key_spans"))
    return program, [x for x in main if x.name == "attention"]


@pytest.mark.parametrize(
    ("queries", "keys", "mask", "pays"),
    [
        (NEW, PAST + NEW, [NEW, PAST + NEW], True),
        (1, 4096, [4096], True),
        (1, PAST + 1, [PAST + 1], False),
        (512, 512, [512], False),
        (128, 128, [128, 128], False),
        (512, 512, [4, 512, 512], False),
    ],
)
def test_spans_are_found_only_where_they_can_pay(queries, keys, mask, pays):
    _, (first, second) = layers(queries, keys, mask)
    assert first.op.spans == second.op.spans == pays
    assert first.inputs[3:] == second.inputs[3:]


@pytest.mark.parametrize(("lowest", "pays"), [(-30, False), (LOWEST, True)])
def test_a_constant_bias_has_spans_only_if_it_hides_keys(lowest, pays):
    program = df.Program()
    build = df.Builder(main := program.get_main_module())
    x = main.add_parameter("x", df.Shape("f32", [256, 8]))
    bias = build.literal(np.triu(np.full((256, 256), lowest, np.float32), 1))
    main.add_return([build("attention", x, x, x, bias)])
    program.apply(named_passes("find_key_spans"))
    assert main.results[0].op.spans == pays


def spans_of(mask, **attributes):
    program, (attention, _) = layers(NEW, PAST, [NEW, PAST], **attributes)
    program.get_main_module().add_return(attention.inputs[-3:])
    q, k = (np.zeros((4, n, 8), np.float32) for n in mask.shape)
    return np.concatenate(program.eval({"q": q, "k": k, "mask": mask}), -1)[0].tolist()


def test_the_spans_of_a_bias():
    rows = {
        (0, 0, -np.inf, -np.inf): [0, 2, 2],
        (LOWEST, 0, 0, -65504): [1, 3, 3],
        (0, -np.inf, 0, LOWEST): [0, 3, 1],
        (0, 0, -1e4, -1e4): [0, 4, 2],
        (-np.inf, 0.5, 0, -np.inf): [1, 3, 1],
        (-np.inf,) * 4: [0, 4, 0],
        (LOWEST, LOWEST, LOWEST, -np.inf): [0, 3, 0],
        (0, np.nan, -np.inf, -np.inf): [0, 4, 1],
    }
    assert spans_of(np.array(list(rows), np.float32)) == list(rows.values())


@pytest.mark.parametrize(("fill", "want"), [(LOWEST, [1, 3, 3]), (-9.0, [0, 4, 0])])
def test_the_spans_of_a_mask(fill, want):
    assert spans_of(np.array([[0, 1, 1, 0], [0] * 4], bool), fill=fill) == [want, [0, 4, 0]]


def test_a_program_with_spans_can_be_saved_and_optimized_again():
    program = df.parse_text(str(layers(1, 4096, [4096])[0]))
    program.apply(named_passes("expand_composites"))
    assert [len(x.inputs) for x in program.get_main_module() if x.name == "attention"] == [4, 4]
