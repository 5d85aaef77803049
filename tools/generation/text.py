"""Text to tokens and back, by a folder's tokenizer and chat template."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from dotfuse.dialects.errors import InputError
from dotfuse.tools.generation.folder import Folder

_TOKENIZER, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_TRAINING_MARKS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        try:
            import tokenizers
        except ModuleNotFoundError as error:
            raise _missing(error) from error
        self._folder = folder
        if (text := folder.text(_TOKENIZER)) is None:
            raise InputError(f"{folder.path} has no {_TOKENIZER}; download it with the model")
        try:
            spec = json.loads(text) | {"padding": None, "truncation": None}
            read: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._codec = read.compile() if hasattr(read, "compile") else read  # Since 1.0.
        except Exception as error:  # Before 1.0, the library raises no narrower class.
            raise InputError(
                f"{folder.path / _TOKENIZER} is not a tokenizer ({error}); download it again"
            ) from error
        named = folder.record("special_tokens_map.json") | folder.record(_CONFIG)
        contents = {k: x.get("content") if isinstance(x, dict) else x for k, x in named.items()}
        self._special = {
            key: x for key, x in contents.items() if key.endswith("_token") and isinstance(x, str)
        }

    @property
    def end_token(self) -> int | None:
        name = self._special.get("eos_token")
        return None if name is None else self._codec.token_to_id(name)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid text; give it in UTF-8") from error
        return list(self._codec.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int] | None:
        """Up to where the assistant's answer begins, or None if there is no chat template."""
        if (found := self._template()) is None:
            return None
        name, template = found
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ModuleNotFoundError as error:
            raise _missing(error) from error
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        template = _TRAINING_MARKS.sub(
            lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], template
        )
        try:
            text = environment.from_string(template).render(
                self._special, messages=messages, add_generation_prompt=True, tools=None
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"the chat template in {self._folder.path / name} fails: {error}; --raw gives the "
                "prompt without it"
            ) from error
        return self.encode(text, add_special_tokens=False)

    def stream(self, tokens: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """The text that the tokens add to `context`, in pieces of whole characters.

        A token's text depends on those before it, so each is decoded after the latest piece's.
        """
        shown, pending = list(context), list[int]()

        def added() -> str:
            return str(self._codec.decode(shown + pending)[len(self._codec.decode(shown)) :])

        for token in tokens:
            pending.append(token)
            if (piece := added()) and not piece.endswith(_UNFINISHED):
                yield piece
                shown, pending = pending, []
        if piece := added():
            yield piece

    def _template(self) -> tuple[str, str] | None:
        """The name of its file, and its text."""
        if (text := self._folder.text(_TEMPLATE)) is not None:
            return _TEMPLATE, text
        for name in (_CONFIG, "chat_template.json"):
            match self._folder.record(name).get("chat_template"):
                case None:
                    continue
                case str(text):
                    return name, text
                case list(named):
                    for entry in named:
                        match entry:
                            case {"name": "default", "template": str(text)}:
                                return name, text
            raise InputError(
                f"the chat_template in {self._folder.path / name} is neither text nor a list with "
                "a default; --raw gives the prompt without it"
            )
        return None


def _missing(error: ModuleNotFoundError) -> InputError:
    return InputError(f"generate needs {error.name}; run `pip install 'dotfuse[generate]'`")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own escapes HTML, which models are not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})
