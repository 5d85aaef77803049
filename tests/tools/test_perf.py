"""The threads, the memory and the peer of `dotfuse perf`, and the progress of a compile."""

import re
from pathlib import Path

import numpy as np
import pytest

from dotfuse import DType, compile, parse_text
from dotfuse.pipelines.iree import process
from dotfuse.runtime import executable
from dotfuse.runtime.signature import MlirOpRecord
from dotfuse.runtime.timing import KernelTime
from dotfuse.tools.onnxruntime_peer import Peer
from dotfuse.tools.profile import OpTime, op_times, profile
from dotfuse.tools.roofline import Roof, standings
from tests.planning.test_plans import COUNTING

PINNED = "model.onnx --cpu --dim batch=2 --dim length=3,5"


@pytest.mark.parametrize("command", ["run", "perf --seconds 0"])
def test_threads_reach_the_device(dotfuse, vmfb, monkeypatch, command):
    asked, open_queue = [], executable.open_queue

    def noting(device, threads, owner):
        asked.append(threads)
        return open_queue(device, threads, owner)

    monkeypatch.setattr(executable, "open_queue", noting)
    dotfuse(f"{command} --threads 1", vmfb)
    dotfuse(f"{command} layers.dfir --cpu --threads 3")
    assert asked == [1, 3]


def test_an_op_is_led_by_its_root_and_node_and_few_samples_give_no_percentile(dotfuse, vmfb):
    out = dotfuse("perf --seconds 0", vmfb).out
    assert re.search(r"^dot +/layer/<b>MatMul</script> and 2 more .* mlir_main:\w+$", out, re.M)
    assert re.search(r"^host to host +[\d.]+ \w+ +- +3$", out, re.M)


def test_memory_is_that_of_the_plan(dotfuse, vmfb):
    memory = dotfuse("perf --seconds 0 --json", vmfb).json["memory"]
    exact = {
        "weights": 4 * (10 * 20 + 20 * 4),
        "temporaries": 4 * 6 * 20,
        "inputs_and_outputs": 8 * 6 + 4 * 4 + 4 * 6 * 4,
    }
    assert memory.pop("state") == 0
    assert all(exact[name] <= size < 2 * exact[name] for name, size in memory.items()), memory


def test_the_race_checks_the_results_at_each_size(dotfuse, monkeypatch):
    pytest.importorskip("onnxruntime")
    line = f"perf {PINNED} --seconds 0 --threads 1 --against onnxruntime -q"
    outcome = dotfuse(line, "--json")
    races = [record["against"] for record in outcome.json["sweep"]]
    assert [race["agrees"] for race in races] == [True, True] and not outcome.err
    assert races[0]["ratio"] == races[0]["seconds"] / races[0]["peer_seconds"]

    outputs = Peer.outputs
    monkeypatch.setattr(Peer, "outputs", lambda *given: {"y": outputs(*given)["y"] + 1})
    outcome = dotfuse(line)
    assert "y differs from onnxruntime's at ids i64[2,5]" in outcome.err
    assert outcome.out.endswith("(CPUExecutionProvider), but their results differ\n")


@pytest.mark.parametrize("route", ["--arch sm_80", "--cpu --portable"])
def test_code_generation_counts_its_parts_and_writes_the_same_file(dotfuse, monkeypatch, route):
    def ticking_at_the_end(*arguments):
        log = log_of(*arguments)
        arguments[-1]()
        return log

    log_of = process._log_of
    monkeypatch.setattr(process, "_log_of", ticking_at_the_end)
    Path("two.dfir").write_text("x = @param:x -> f32[4,4]\ny = tanh(x)\nz = dot(y, y)")
    progress = dotfuse(f"compile two.dfir {route} --no-cache").err
    for step in ("lowered", "assembled"):
        assert re.search(rf"generating code: ([1-9]) of \1 parts {step}", progress), progress
    options = {"arch": "sm_80"} if "arch" in route else {"target": "cpu", "portable": True}
    program = parse_text(Path("two.dfir").read_text(), "two.dfir")
    compile(program, cache=False, **options).save("silent.vmfb")
    assert Path("silent.vmfb").read_bytes() == Path("two.vmfb").read_bytes()


def test_the_roofline_lists_the_costliest_first(dotfuse, vmfb):
    record = dotfuse("perf --seconds 0 --roofline --json", vmfb).json
    shares = [x["share"] for x in record["roofline"]]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    assert {x["op"] for x in record["roofline"]} == {x["name"] for x in record["mlir_ops"]}
    assert {x["multiplies"] for x in record["mlir_ops"] if x["root"] == "dot"} == {"f32"}
    assert re.search(r"roofline +reached +limit", dotfuse("perf --seconds 0 --roofline", vmfb).out)


def test_a_loops_body_counts_once_for_each_trip():
    inputs = {"go": np.array(True), "x": np.ones(1024, np.float32), "trips": np.array(7)}
    measured = profile(compile(parse_text(COUNTING), "cpu"), inputs, 0)
    assert {x.runs for x in measured.ops} == {7}
    assert {x.count for x in standings(measured.ops, Roof({256: 1e-6}, {}))} == {7}


def test_every_launch_is_counted_once_among_the_ops():
    kernels = {"first": ("a",), "twin": ("a",), "body": ("b", "thin", "c"), "not taken": ("d",)}
    ops = [MlirOpRecord(name, "", (), own, 3 * 10**12) for name, own in kernels.items()]
    launches = [("a", 1), ("a", 3), *[("b", 1), ("c", 0.5)] * 4]
    timed = op_times(ops, [KernelTime(*launch) for launch in launches])
    found = [(x.op.name, x.runs, x.seconds, x.teraflops) for x in timed]
    assert found == [("first", 1, 2, 1.5), ("twin", 1, 2, 1.5), ("body", 4, 6, 2)]


def test_a_roofline_is_the_longer_of_moving_and_multiplying():
    def timed(kernel, seconds, size, operations=0):
        dtype = DType.F16 if operations else None
        return OpTime(MlirOpRecord(kernel, "", (), (kernel,), operations, size, "", dtype), seconds)

    roof = Roof({100: 1.0, 1100: 3.0}, {DType.F16: 10.0})
    ops = [timed("tiny", 4, 10), timed("norm", 60, 2200), *[timed("dot", 50, 600, 390)] * 2]
    found = [(x.op.name, x.count, x.roofline, x.limit, x.is_slow) for x in standings(ops, roof)]
    assert found == [
        ("dot", 2, 40, "arithmetic", False),
        ("norm", 1, 6, "memory", True),
        ("tiny", 1, 1, "launch", False),
    ]
