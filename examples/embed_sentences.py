"""Compiles a sentence encoder once for any batch and length, verifies it, and embeds sentences.

python examples/embed_sentences.py ["A SENTENCE" "ANOTHER" ...]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import dotfuse as df

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH = 3
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is napping on the couch.",
    "Interest rates rose again in March.",
    "The central bank made borrowing dearer.",
]


def tokenize(tokenizer: Tokenizer, sentences: list[str]) -> dict[str, np.ndarray]:
    """Each batch is as long as its longest sentence."""
    encoded = tokenizer.encode_batch(sentences)  # Its file pads and cuts each to 128 tokens.
    length = max(sum(each.attention_mask) for each in encoded)
    return {
        "input_ids": np.array([each.ids[:length] for each in encoded]),
        "attention_mask": np.array([each.attention_mask[:length] for each in encoded]),
        "token_type_ids": np.array([each.type_ids[:length] for each in encoded]),
    }


def embed(executable: df.Executable, inputs: dict[str, np.ndarray]) -> np.ndarray:
    [tokens] = executable.run(inputs)
    embeddings = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def main(sentences: list[str]) -> int:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    batches = [
        tokenize(tokenizer, sentences[start : start + BATCH])
        for start in range(0, len(sentences), BATCH)
    ]
    program = df.parse_onnx(hf_hub_download(MODEL, "onnx/model.onnx"))

    target = df.get_target()
    print(f"Compiling {MODEL} for {target}, with {' and '.join(program.dims)} open")
    executable = df.compile(program, target)
    verification = df.verify(program, inputs=batches[0], compiled=executable)
    print(verification, end="\n\n")
    if not verification.passed:
        return 1

    print("Batches of shape", *(inputs["input_ids"].shape for inputs in batches))
    embeddings = np.concatenate([embed(executable, inputs) for inputs in batches])
    print("Cosine similarities:")
    for sentence, similarities in zip(sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:5.2f}" for value in similarities), "", sentence)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SENTENCES))
