import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from benchmarks import sort_cases
from benchmarks.__main__ import app
from benchmarks.contestants.base import joined
from benchmarks.dot_cases import DotCase, write_reference
from benchmarks.sort_cases import KINDS, SortCase
from dotfuse.dialects.ir.lengths import trim_results
from tests.onnx.support import text_model


def run(tmp_path, command):
    output = tmp_path / "out.json"
    outcome = CliRunner().invoke(app, [*command.split(), "--json", str(output)])
    assert outcome.exit_code == 0, outcome.output
    return json.loads(output.read_text())["results"]


@pytest.mark.parametrize("kind", ["f16", "int8", "int4"])
def test_a_dot_program_means_what_its_reference_says(tmp_path, kind):
    case = DotCase(5, 24, 256, kind, tmp_path)
    write_reference(case, case.reference.path)
    (actual,) = case.program().eval(case.inputs())
    np.testing.assert_allclose(actual, np.load(case.reference.path), atol=5e-3)


def test_dots_checks_and_times_a_compiled_dot(tmp_path):
    (result,) = run(tmp_path, "dots --shapes 16x32x64 --targets cpu --peers none --seconds 0.01")
    assert 0 < result["error"] < 1e-3
    assert result["times"]["pipelined"] > 0
    assert result["dispatches"] >= 1


@pytest.mark.slow
def test_measured_times_a_model_that_it_finds_in_its_folder(tmp_path):
    voice = """voice (int64[1, n] input, int64[1] input_lengths, float[3] scales) => (y) {
        frames = ReduceSum <keepdims = 0> (input)  one = Constant <value_int = 1> ()
        times = Range (one, frames, one)  angles = Cast <to = 1> (times)  y = Sin (angles) }"""
    onnx.save(text_model(voice), tmp_path / "piper.onnx")
    ours, _ = run(tmp_path, f"measured --models piper --work {tmp_path} --seconds 0 --rounds 1")
    assert ours["error"] < 1e-6 and ours["ratios"]["onnxruntime"]["host"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_sorting_program_means_what_its_reference_says(tmp_path, kind):
    case = SortCase(kind, 7, 60, tmp_path)
    sort_cases.write_reference(case, case.reference.path)
    program = case.program()
    results = trim_results(program.get_output_names(), program.eval(case.inputs()))
    np.testing.assert_array_equal(joined(results), np.load(case.reference.path))


@pytest.mark.slow
def test_sorts_compares_a_top_50_with_onnxruntime(tmp_path):
    ours, theirs = run(tmp_path, "sorts --cases top50:2x500 --targets cpu --seconds 0.01")
    assert ours["error"] == theirs["error"] == 0 and ours["ratios"]["onnxruntime"]["host"] > 0


def test_scale_times_the_passes(tmp_path):
    (cost,) = run(tmp_path, "scale --parts passes --nodes 50")
    assert cost["name"] == "passes, 50 nodes"
    assert cost["seconds"] > 0


@pytest.mark.slow
def test_cpu_compares_a_model_with_onnxruntime(tmp_path):
    pytest.importorskip("torch")
    ours, theirs = run(tmp_path, "cpu --models tiny-bert --threads 1 --seconds 0.01")
    assert ours["ratios"] == {
        "onnxruntime": {"host": ours["times"]["host"] / theirs["times"]["host"]}
    }


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("models --models alexnet", "--models"),
        ("models --batches 0", "--batches"),
        ("dots --shapes 8x8", "--shapes"),
        ("dots --shapes 1x8x8:int4", "--shapes"),
    ],
)
def test_a_bad_flag_is_named(command, flag):
    outcome = CliRunner().invoke(app, command.split())
    assert outcome.exit_code == 2
    assert flag.lstrip("-") in outcome.output


@pytest.mark.slow
def test_decode_checks_and_times_a_tiny_llama(tmp_path):
    pytest.importorskip("torch")
    flags = "--context 20 --capacities 100,200 --targets cpu --peers none --profile"
    for result in run(tmp_path, f"decode --model tiny {flags}"):
        assert 0 < result["error"] < 1e-2 and result["prefill"] > 0 and len(result["tokens"]) == 2
        assert result["kernels"]["step"]


@pytest.mark.slow
def test_a_network_of_the_wide_set_is_exported_and_checked(tmp_path):
    pytest.importorskip("onnxscript")
    flags = "--batches 1 --targets cpu --precisions f32 --peers none --seconds 0"
    (result,) = run(tmp_path, f"models --models lstm {flags}")
    assert result["status"] == "ok" and result["error"] < 1e-5
