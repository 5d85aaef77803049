"""An `mlir_op` that takes the portable route unasked is named, with the reason."""

from pathlib import Path

import pytest

from tests.targets.test_stages import Whole

TEXT = f'x = @param:x -> f32[8]\ny = {Whole.name}(x) from "the negation"'
REASON = "no scheduled kernel for the operator"


@pytest.mark.filterwarnings("ignore:.*may be slow")
def test_compile_perf_and_the_report_say_so(dotfuse):
    Path("whole.dfir").write_text(TEXT)
    (reason,) = dotfuse("compile whole.dfir --cpu -o whole.vmfb --json").json["fallbacks"].values()
    assert REASON in reason
    printed = dotfuse("perf whole.vmfb --seconds 0.01").out
    assert f"the {Whole.name} from the negation (mlir_" in printed and REASON in printed
    dotfuse("report whole.dfir --cpu --seconds 0.01 -o whole.html")
    assert REASON in Path("whole.html").read_text()


def test_the_portable_route_is_no_fallback_if_it_was_asked_for(dotfuse):
    Path("whole.dfir").write_text(TEXT)
    assert dotfuse("compile whole.dfir --cpu --portable -o x.vmfb --json").json["fallbacks"] == {}
