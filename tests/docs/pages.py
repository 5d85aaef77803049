"""Reads the README and the manual: their headings, their links and their blocks of code."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Step:
    """A block of Python, or one command line with the output that the page shows for it."""

    line: int
    code: str
    is_python: bool = False
    shown: tuple[str, ...] = ()

    @property
    def words(self):
        """Those of a command, up to any pipe."""
        return shlex.split(self.code.partition(" | ")[0], comments=True)


def blocks(page, language):
    found = _FENCED.findall(PAGES[page].read_text("utf-8"))
    return [code for label, code in found if label == language]


def steps(page):
    """In a block labelled `sh` each line is a command. In others, a command follows `$ `."""
    text = PAGES[page].read_text("utf-8")
    for block in _FENCED.finditer(text):
        (language, code), first = block.groups(), text.count("\n", 0, block.start(2)) + 1
        if language == "python":
            yield Step(first, code, is_python=True)
            continue
        pattern = r"^((?:.*\\\n)*.+)\n()" if language == "sh" else r"^\$ (.+)\n((?:(?!\$ ).*\n)*)"
        for found in re.finditer(pattern, code, re.MULTILINE):
            line = first + code.count("\n", 0, found.start())
            yield Step(line, found[1].replace("\\\n", ""), shown=tuple(found[2].splitlines()))


def anchor(heading):
    """As GitHub makes one."""
    words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
    return re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")


def anchors(path):
    counts = Counter(map(anchor, re.findall(r"^#+ (.+)", _prose(path), re.MULTILINE)))
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def relative_links(path):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", _prose(path)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def _prose(path):
    return _FENCED.sub("", path.read_text("utf-8"))
