"""A chat with SmolLM2. Its state stays on the device, so each turn reads only what is new.

python examples/chat.py ["A MESSAGE" "THE NEXT" ...]    with none, it asks for them
"""

import sys
import time
from collections.abc import Iterable, Iterator

from hub import onnx_folder
from tokenizers import Tokenizer

import dotfuse as df

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY, LONGEST_ANSWER = 8192, 400
END = "<|im_end|>"
OPENING = f"<|im_start|>system\nYou are a helpful AI assistant named SmolLM.{END}"
TURN = f"\n<|im_start|>user\n{{}}{END}\n<|im_start|>assistant\n"


def typed() -> Iterator[str]:
    try:
        while message := input("> "):
            yield message
    except (EOFError, KeyboardInterrupt):
        print()


def main(messages: Iterable[str]) -> None:
    folder = onnx_folder(MODEL)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    end = tokenizer.token_to_id(END)

    program = df.parse_onnx(folder / "onnx" / "model.onnx", dims={"batch_size": 1})
    df.keep_last_logits(program)
    df.keep_state(program)
    target = df.get_target()
    print(f"Compiling {MODEL} for {target}. An empty line ends the chat.", file=sys.stderr)
    model = df.compile(program, target)
    state = model.new_state(CAPACITY)

    before = OPENING
    for message in messages:
        prompt = tokenizer.encode(before + TURN.format(message)).ids
        if state.length + len(prompt) + LONGEST_ANSWER > CAPACITY:
            sys.exit("The chat is as long as the model allows.")
        text, times = tokenizer.decode_stream(skip_special_tokens=True), []
        for token in df.generate(model, prompt, LONGEST_ANSWER, eos_token_id=end, state=state):
            times.append(time.perf_counter())
            print(text.step(token) or "", end="", flush=True)
        print(flush=True)
        if len(times) > 1:
            rate = (len(times) - 1) / (times[-1] - times[0])
            print(f"[{rate:.0f} tokens a second]", file=sys.stderr)
        before = "" if token == end else END  # The state holds every token of the answer.


if __name__ == "__main__":
    main(sys.argv[1:] or typed())
