"""Accuracy beside onnxruntime's quantizer: `pytest -m slow -s tests/quantization`.

Calibration and measurement share no sentence and no photograph.
"""

from functools import cache

import numpy as np
import onnx
import pytest

import dotfuse
from dotfuse.pipelines.quantization import Precision, quantize
from tests.onnx.export import FOLDER, model_path
from tests.onnx.support import peer
from tests.support import relative_error

pytestmark = pytest.mark.slow

MINILM = "Xenova/all-MiniLM-L6-v2"
TOKENS = 24
DIMS = {"minilm": {"batch_size": 1, "sequence_length": TOKENS}, "resnet50": {"batch_size": 1}}
SENTENCES = """
The ferry leaves the harbour at half past six every morning.
Could you send me last quarter's sales figures before Friday?
Bread needs flour, water, salt and a good deal of patience.
She scored twice in the final ten minutes, and the crowd went wild!
A compiler turns source code into instructions that a processor can run.
Heavy rain is expected in the north, with flooding near rivers.
My laptop will not start after the latest update.
The treaty was signed in 1648 after years of negotiation.
Thanks.
How do vaccines teach the immune system to recognize a virus?
Interest rates rose by 0.25 percent, the third increase this year.
He tuned the old guitar and played a song that nobody remembered.
Whales sing to each other across hundreds of miles of ocean.
Turn left at the station, then follow the signs for the museum.
The hotel was clean, but the staff were rude and breakfast was cold.
Children learn languages faster than adults do.
A small dog is chasing a red ball across the park.
What time does the pharmacy close on Sundays?
The telescope found water vapour on a distant planet.
I would like to cancel my order and get a refund, please.
Prices of wheat and maize fell sharply after a record harvest.
The novel follows three sisters through war, exile and old age.
Boil the pasta for nine minutes, then drain it well.
Voters will choose a new mayor in May.
""".strip().splitlines()
PHOTOGRAPHS = (["astronaut", "coffee", "rocket", "immunohistochemistry"], ["chelsea", "motorcycle"])


def _sentences():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    samples = []
    for sentence in SENTENCES:
        ids = np.zeros((1, TOKENS), np.int64)
        found = [token for token in tokenizer.encode(sentence).ids if token]
        ids[0, : len(found)] = found
        samples.append(
            {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
        )
    return samples[:16], samples[16:]


def _crops(name):
    data, transform = (pytest.importorskip(f"skimage.{part}") for part in ("data", "transform"))
    image = data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)()
    side = min(image.shape[:2]) * 7 // 8
    for crop in (image[:side, :side], image[-side:, -side:], image[:side, -side:][:, ::-1]):
        scaled = (transform.resize(crop, (224, 224)) - [0.485, 0.456, 0.406]) / [
            0.229,
            0.224,
            0.225,
        ]
        yield {"pixel_values": scaled.transpose(2, 0, 1)[None].astype(np.float32)}


@cache
def samples(name):
    """Inputs to calibrate on, and inputs to measure on."""
    if name == "minilm":
        return _sentences()
    return tuple([crop for photo in photos for crop in _crops(photo)] for photos in PHOTOGRAPHS)


def outputs(name, run, chosen=slice(None)):
    """For MiniLM, the mean over each sentence's tokens."""
    rows = []
    for feed in samples(name)[1][chosen]:
        (result, *_), mask = run(feed), feed.get("attention_mask")
        rows.append(result[0] if mask is None else result[0][mask[0] > 0].mean(0))
    return np.stack(rows)


@cache
def peer_outputs(name, path):
    session = peer(path)
    return outputs(name, lambda feed: session.run(None, feed))


def error(name, got, chosen=slice(None)):
    return relative_error(got, peer_outputs(name, model_path(name))[chosen])


def quantized_by_peer(name, form, per_channel=False):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples(name)[0])

        def get_next(self):
            return next(self.remaining, None)

    path = FOLDER / f"{name}-{form}{'-per-channel' * per_channel}.onnx"
    if not path.exists():
        options = {"quant_format": quantization.QuantFormat[form], "per_channel": per_channel}
        model = onnx.load(model_path(name))
        if name == "minilm":  # Scales by channel need opset 13, and the mask must stay a float.
            model = onnx.version_converter.convert_version(model, 13)
            options["op_types_to_quantize"] = ["MatMul"]
        quantization.quantize_static(model, path, Reader(), **options)
    return path


def load(name, path=None):
    return dotfuse.parse_onnx(path or model_path(name), dims=DIMS[name])


@pytest.mark.parametrize(
    ("name", "form"), [("minilm", "dynamic"), ("resnet50", "QDQ"), ("resnet50", "QOperator")]
)
def test_a_quantized_model_is_as_close_as_in_onnxruntime(name, form, target):
    from huggingface_hub import hf_hub_download

    if form == "dynamic":
        path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    else:
        path = quantized_by_peer(name, form)
    chosen = slice(None, None, 1 if target == "cpu" else 3)  # A GPU may be emulated.
    ours = error(name, outputs(name, dotfuse.compile(load(name, path), target).run, chosen), chosen)
    theirs = error(name, peer_outputs(name, path)[chosen], chosen)
    print(f"\n{name} {form} on {target}: {ours:.4f}, onnxruntime {theirs:.4f}")
    assert ours <= 1.25 * theirs


@pytest.mark.parametrize("name", DIMS)
def test_int8_is_as_close_as_onnxruntimes_static_quantizer(name):
    program = load(name)
    dotfuse.quantize_int8(program, calibration=iter(samples(name)[0]))
    ours = error(name, outputs(name, dotfuse.compile(program, "cpu").run))
    paths = (quantized_by_peer(name, "QDQ", per_channel) for per_channel in (False, True))
    theirs = [error(name, peer_outputs(name, path)) for path in paths]
    print(f"\n{name}: {ours:.4f}, onnxruntime {theirs[0]:.4f}, per channel {theirs[1]:.4f}")
    assert ours <= min(theirs)


def test_a_budget_brings_minilm_to_cosine_99_with_most_dots_in_int8():
    program = load("minilm")
    report = quantize(
        program, Precision(int8=True, calibration=samples("minilm")[0], max_error=0.1)
    )
    got = outputs("minilm", dotfuse.compile(program, "cpu").run)
    want = peer_outputs("minilm", model_path("minilm"))
    cosines = (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
    print(f"\n{report}\nlowest cosine {cosines.min():.4f}")
    assert cosines.min() >= 0.99 and report.lowered > len(report.kept)


@pytest.mark.parametrize(("calibrated", "most"), [(False, 0.21), (True, 0.17)])
def test_int4_weights_keep_minilm_close(calibrated, most):
    program = load("minilm")
    dotfuse.quantize_int4_weights(program, calibration=samples("minilm")[0] if calibrated else None)
    ours = error("minilm", outputs("minilm", dotfuse.compile(program, "cpu").run))
    print(f"\nminilm with int4 weights{', calibrated' * calibrated}: {ours:.4f}")
    assert ours <= most
