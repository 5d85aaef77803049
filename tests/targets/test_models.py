"""Real models by both routes, and for devices that are absent: `pytest -m slow tests/targets`."""

import pytest

import dotfuse as df
from tests.onnx.export import model_path
from tests.onnx.support import peer
from tests.support import relative_error
from tests.targets.test_rocm import faults_of

pytestmark = pytest.mark.slow

DIMS = {
    "minilm": {"batch_size": 1, "sequence_length": 128},
    "resnet50": {"batch_size": 1},
    "vit": {},
}


def load(name):
    return df.parse_onnx(model_path(name), dims=DIMS[name])


@pytest.mark.parametrize("portable", [False, True], ids=["scheduled", "portable"])
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_matches_onnxruntime(name, portable, target):
    program = load(name)
    inputs = df.generate_inputs(program)
    results = df.compile(program, target, portable=portable).run(inputs)
    for got, want in zip(results, peer(model_path(name)).run(None, inputs), strict=True):
        assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize(("fp16", "tolerance"), [(False, 1e-4), (True, 5e-3)], ids=["f32", "f16"])
def test_a_short_sentence_matches_onnxruntime(fp16, tolerance, target):
    """It is short enough for an emulated card."""
    program = df.parse_onnx(model_path("minilm"), dims={"batch_size": 1, "sequence_length": 16})
    inputs = df.generate_inputs(program)
    df.quantize(program, df.Precision(fp16=fp16), df.get_target(target))
    results = df.compile(program, target).run(inputs)
    for got, want in zip(results, peer(model_path("minilm")).run(None, inputs), strict=True):
        assert relative_error(got, want) < tolerance


@pytest.mark.parametrize("arch", ["gfx942,gfx1100", "sm_80", "sm_90", "rdna3", "plain", "arm64"])
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_compiles_for_an_absent_device(name, arch):
    program = load(name)
    assert df.compile(program, arch=arch).get_output_shapes() == program.get_output_shapes()


@pytest.mark.filterwarnings("ignore:.*calibrat")
@pytest.mark.parametrize("precision", ["f32", "fp16", "bf16", "int8", "fp8"])
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("name", DIMS)
def test_rocm_uses_matrix_instructions_and_spills_nothing(name, arch, precision):
    if precision == "fp8" and arch in ("gfx90a", "gfx1100"):
        pytest.skip("the chip has no fp8")
    program = load(name)
    if precision != "f32":
        df.quantize(program, df.Precision(**{precision: True}), df.get_target(arch=arch))
    assert faults_of(program, arch) == []
