"""Folders as the Hub has them, with models so simple that their answers can be read off."""

import json

import numpy as np
import onnx
from onnx import numpy_helper

ANSWER = "né ☃!"
START, END = 256, 257
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}<s>"
PAST, PRESENT = "past_key_values.0.decoder.key", "present.0.decoder.key"
_HEADER = '<ir_version: 9, opset_import: ["": 18]>'


def tokenizer():
    """Each byte is a token, whose number is its value."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(x): x for x in visible} | {chr(256 + i): x for i, x in enumerate(hidden)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": text, "special": True, **flags}
            for number, text in ((START, "<s>"), (END, "</s>"))
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab | {"<s>": START, "</s>": END}, "merges": []},
    }


def _save(path, text, **weights):
    model = onnx.parser.parse_model(_HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    path.parent.mkdir(exist_ok=True, parents=True)
    onnx.save(model, path)


def _write(folder, **records):
    for name, record in records.items():
        (folder / f"{name}.json").write_text(json.dumps(record, indent=1))
    return folder


def speller(folder, file="onnx/model.onnx", answer=ANSWER):
    """After <s> or any token that is not in the answer, it spells that out and ends."""
    spelled, table = [*answer.encode(), END], np.zeros((258, 258), np.float32)
    table[:, spelled[0]] = 5
    table[spelled[:-1], spelled[1:]] = 10
    text = f"""g (int64[batch, new] input_ids, int64[batch, held] "{PAST}")
        => (float[batch, new, 258] logits, int64[batch, all] "{PRESENT}") {{
        logits = Gather(table, input_ids)
        "{PRESENT}" = Concat<axis = 1>("{PAST}", input_ids)
    }}"""
    _save(folder / file, text, table=table)
    return _write(
        folder,
        tokenizer=tokenizer(),
        tokenizer_config={"eos_token": {"content": "</s>"}, "chat_template": TEMPLATE},
        config={"max_position_embeddings": 64, "bos_token_id": START},
        generation_config={"do_sample": False, "eos_token_id": [END], "max_new_tokens": 30},
    )


def echo(folder):
    """An encoder and a pair of decoders, whose n-th token is the prompt's n-th."""
    past, present = (x.replace("decoder", "encoder") for x in (PAST, PRESENT))
    table = np.eye(258, dtype=np.float32)
    encoder = "g (int64[batch, n] input_ids) => (float[batch, n, 258] last_hidden_state)"
    body = "{ last_hidden_state = Gather(table, input_ids) }"
    _save(folder / "encoder_model.onnx", encoder + body, table=table)
    first = f"""g (int64[batch, new] input_ids, float[batch, n, 258] encoder_hidden_states)
        => (float[batch, new, 258] logits, int64[batch, new] "{PRESENT}",
            float[batch, n, 258] "{present}") {{
        "{present}" = Relu(encoder_hidden_states)
        "{PRESENT}" = Identity(input_ids)
        start = Constant<value_ints = [0]>()
        end = Shape<start = 1>(input_ids)
        logits = Slice("{present}", start, end, one)
    }}"""
    later = f"""g (int64[batch, new] input_ids, int64[batch, held] "{PAST}",
            float[batch, n, 258] "{past}")
        => (float[batch, new, 258] logits, int64[batch, all] "{PRESENT}") {{
        "{PRESENT}" = Concat<axis = 1>("{PAST}", input_ids)
        start = Shape<start = 1>("{PAST}")
        end = Shape<start = 1>("{PRESENT}")
        logits = Slice("{past}", start, end, one)
    }}"""
    for name, text in (("decoder_model", first), ("decoder_with_past_model", later)):
        _save(folder / f"{name}.onnx", text, one=np.array([1]))
    config = {"is_encoder_decoder": True, "decoder_start_token_id": START, "eos_token_id": END}
    return _write(folder, tokenizer=tokenizer(), config=config)
