"""Speech synthesis and detectors against onnxruntime, each compiled once, as published."""

import numpy as np
import onnx
import pytest

import dotfuse as df
from benchmarks.measured_cases import LOUDNESS_TOLERANCE, loudness, phonemes, picture, utterance
from tests.onnx.export import FOLDER, model_path
from tests.onnx.support import peer
from tests.support import relative_error

pytestmark = pytest.mark.slow


def _results(model, target, feeds):
    """Ours and onnxruntime's, for each call."""
    session, executable = peer(model), df.compile(df.parse_onnx(model), target)
    for feed in feeds:
        ours, theirs = executable.run(feed), session.run(None, feed)
        assert [x.shape for x in ours] == [x.shape for x in theirs]
        yield ours, theirs


def _assert_close(got, want, tolerance):
    print(f"{want.shape}: relative error {relative_error(got, want):.1e}")
    assert want.std() > 0 and relative_error(got, want) < tolerance


def test_piper_without_noise(target):
    feeds = [phonemes(12), phonemes(1), phonemes(4, 9)]
    for (got,), (want,) in _results(model_path("piper"), target, feeds):
        _assert_close(got, want, 1e-4)


def test_kokoro_by_its_length_and_loudness(target):
    """The phases of its STFT are rounding noise wherever a bin is empty, and the rest follows them.

    So onnxruntime's own waveform moves by half its size when the style moves by an ulp.
    """
    for (got,), (want,) in _results(
        model_path("kokoro"), target, [utterance(9), utterance(3, 1.5)]
    ):
        _assert_close(loudness(got), loudness(want), LOUDNESS_TOLERANCE)


def test_kokoro_before_its_stft_and_after_onnxruntimes(target):
    model = onnx.load(model_path("kokoro"))
    nodes = {x.op_type: x for x in model.graph.node} | {x.name: x for x in model.graph.node}
    pitch, features = (
        nodes[f"/decoder/decoder/generator/{name}"].input[0]
        for name in ("f0_upsamp/Resize", "ups.0/ConvTranspose")
    )
    durations, stft = nodes["Round"].output[0], nodes["STFT"]
    spectrum = stft.output[0]
    names = [durations, pitch, features, stft.input[0], spectrum]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = peer(model)
    stft.output[0] = model.graph.output[-1].name = "own spectrum"
    model.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, 1, [1, "windows", 11, 2]))
    executable = df.compile(df.parse_onnx(model), target)
    for feed in (utterance(9), utterance(3, 1.5)):
        theirs = session.run(None, feed)
        ours = executable.run(feed | {spectrum: theirs[-1]})
        np.testing.assert_array_equal(ours.pop(1), theirs.pop(1))
        # The STFT takes the sine of the pitch's running sum, which f32 holds to a hundredth.
        for got, want, tolerance in zip(ours, theirs, [1e-4] * 3 + [1e-2] * 2, strict=True):
            _assert_close(got, want, tolerance)


@pytest.mark.parametrize("name", ["ssdlite", "faster_rcnn", "mask_rcnn"])
def test_a_detector_with_its_post_processing(name, target):
    """The R-CNNs scale an image to 1,333 along its longer side, so narrow ones take least time."""
    if not (FOLDER / f"{name}.onnx").exists():
        pytest.importorskip("torchvision")
    for ours, theirs in _results(model_path(name), target, [picture(50, 500), picture(333, 40)]):
        (boxes, labels, *_), (wanted_boxes, wanted_labels, *_) = ours, theirs
        assert len(set(wanted_labels)) > 1
        # Boxes of nearly one score may swap places.
        distances = np.abs(wanted_boxes[:, None] - boxes).max(2) + (
            wanted_labels[:, None] != labels
        )
        order = distances.argmin(1)
        np.testing.assert_array_equal(labels[order], wanted_labels)
        assert (np.diff(ours[2]) <= 0).all()
        for position in (0, *range(2, len(ours))):
            _assert_close(ours[position][order], theirs[position], 1e-4)
