"""docs/operators.md comes from the registry: `python -m tests.onnx.test_operator_table`."""

from itertools import groupby
from pathlib import Path

import onnx
import pytest

from dotfuse.dialects.onnx import supported_operators
from dotfuse.dialects.onnx.registry import NEWEST_OPSET

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"


def page():
    rows = supported_operators()
    lines = [
        "# ONNX operators",
        "",
        "This page lists the ONNX operators that dotfuse imports, and those that it refuses. An",
        "*opset* is a numbered version of ONNX's operators. Each operator follows the rules of",
        f"every opset from the one shown to {NEWEST_OPSET}. The note *by its ONNX function body*",
        "means that dotfuse expands ONNX's own definition of the operator in terms of others.",
        "[ONNX models](onnx.md) has the limits that apply to all of them.",
        "",
        "`dotfuse ops` prints the same list, and `python -m tests.onnx.test_operator_table` writes",
        "this page.",
    ]
    for domain, group in groupby((row for row in rows if row.supported), lambda row: row.domain):
        lines += ["", f"## {domain}", "", "| Operator | From opset | Notes |", "|---|---|---|"]
        lines += [f"| {row.name} | {row.since} | {row.note} |" for row in group]
    refused = ", ".join(row.name for row in rows if not row.supported)
    lines += ["", "## Refused", "", f"{refused}, and all of `ai.onnx.ml` and the training domain."]
    return "\n".join(lines) + "\n"


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_OPSET, reason="onnx is older")
def test_the_page_is_current():
    assert PAGE.read_text() == page(), __doc__


if __name__ == "__main__":
    PAGE.write_text(page())
