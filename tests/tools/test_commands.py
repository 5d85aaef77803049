"""What each command does when all is well, or when a verification fails."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import dotfuse as df
from dotfuse.pipelines import targets
from dotfuse.pipelines.passes import PASSES
from tests.tools.support import BIAS, LAYERS, Plant, embed, embedding_model

PINNED = "model.onnx --dim batch=2 --dim length=3"


@pytest.fixture
def planted(monkeypatch):
    """Makes every target spoil the node `up` of `layers.dfir`."""
    get_target = targets.get_target
    monkeypatch.setattr(
        targets, "get_target", lambda *a, **k: get_target(*a, **k, passes=[Plant("up")])
    )


@pytest.mark.parametrize("length", [3, 5])
def test_run_picks_the_shape_and_stores_outputs_by_name(dotfuse, vmfb, length):
    ids, bias = np.arange(2 * length).reshape(2, length), np.float32([1, -1, 0, 2])
    np.savez("in.npz", **{"ids": ids, BIAS: bias})
    outcome = dotfuse("run --input in.npz -o out.npz", vmfb)
    assert outcome.out.startswith(f"y f32[2,{length},4] = [") and not outcome.err
    with np.load("out.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], embed(ids, bias), atol=1e-5)


def test_run_says_which_inputs_it_generated(dotfuse, vmfb):
    outcome = dotfuse("run --json", vmfb, "--fill1", BIAS, "--input-dim", "@ids", 2, 5)
    assert outcome.json["outputs"]["y"]["shape"] == [2, 5, 4]
    assert outcome.err == "warning: no --input for ids, so generated values were used\n"


def test_migraphx_flags_pin_and_fill_inputs(dotfuse):
    expected = embed(np.zeros((2, 3), int), 1)
    for shape in ("--input-dim @ids 2 3", "--batch 2 --dim length=3"):
        outcome = dotfuse(f"run model.onnx --ref --json {shape} --fill0 ids --fill1", BIAS)
        np.testing.assert_allclose(outcome.json["outputs"]["y"]["values"], expected, atol=1e-5)


def test_compile_reports_its_phases_and_names_its_file(dotfuse):
    outcome = dotfuse("compile layers.dfir --cpu --no-cache --dump stages --json")
    assert outcome.json["files"] == {"layers.vmfb": Path("layers.vmfb").stat().st_size}
    assert outcome.json["specializations"] == [
        {"inputs": {"x": "f32[4,8]"}, "outputs": {"y": "f32[4,8]"}}
    ]
    assert "target: cpu (" in outcome.err and "] generating code" in outcome.err
    assert list(Path("stages").glob("*-module.mlir"))
    assert "PASSED on cpu" in dotfuse("verify layers.dfir --compiled layers.vmfb").out


def test_verify_checks_every_shape_of_a_shipped_file(dotfuse, vmfb):
    results = dotfuse("verify model.onnx --json --compiled", vmfb).json["specializations"]
    shapes = [result["checks"][0]["outputs"][0]["shape"] for result in results]
    assert shapes == ["f32[2,3,4]", "f32[2,5,4]"]
    other = embedding_model()
    other.graph.node[-1].op_type = "Abs"
    onnx.save(other, "other.onnx")
    out = dotfuse("verify other.onnx --compiled", vmfb, code=1).out
    assert re.search(r"node: activate\n  mlir_op: mlir_\S+\nFAILED on cpu", out)


@pytest.mark.parametrize(
    "mode", ["", "-i", "-r", "-b", "--per-instruction", "--reduce", "--bisect"]
)
def test_a_failure_in_any_mode_exits_with_1(dotfuse, planted, mode):
    folder = ("--reproducer", "r") if mode else ()
    record = dotfuse(f"verify layers.dfir --ref --json {mode}", *folder, code=1).json
    assert record["passed"] is False
    assert record["fault"]["nodes"] == (["up"] if mode else ["last"])


def test_the_reproducer_fails_alone_by_the_command_that_is_printed(dotfuse, planted):
    out = dotfuse(
        "verify layers.dfir --ref --fp16 --keep-float last --reproducer 'a folder'", code=1
    ).out
    assert re.search(r"Failure starts at: @5 = dot\(@3, @1\) -> f32\[4,16\]\n  node: up\n", out)
    command = out.partition("To reproduce it alone: dotfuse ")[2]
    assert "--fp16" in shlex.split(command)
    assert len(df.parse_text(Path("a folder/program.dfir").read_text()).get_main_module()) == 4
    assert "FAILED" in dotfuse(command, code=1).out


def test_precision_flags_apply_and_calibration_is_read_from_a_folder(dotfuse):
    Path("samples").mkdir()
    for seed in range(3):
        np.savez(f"samples/{seed}.npz", **df.generate_inputs(df.parse_text(LAYERS), seed=seed))
    assert "warning: " in dotfuse("verify layers.dfir --ref --int8").err
    outcome = dotfuse("verify layers.dfir --ref --int8 --json --calibration samples")
    assert "warning" not in outcome.err
    assert 1e-4 < outcome.json["checks"][0]["outputs"][0]["relative_error"] < 0.05
    kept = dotfuse("read layers.dfir --fp16 --keep-float up").out
    assert re.findall(r'dot\(.*-> (f\d+).* from "(\w+)"', kept) == [("f32", "up"), ("f16", "down")]


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        ("", 'softmax(@10) -> f32[4,8] from "last"', "mlir_op"),
        ("--stage optimized", "reduce_max", "transpose"),
        ("--stage fused", "mlir_op[op=dot]", "softmax"),
        ("--stage fused --op active", "relu", "reduce_max"),
        ("--stage mlir --portable", "func.func @main", "flow.dispatch"),
        ("--stage mlir --op active", "func.func @mlir_", "@main("),
        ("--stage flow --op first --portable", "flow.dispatch", "stream.cmd"),
        ("--stage plan", "launch kernel0_", "flow.dispatch"),
        ("--trim 6", "dot", "relu"),
        ("-t 1 --apply-pass simplify_views", "add", "transpose"),
    ],
)
def test_read_prints_a_stage(dotfuse, flags, present, absent):
    out = dotfuse(f"read layers.dfir --cpu {flags}").out
    assert present in out and absent not in out and "\x1b" not in out


def test_read_highlights_on_a_terminal(dotfuse, monkeypatch):
    plain = dotfuse("read layers.dfir").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = dotfuse("read layers.dfir").out
    assert "\x1b[1;35mdot\x1b[0m" in coloured
    assert re.sub("\x1b.*?m", "", coloured) == plain
    assert dotfuse("read layers.dfir --json").json["text"] + "\n" == plain


@pytest.mark.parametrize("name", ["saved.dfp", "text.dfir"])
def test_what_read_writes_is_a_model_for_every_command(dotfuse, name):
    assert "@literal{...}" in dotfuse(f"read {PINNED}").out
    dotfuse(f"read {PINNED} --stage fused --cpu -o {name}")
    Path(name).rename("no suffix")
    assert dotfuse("run 'no suffix' --ref").out == dotfuse(f"run {PINNED} --ref").out


def test_explain_lists_fusions_made_and_refused(dotfuse):
    Path("integers.dfir").write_text("""
        a = @param:a -> i8[5,4]
        b = @param:b -> i8[4,3]
        c = quant_dot(a, b)
        y = tanh(c) from "curve" """)
    assert re.search(
        r"made +fuse_mlir: .*\n +from .*active", dotfuse("read layers.dfir --explain").out
    )
    [refused] = (
        r
        for r in dotfuse("read integers.dfir --explain --json").json["remarks"]
        if not r["applied"]
    )
    assert "tanh" in refused["message"] and "i32" in refused["message"]
    assert "curve" in refused["origin"]


def test_graphviz_has_every_operator_and_edge(dotfuse):
    Path("quoted.dfir").write_text('x = @param:"a\\"b\\\\" -> f32[2]\ny = add(x, x)\n@return(y)')
    assert dotfuse("read quoted.dfir --graphviz").out.splitlines()[2:] == [
        r'  n0 [label="a\"b\\\nf32[2]", tooltip="line 1", shape=oval];',
        r'  n1 [label="add\nf32[2]", tooltip="line 2"];',
        "  n0 -> n1;",
        r'  n2 [label="output_0\nf32[2]", tooltip="line 2", shape=oval];',
        "  n1 -> n2;",
        "}",
    ]


def test_perf_times_calls_and_each_mlir_op(dotfuse, vmfb):
    record = dotfuse("perf --seconds 0.1 --json", vmfb).json
    assert 0 < record["latency"]["median"] <= record["latency"]["tail"]
    [dot] = (op for op in record["mlir_ops"] if op["root"] == "dot")
    assert dot["operations"] == 2 * 6 * 20 * 4 + 2 * 6 * 4
    assert dot["tflops"] == pytest.approx(dot["operations"] / dot["seconds"] / 1e12)
    assert dot["bytes"] == 4 * (6 * 20 + 20 * 4 + 4 + 6 * 4)
    assert re.search(r"TFLOP/s +GB/s(.|\n)*median +99%", dotfuse("perf --seconds 0", vmfb).out)


def test_devices_and_ops(dotfuse):
    assert "cpu" in [device["api"] for device in dotfuse("devices --json").json["devices"]]
    assert re.search(r"^cpu ", dotfuse("devices").out, re.MULTILINE)
    listed = dotfuse("ops --json").json
    assert listed["ir"]["transpose"] == ["permutation"]
    assert list(listed["passes"]) == list(PASSES)
    assert re.search(r"^Conv +ai\.onnx +\d+ +yes", dotfuse("ops --onnx").out, re.MULTILINE)


def test_the_cache_is_shown_and_cleared(dotfuse, monkeypatch, tmp_path):
    monkeypatch.setenv("DOTFUSE_CACHE_DIR", str(tmp_path / "cache"))
    Path("tiny.dfir").write_text("x = @param:x -> f32[2]")
    assert "generating code" in dotfuse("compile tiny.dfir --cpu").err
    assert "generating code" not in dotfuse("compile tiny.dfir --cpu").err
    assert dotfuse("cache --json").json["bytes"] > 0
    assert dotfuse("cache --clear --json").json["bytes"] == 0


@pytest.mark.parametrize(("arch", "flavour"), [("gfx942", "f8e4m3fnuz["), ("gfx950", "f8e4m3fn[")])
def test_fp8_has_the_flavour_of_the_chip(dotfuse, arch, flavour):
    assert flavour in dotfuse(f"read layers.dfir --fp8 --arch {arch}").out
