"""What to tell someone who gives weights, or a model's folder, where an ONNX file is needed."""

from __future__ import annotations

import shlex
from pathlib import Path

from dotfuse.dialects.errors import InputError
from dotfuse.tools.generation.folder import ANYTHING, FLAG, Folder, export_advice

START_BYTES = 256
"""How much of a file tells whether it is a checkpoint."""
_SHOWN_FILES = 5
_TASKS = {
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "ForCTC": "automatic-speech-recognition",
    "ForAudioClassification": "audio-classification",
    "ForImageClassification": "image-classification",
    "ForMaskedLM": "fill-mask",
    "ForObjectDetection": "object-detection",
    "ForQuestionAnswering": "question-answering",
    "ForSemanticSegmentation": "semantic-segmentation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
}
"""By the end of a model's class in transformers. The exporter needs a task for a local folder."""


def refuse_checkpoint(path: Path, start: bytes) -> None:
    """Raises if a file that starts like this is safetensors, or was written by `torch.save`."""
    is_safetensors = start[4:9] == b"\0\0\0\0{"  # The length of its header, and then JSON.
    if not is_safetensors and not (start.startswith(b"PK") and b"/data.pkl" in start):
        return
    advice = _advice_for(path.parent) if (path.parent / "config.json").is_file() else None
    advice = advice or (
        "Load it into its model in PyTorch, and export that with:\n"
        '  torch.onnx.export(model.eval(), example_inputs, "model.onnx")'
    )
    raise InputError(f"{path} is a checkpoint of weights, and dotfuse needs an ONNX file. {advice}")


def refuse_model_folder(path: Path) -> None:
    """Raises if a folder holds a model in any form."""
    if advice := _advice_for(path):
        raise InputError(f"{path} is a folder, and dotfuse needs an ONNX file. {advice}")


def _advice_for(path: Path) -> str | None:
    if exported := sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")], key=_plain_first):
        listed = [shlex.quote(str(file)) for file in exported[:_SHOWN_FILES]]
        listed += [f"and {len(exported) - _SHOWN_FILES} more"] * (len(exported) > _SHOWN_FILES)
        return "\n  ".join([f"Give {'one of these' if exported[1:] else 'this one'}:", *listed])
    folder = Folder(path)
    return export_advice(path, _task_of(folder)) if folder.record("config.json") else None


def _plain_first(file: Path) -> tuple[int, str]:
    return len(file.name), str(file)


def _task_of(folder: Folder) -> str:
    classes = folder.setting("architectures", ANYTHING)
    name = str(classes[0]) if classes and isinstance(classes, list) else ""
    if task := next((task for end, task in _TASKS.items() if name.endswith(end)), None):
        return task
    if "pretrained_cfg" in folder.record("config.json"):  # It is one of timm's.
        return "image-classification"
    is_translator = folder.setting("is_encoder_decoder", FLAG)
    return "text2text-generation-with-past" if is_translator else "feature-extraction"
