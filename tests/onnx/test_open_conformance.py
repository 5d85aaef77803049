"""ONNX's node cases, with every axis of every input left open."""

import pytest

from tests.onnx.conformance import node_cases, outcomes
from tests.onnx.test_conformance import REFUSED

pytestmark = pytest.mark.slow


def test_none_is_wrong_and_nine_in_ten_pass_with_no_pinning(any_target):
    cases = [case for case in node_cases() if case.name not in REFUSED]
    found = list(outcomes(cases, any_target, is_open=True))
    allowed = ("passed", "closer", "drawn", "pinned", "excluded")
    assert [outcome for outcome in found if outcome[1] not in allowed] == []
    assert sum(verdict == "passed" for _, verdict, _ in found) >= 0.9 * len(cases)
