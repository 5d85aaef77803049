"""The commands, and `verify`, on programs and files with open dimensions."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import dotfuse as df
from dotfuse.dialects.dims import blaming, equal, indicator
from dotfuse.pipelines import targets
from dotfuse.runtime import timing
from dotfuse.tools.verification.coverage import Coverage
from tests.tools.support import BIAS, Target, embed, embedding_model

PAIRS = """
    dim n[min=2,max=40,typical=8]
    module main
    x = @param:x -> f32[n,3]
    pairs = reshape[dims={n//2,6}](x) from "pairs"
    first = tanh(pairs) from "first"
    second = sigmoid(first) from "second"
    last = neg(second) from "last"
    @return[names={y}](last)
"""


@dataclass
class PlantAt:
    """A pass that spoils a node of PAIRS, only if n is open and only at one size."""

    node: str
    size: int
    name: str = "plant"

    @blaming("plant")
    def apply(self, module):
        for victim in [x for x in module if self.node in x.origin and x.inputs][-1:]:
            for n in module.dims if victim.name != "@return" else ():
                build = df.Builder(module, module.after(victim), victim.origin)
                flag = build("iota", length=1, start=indicator(equal(n, self.size)))
                shift = build.convert(flag, df.DType.F32)
                module.replace_instruction(victim, build.elementwise("add", victim, shift))


@pytest.fixture(scope="module")
def open_vmfb(tmp_path_factory):
    path = tmp_path_factory.mktemp("open") / "open.vmfb"
    dims = {"batch": df.Dim(1, 4, 1), "length": df.Dim(1, 20, 5)}
    df.compile(df.parse_onnx(embedding_model(), dims), "cpu").save(path)
    return path


def sizes_in(record):
    return [tuple(check["sizes"].values()) for check in record["sizes"]]


def test_compile_says_what_is_open(dotfuse, open_vmfb):
    line = "compile model.onnx --cpu --dim batch=1..4 --dim length=1..20@5"
    assert dotfuse(line).out.splitlines()[2:] == [
        "  batch is open: from 1 to 4, tuned for 1",
        "  length is open: from 1 to 20, tuned for 5",
    ]
    [entry] = dotfuse(f"{line} --json").json["specializations"]
    assert entry["dims"]["length"] == {"min": 1, "max": 20, "typical": 5}
    assert entry["outputs"] == {"y": "f32[batch,length,4]"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dim n=..20", "dim n[min=2,max=20,typical=8]"),
        ("--dim n=10..", "dim n[min=10,max=40,typical=10]"),
        ("--dim 'n = 4 .. 6 @ 6'", "dim n[min=4,max=6,typical=6]"),
        ("--dim n=6..6", "f32[3,6]"),
        ("--dim n=6", "f32[3,6]"),
        ("--batch 6", "f32[3,6]"),
        ("--input-dim @x 6 3", "f32[3,6]"),
    ],
)
def test_flags_narrow_text_and_saved_programs(dotfuse, flags, expected):
    Path("pairs.dfir").write_text(PAIRS)
    df.parse_text(PAIRS).save("pairs.dfp")
    for name in ("pairs.dfir", "pairs.dfp"):
        assert expected in dotfuse(f"read {name} {flags}").out
    assert "must be from 2 to 40" in dotfuse("read pairs.dfp --dim n=1..8", code=2).err


def test_run_takes_sizes_from_inputs_flags_or_the_typical_ones(dotfuse, open_vmfb):
    def shape(*words):
        return dotfuse("run --json", *words).json["outputs"]["y"]["shape"]

    assert shape(open_vmfb) == [1, 5, 4]
    assert shape(open_vmfb, "--batch", 3, "--dim", "length=7", "--fill0", "ids") == [3, 7, 4]
    assert shape(open_vmfb, "--input-dim", "@ids", 2, 9) == [2, 9, 4]
    assert shape("model.onnx", "--ref", "--dim", "length=..9@3", "--fill1", "ids") == [1, 3, 4]
    ids, bias = np.arange(8).reshape(4, 2), np.float32([1, -1, 0, 2])
    np.savez("in.npz", **{"ids": ids, BIAS: bias})
    dotfuse("run --input in.npz -o out.npy", open_vmfb)
    np.testing.assert_allclose(np.load("out.npy"), embed(ids, bias), atol=1e-5)
    for flags, message in {
        "--dim length=21": "makes length 21, but it must be from 1 to 20",
        "--dim length=3 --input in.npz": "length should be 3, but input ids makes length 2",
        "--dim length=3,4": "run takes one size for each --dim",
        "--dim width=3": "its dimensions are batch, length",
    }.items():
        assert message in dotfuse(f"run {flags}", open_vmfb, code=2).err


def test_an_input_whose_length_is_a_sum_decides_the_others():
    program = df.parse_text("""
        past = @param:past -> f32[p]
        new = @param:new -> f32[n]
        mask = @param:mask -> f32[p+n]""")
    for given in ({"mask": np.ones(200)}, {"mask": np.ones(5), "past": np.ones(3)}):
        lens = {name: len(x) for name, x in df.generate_inputs(program, given).items()}
        assert lens["past"] + lens["new"] == lens["mask"]


def test_perf_takes_a_size_or_sweeps(dotfuse, open_vmfb):
    record = dotfuse("perf --seconds 0 --json --batch 2 --dim length=3", open_vmfb).json
    [dot] = (op for op in record["mlir_ops"] if op["root"] == "dot")
    assert dot["operations"] == 2 * 6 * 20 * 4 + 2 * 6 * 4
    inputs = {"ids": np.zeros((2, 3), int), BIAS: np.zeros(4, "f")}
    assert len(timing.dispatches(df.load(open_vmfb), inputs=inputs)) == record["dispatches"]
    assert timing.dispatches(df.load(open_vmfb), inputs=inputs) != []
    swept = dotfuse("perf --seconds 0 --json", open_vmfb).json["sweep"]
    assert [tuple(x["sizes"].values()) for x in swept] == [(1, 5), (4, 5), (1, 1), (1, 20)]
    out = dotfuse("perf --seconds 0 --batch 1 --dim length=2,9", open_vmfb).out
    assert re.findall(r"^batch=1, length=(\d+) .* [mu]s", out, re.MULTILINE) == ["2", "9"]


def test_verify_checks_an_open_file_at_its_own_sizes(dotfuse, open_vmfb):
    found = sizes_in(dotfuse("verify model.onnx --json --compiled", open_vmfb).json)
    assert found[0] == (1, 5) and {(1, 1), (1, 20), (4, 5)} <= set(found)
    found = sizes_in(dotfuse("verify model.onnx --json --batch 3 --compiled", open_vmfb).json)
    assert {(1,), (5,), (20,)} <= set(found)
    np.save("ids.npy", np.ones((2, 7), int))
    record = dotfuse("verify model.onnx --json --input ids=ids.npy --compiled", open_vmfb).json
    assert sizes_in(record) == [(2, 7)]
    other = embedding_model()
    other.graph.node[-1].op_type = "Abs"
    onnx.save(other, "other.onnx")
    out = dotfuse("verify other.onnx --compiled", open_vmfb, code=1).out
    assert re.search(r"FAILED at \d+ size.*node: activate\n  mlir_op: mlir_", out, re.DOTALL)


def test_an_open_model_is_checked_against_each_function_of_a_fixed_file(vmfb):
    result = df.verify(df.parse_onnx(embedding_model()), compiled=vmfb)
    assert result.passed
    assert [tuple(check.sizes.values()) for check in result.sizes] == [(2, 3), (2, 5)]


def test_verify_compiles_once_and_skips_sizes_that_break_a_requirement():
    program, target = df.parse_text(PAIRS).with_dims({"n": df.Dim(3, 39, 7)}), Target()
    result = df.verify(program, target)
    assert result.passed and target.compiles == 1
    assert [check.sizes["n"] for check in result.sizes] == [8, 4, 6, 10, 38]
    assert "ok at 5 size(s) of n" in str(result)


def test_a_fault_at_one_size_is_traced_and_reproduced_there(dotfuse, monkeypatch):
    get_target, passes = targets.get_target, [PlantAt("second", 40)]
    monkeypatch.setattr(targets, "get_target", lambda *a, **k: get_target(*a, **k, passes=passes))
    Path("pairs.dfir").write_text(PAIRS)
    out = dotfuse("verify pairs.dfir --ref --reproducer r", code=1).out
    assert "FAILED: the whole program at n=40\n" in out and "FAILED at 1 size(s) of n: 40\n" in out
    assert re.search(r"Failure starts at: .*sigmoid.*\n  node: second\n", out)
    command = out.partition("To reproduce it alone: dotfuse ")[2]
    assert "FAILED: the whole program at n=40\n" in dotfuse(command, code=1).out


def test_sizes_are_chosen_beside_each_edge_of_the_plan():
    program = df.parse_text("x = @param:x -> f32[n,4096]\ny = neg(x)")
    n = program.dims["n"]
    few, many = indicator(n <= 20), indicator(n > 20)
    grids = [((n + 7) // 8 * few, 1), ((n + 63) // 64 * many, 2), (indicator(n > 10**7),)]
    coverage = Coverage(program, {"n": 128}, [n], grids)
    assert [point["n"] for point in coverage.points] == [0, 1, 8, 9, 20, 21, 64, 65, 127, 129, 512]
    assert coverage.notes[0].startswith("n has no upper end; 512 stands for that")


@pytest.mark.slow
def test_report_and_read_show_an_open_program(dotfuse):
    Path("pairs.dfir").write_text(PAIRS.replace("neg(second)", "softmax(second)"))
    summary = dotfuse("report pairs.dfir --cpu --seconds 0.05 --json").json
    assert summary["Measured at"] == "n=8"
    assert float(summary["Relative error, worst output"]) < 1e-5
    for stage in ("fused", "mlir", "plan", "asm"):
        assert dotfuse(f"read pairs.dfir --cpu --op last --stage {stage}").out.strip()
