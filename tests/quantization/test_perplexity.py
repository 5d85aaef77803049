"""SmolLM2 with 4-bit weights: `pytest -m slow -s tests/quantization/test_perplexity.py`.

The text is from Python's documentation, copyright the Python Software Foundation, as the
interpreter ships it. No topic that is measured had a part in calibration or in choosing the method.
"""

import functools
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

import dotfuse as df

pytestmark = pytest.mark.slow

TOKENS = 512
MEASURED = ("execmodel", "comparisons", "formatstrings", "types", "calls", "strings")
CALIBRATING = ("import", "objects", "debugger")


@functools.cache
def folder():
    pytest.importorskip("huggingface_hub")
    hub = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "hub.py"))
    return hub["onnx_folder"]("HuggingFaceTB/SmolLM2-135M-Instruct")


def samples(program, names):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json"))
    ones = {k: np.ones(x.lens, x.dtype.numpy) for k, x in program.get_parameter_shapes().items()}
    for name in names:
        ids = tokenizer.encode(" ".join(topics[name].split())).ids[:TOKENS]
        yield ones | {"input_ids": np.array([ids]), "position_ids": np.arange(TOKENS)[None]}


@functools.cache
def perplexity(int4=False, calibrated=False):
    dims = {"batch_size": 1, "sequence_length": TOKENS, "past_sequence_length": 0}
    dims["past_sequence_length + sequence_length"] = TOKENS
    program = df.parse_onnx(folder() / "onnx" / "model.onnx", dims=dims)
    if int4:
        calibration = samples(program, CALIBRATING) if calibrated else None
        df.quantize_int4_weights(program, calibration=calibration)
    executable, losses = df.compile(program, "cpu", cache=False), []
    for inputs in samples(program, MEASURED):
        logits = executable.run(inputs)[0][0, :-1]
        logits = logits - logits.max(1, keepdims=True)
        chosen = logits[np.arange(TOKENS - 1), inputs["input_ids"][0, 1:]]
        losses.append(np.log(np.exp(logits).sum(1)) - chosen)
    return float(np.exp(np.mean(losses)))


@pytest.mark.parametrize(("calibrated", "most"), [(False, 1.25), (True, 1.1)])
def test_int4_weights_keep_the_perplexity(calibrated, most):
    ours, exact = perplexity(True, calibrated), perplexity()
    print(f"\nperplexity {ours:.2f}, in f32 {exact:.2f}: {ours / exact:.3f} times")
    assert ours <= most * exact
