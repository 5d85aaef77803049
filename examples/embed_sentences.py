"""Compiles a sentence encoder for the best device here, verifies it, and embeds some sentences.

python examples/embed_sentences.py ["A SENTENCE" "ANOTHER" ...]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dotfuse as df

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is napping on the couch.",
    "Interest rates rose again in March.",
    "The central bank made borrowing dearer.",
]


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(sentences)  # Its file pads and cuts each to 128 tokens.
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
    }


def main(sentences: list[str]) -> int:
    inputs = tokenize(sentences)
    shapes = {name: array.shape for name, array in inputs.items()}
    program = df.parse_onnx(hf_hub_download(MODEL, "onnx/model.onnx"), input_shapes=shapes)

    target = df.get_target()
    print(f"Compiling {MODEL} for {target}")
    executable = df.compile(program, target)
    verification = df.verify(program, inputs=inputs, compiled=executable)
    print(verification, end="\n\n")
    if not verification.passed:
        return 1

    [tokens] = executable.run(inputs)
    embeddings = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("Cosine similarities:")
    for sentence, similarities in zip(sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:5.2f}" for value in similarities), "", sentence)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SENTENCES))
