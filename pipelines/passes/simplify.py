"""The passes made of the rules that are always worth applying."""

from __future__ import annotations

from dotfuse.pipelines.passes.fold_constants import EMPTY_RULES, FOLDING_RULES
from dotfuse.pipelines.passes.rewrite import Rewrite
from dotfuse.pipelines.passes.simplify_algebra import ALGEBRA_RULES
from dotfuse.pipelines.passes.simplify_views import VIEW_RULES

# Views go first: they shrink a computation on broadcasts before folding would expand it.
SIMPLIFYING_RULES = (*EMPTY_RULES, *VIEW_RULES, *ALGEBRA_RULES, *FOLDING_RULES)


def simplify_views() -> Rewrite:
    return Rewrite("simplify_views", (*EMPTY_RULES, *VIEW_RULES))


def simplify() -> Rewrite:
    """Simplifies views and arithmetic, and folds constants, each opening the way for the others."""
    return Rewrite("simplify", SIMPLIFYING_RULES)
