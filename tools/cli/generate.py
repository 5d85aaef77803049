"""`dotfuse generate`."""

from __future__ import annotations

import copy
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.program import Program
from dotfuse.runtime.executable import Executable
from dotfuse.tools.cli.compiling import Compiling
from dotfuse.tools.cli.console import Console
from dotfuse.tools.generation.choice import Sampling
from dotfuse.tools.generation.exports import import_decoder, import_encoder
from dotfuse.tools.generation.folder import ANYTHING, COUNT, FLAG, NUMBER, TOKENS, Folder
from dotfuse.tools.generation.generate import generate
from dotfuse.tools.generation.text import Tokenizer

_NEW_TOKENS = 256
_SAMPLING = {"temperature": (NUMBER, 1.0), "top_k": (COUNT, 50), "top_p": (NUMBER, None)}
"""With transformers' defaults, which a generation_config.json leaves out."""
_POSITION_LIMITS = ("max_position_embeddings", "n_positions", "context_length")
_NOT_APPLIED = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "typical_p": 1,
    "bad_words_ids": [],
}
"""Settings that change the tokens, each with the value at which it does not."""


def run(options: Namespace, console: Console) -> None:
    folder, compiling = Folder(options.folder), Compiling(options, console)
    export, tokenizer = folder.export(options.variant), Tokenizer(folder)
    prompt, is_chat = _prompt(options, folder, tokenizer)
    start = prompt if export.encoder is None else _decoder_start(folder)
    settings = _settings(options, folder, tokenizer, len(start))
    if ignored := [
        x for x, idle in _NOT_APPLIED.items() if folder.setting(x, ANYTHING) not in (None, idle)
    ]:
        console.warn(f"the model's settings for {', '.join(ignored)} are not applied")

    encoder = None
    if export.encoder is not None:
        console.phase(f"reading {export.encoder}")
        encoder = import_encoder(export.encoder)
        encoder_inputs = _encoder_inputs(encoder, prompt, str(export.encoder))
    console.phase(f"reading {' and '.join(map(str, export.decoder))}")
    decoder = import_decoder(export.decoder)
    names = decoder.get_parameter_shapes()
    model, further, encoding = _compiled(compiling, decoder, encoder), {}, 0.0
    if encoder is not None:
        compiled = _compiled(compiling, encoder, decoder)
        began = time.perf_counter()
        hidden, mask = compiled.run(encoder_inputs)[0], np.ones((1, len(prompt)), np.int64)
        encoding = time.perf_counter() - began
        given = {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
        further = {name: x for name, x in given.items() if name in names}
    tokens = _Timed(generate(model, start, inputs=further, cache=not options.no_cache, **settings))
    console.end_phase()

    pieces = []
    try:
        for piece in tokenizer.stream(tokens, () if is_chat or encoder else prompt):
            pieces.append(piece)
            console.stream(piece)
    finally:
        console.stream("\n" if pieces else "")
    record = {
        "text": "".join(pieces),
        "tokens": tokens.seen,
        "prompt_tokens": len(prompt),
        "seconds_to_first_token": encoding + tokens.seconds[0],
        "tokens_per_second": tokens.rate,
    }
    if console.as_json:
        console.result("", record)
    rate = "" if tokens.rate is None else f", at {tokens.rate:.1f} tokens a second"
    is_cut = tokens.seen[-1] not in settings["eos_token_id"]
    console.note(
        f"{len(prompt)} tokens of prompt in {record['seconds_to_first_token']:.3g} s, and "
        f"{len(tokens.seen)} new{rate}" + "; that is the limit of new tokens" * is_cut
    )


def _compiled(compiling: Compiling, program: Program, other: Program | None) -> Executable:
    """It passes over the patterns of `--keep-float` that only the other program matches."""
    if other is not None and (patterns := compiling.options.keep_float):
        from dotfuse.tools.verification.checker import matching_patterns  # It loads MLIR.

        foreign = {*matching_patterns(other, patterns)} - {*matching_patterns(program, patterns)}
        compiling = copy.copy(compiling)
        own = [pattern for pattern in patterns if pattern not in foreign]
        compiling.options = Namespace(**vars(compiling.options) | {"keep_float": own})
    return compiling.compile_quantized(program)


class _Timed:
    """Tokens, and the time at which each came."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = tokens
        self.seen: list[int] = []
        self.seconds: list[float] = []

    def __iter__(self) -> Iterator[int]:
        began = time.perf_counter()
        for token in self._tokens:
            self.seconds.append(time.perf_counter() - began)
            self.seen.append(token)
            yield token

    @property
    def rate(self) -> float | None:
        """Tokens a second, after the first."""
        later = len(self.seen) - 1
        return later / (self.seconds[-1] - self.seconds[0]) if later else None


def _prompt(options: Namespace, folder: Folder, tokenizer: Tokenizer) -> tuple[list[int], bool]:
    """Its tokens, and whether they are a chat's."""
    roles = {"system": options.system, "user": options.prompt}
    messages = [{"role": role, "content": x} for role, x in roles.items() if x is not None]
    if not options.raw and (tokens := tokenizer.encode_chat(messages)):
        return tokens, True
    if options.system is not None:
        raise InputError(f"--system needs a chat template, and {folder.path} has none")
    if tokens := tokenizer.encode(options.prompt):
        return tokens, False
    if (start := folder.setting("bos_token_id", COUNT)) is None:
        raise InputError("the prompt is empty, and the model names no token to start with")
    return [start], False


def _decoder_start(folder: Folder) -> list[int]:
    start, default, forced = (
        folder.setting(f"{name}_token_id", COUNT) for name in ("decoder_start", "bos", "forced_bos")
    )
    if start is None and default is None:
        raise InputError(f"{folder.path / 'config.json'} needs a decoder_start_token_id")
    return [default if start is None else start, *([] if forced is None else [forced])]


def _settings(
    options: Namespace, folder: Folder, tokenizer: Tokenizer, length: int
) -> dict[str, Any]:
    """The options of `generate`, for a prompt of this length. Flags come before the folder's."""
    sampling = {name: getattr(options, name) for name in _SAMPLING}
    if folder.setting("do_sample", FLAG):
        for name, (kind, default) in _SAMPLING.items():
            choices = sampling[name], folder.setting(name, kind), default
            sampling[name] = next((x for x in choices if x is not None), None)
    Sampling(**sampling)
    if options.max_new_tokens == 0:
        raise InputError("--max-new-tokens is 0; give 1 or more")
    count = options.max_new_tokens or folder.setting("max_new_tokens", COUNT) or _NEW_TOKENS
    limits = (folder.setting(name, COUNT) for name in _POSITION_LIMITS)
    if limit := next(filter(None, limits), None):
        if length > limit:
            raise InputError(f"the prompt has {length} tokens, and the model takes up to {limit}")
        count = min(count, limit - length + 1)
    ends = folder.setting("eos_token_id", TOKENS)
    ends = ends if isinstance(ends, list) else [ends]
    return {
        **sampling,
        **{x: folder.setting(x, TOKENS) for x in ("suppress_tokens", "begin_suppress_tokens")},
        "eos_token_id": [x for x in (*ends, tokenizer.end_token) if x is not None],
        "max_new_tokens": count,
        "seed": options.seed,
    }


def _encoder_inputs(encoder: Program, prompt: list[int], label: str) -> dict[str, Array]:
    known = {"input_ids": np.array([prompt]), "attention_mask": np.ones((1, len(prompt)), np.int64)}
    names = encoder.get_parameter_shapes()
    if other := next((name for name in names if name not in known), None):
        raise InputError(
            f"{label} takes {other}, and this command gives only text; run the encoder in Python, "
            "and pass its result to df.generate, as examples/transcribe.py does"
        )
    return {name: known[name] for name in names}
