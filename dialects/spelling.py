"""How the text form spells numbers and names."""

import json
import re

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?:inf|nan)(?![\w.:]))"
WORD = r"[^\W\d][\w.]*(?::[\w.]+)*"


def is_word(name: str) -> bool:
    """Whether a name reads back as itself without quotes."""
    return re.fullmatch(WORD, name) is not None and re.match(NUMBER, name) is None


def quote(text: str) -> str:
    """A JSON string, in which only what does not print is escaped."""
    return json.dumps(text, ensure_ascii=not text.isprintable())


def spell(name: str) -> str:
    return name if is_word(name) else quote(name)
