"""Speech synthesis and detectors against onnxruntime, each compiled once, as published."""

import numpy as np
import onnx
import pytest

import dotfuse as df
from benchmarks.measured_cases import loudness, phonemes, picture, utterance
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


def test_kokoro_by_its_loudness(target):
    """Its waveform moves by half its size in onnxruntime itself, when the style moves by an ulp."""
    feeds = [utterance(9), utterance(3, speed=1.5)]
    for (got,), (want,) in _results(model_path("kokoro"), target, feeds):
        _assert_close(loudness(got), loudness(want), 0.1)


def test_kokoro_before_its_stft(target):
    model = onnx.load(model_path("kokoro"))
    nodes = {node.op_type: node for node in model.graph.node}
    pitch = next(x for x in model.graph.node if x.name.endswith("f0_upsamp/Resize"))
    features = next(x for x in model.graph.node if x.name.endswith("generator/ups.0/ConvTranspose"))
    names = [nodes["Round"].output[0], pitch.input[0], features.input[0], nodes["STFT"].input[0]]
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    for ours, theirs in _results(model, target, [utterance(9), utterance(3, speed=1.5)]):
        np.testing.assert_array_equal(ours[0], theirs[0])
        # The last is the sine of the pitch's running sum, which f32 holds to a hundredth.
        for got, want, tolerance in zip(ours[1:], theirs[1:], (1e-4, 1e-4, 1e-2), strict=True):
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
