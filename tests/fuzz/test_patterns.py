"""The patterns that passes match, on hostile values. To see one: `pattern_of(NAME, SEED)`."""

from importlib import import_module

import numpy as np
import pytest

import dotfuse as df
from dotfuse.pipelines.passes import attention, convolutions, rewrite
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from dotfuse.pipelines.quantization.epilogues import shorten_epilogues
from tests.fuzz.merging import failures
from tests.fuzz.patterns import PATTERNS, pattern_of
from tests.passes.support import GPU
from tests.support import slow


def pipeline(seed):
    """An odd seed also gets the rewrites that follow our own quantizer."""
    return [*optimization_passes(GPU), *[shorten_epilogues()] * (seed % 2), *fusion_passes(GPU)]


def complaint_after_passes(name, seed):
    case = pattern_of(name, seed)
    case.program.apply(pipeline(seed))
    return case.complaint(case.program.eval(case.inputs))


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("seeds", [range(15), slow(range(15, 500))], ids=["some", "many"])
def test_the_passes_keep_the_result(name, seeds):
    assert not list(filter(None, (complaint_after_passes(name, seed) for seed in seeds)))


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 40))])
def test_compiled_code_gives_it(seed, target):
    cases = [pattern_of(name, seed) for name in PATTERNS]
    assert not [complaint for _, complaint in failures(cases, df.get_target(target))]


def _module(name):
    """The package's attribute of that name is the pass."""
    return import_module(f"dotfuse.pipelines.passes.{name}")


def _added_mask(scores, shown, fill):
    build = scores.build
    scores._add("add", build.elementwise("where", shown, 0, build.literal(np.float32(fill))))


FAULTS = {
    "attention": (attention._Scores, "_hide", _added_mask),
    "convolution": (convolutions, "_scales_safely", lambda *_: True),
    "moves_between_types": (_module("narrow_storage"), "largest", lambda _: 0),
    "quantized_product": (_module("simplify_qdq"), "are_normal", lambda *_: True),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_rule_that_holds_only_for_moderate_values_is_found(name, monkeypatch):
    monkeypatch.setattr(*FAULTS[name])
    assert any(complaint_after_passes(name, seed) for seed in range(500))


@pytest.mark.slow
def test_the_patterns_reach_every_rule(monkeypatch):
    unused = {x.function.__name__ for found in pipeline(1) for x in getattr(found, "rules", ())}
    attempt = rewrite._try

    def watched(candidate, *arguments):
        if (added := attempt(candidate, *arguments)) is not None:
            unused.discard(candidate.function.__name__)
        return added

    monkeypatch.setattr(rewrite, "_try", watched)
    for name in PATTERNS:
        for seed in range(40):
            pattern_of(name, seed).program.apply(pipeline(1))
    # These inline, which no value bears on.
    assert unused == {"fold_branch", "undo_fusion", "lay_out_by_position"}
