"""A model's folder as the Hub has it: its configuration, and where its ONNX files are."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotfuse.dialects.errors import InputError

_DECODERS = (
    ("decoder_model_merged",),
    ("model",),
    ("decoder_model", "decoder_with_past_model"),
)
"""The files that make a decoder, in the order of preference."""
_ENCODER = "encoder_model"
_SETTINGS = (
    ("generation_config.json", ""),
    ("genai_config.json", "search"),
    ("genai_config.json", "model"),
    ("config.json", ""),
    ("config.json", "text_config"),
)
"""Each file, with the object in it that holds settings."""


@dataclass(frozen=True)
class Kind:
    """What a setting must be."""

    description: str
    holds: Callable[[Any], bool]


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


FLAG = Kind("true or false", lambda x: isinstance(x, bool))
COUNT = Kind("a whole number from 0 up", _is_count)
NUMBER = Kind("a number from 0 up", lambda x: type(x) in (int, float) and x >= 0)
TOKENS = Kind(
    "a token's number, or a list of them",
    lambda x: _is_count(x) or (isinstance(x, list) and all(map(_is_count, x))),
)
ANYTHING = Kind("", lambda x: True)


@dataclass(frozen=True)
class Export:
    decoder: tuple[Path, ...]
    """One file, or the one for the first call and the one for later calls."""
    encoder: Path | None


class Folder:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            problem = "is a file" if path.exists() else "does not exist"
            raise InputError(
                f"{path} {problem}; give a model's folder, such as one that "
                "`hf download REPOSITORY --local-dir FOLDER` makes"
            )
        self.path = path
        self._records: dict[str, dict[str, Any]] = {}

    def text(self, name: str) -> str | None:
        """None if there is no such file."""
        file = self.path / name
        try:
            content = file.read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8; save it as that") from error
        if content.startswith("version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer; run `git lfs pull`")
        return content

    def record(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        if name not in self._records:
            text, file = self.text(name), self.path / name
            try:
                record = {} if text is None else json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{file} is not JSON ({error}); correct it, or download it again"
                ) from error
            if not isinstance(record, dict):
                raise InputError(f"{file} does not hold a JSON object; download it again")
            self._records[name] = record
        return self._records[name]

    def setting(self, key: str, kind: Kind) -> Any:
        """From the first of the configuration files that has it, or None."""
        for name, section in _SETTINGS:
            record = self.record(name).get(section) if section else self.record(name)
            if isinstance(record, dict) and (value := record.get(key)) is not None:
                if not kind.holds(value):
                    raise InputError(
                        f"{self.path / name} has {json.dumps(value)} for {key}; make it "
                        f"{kind.description}"
                    )
                return value
        return None

    def export(self, variant: str | None) -> Export:
        """The files of that variant. With none, the plain ones, or those of the only variant."""
        exports = dict(self._exports())
        if not exports:
            raise InputError(self._how_to_export())
        if variant is None and len(exports) == 1:
            (variant,) = exports
        if (export := exports.get(variant or "")) is None:
            problem = f"no variant {variant!r}" if variant else "several variants of its model"
            others = ", ".join(filter(None, exports))
            advice = f"give --variant with one of {others}" if others else "leave out --variant"
            raise InputError(f"{self.path} has {problem}; {advice}")
        if export.encoder is None and self.setting("is_encoder_decoder", FLAG):
            raise InputError(
                f"{export.decoder[0].parent} has a decoder but no {_ENCODER}.onnx; download it too"
            )
        return export

    def _exports(self) -> Iterator[tuple[str, Export]]:
        """Each export in the folder with its variant's name, the least preferred first."""
        for folder in (self.path, self.path / "onnx"):
            for stems in reversed(_DECODERS):
                for file in sorted(folder.glob(f"{stems[0]}*.onnx")):
                    if not (found := re.fullmatch(rf"{stems[0]}([_.-](.+))?", file.stem)):
                        continue
                    suffix = found[1] or ""
                    files = tuple(folder / f"{stem}{suffix}.onnx" for stem in stems)
                    encoders = (folder / f"{_ENCODER}{x}.onnx" for x in (suffix, ""))
                    if all(map(Path.exists, files)):
                        encoder = next(filter(Path.exists, encoders), None)
                        yield found[2] or "", Export(files, encoder)

    def _how_to_export(self) -> str:
        if not self.record("config.json"):
            return f"{self.path} has neither an ONNX model nor a config.json; give a model's folder"
        task = "text2text" if self.setting("is_encoder_decoder", FLAG) else "text"
        advice = export_advice(self.path, f"{task}-generation-with-past")
        return f"{self.path} has no ONNX decoder with a past. {advice}"


def export_advice(folder: Path, task: str) -> str:
    command = ["optimum-cli", "export", "onnx", "--task", task]
    command += ["--model", str(folder), str(folder / "onnx")]
    return (
        "To export one, install 'optimum-onnx[onnxruntime]' in an environment of its own, "
        f"and run:\n  {shlex.join(command)}"
    )
