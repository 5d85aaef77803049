"""How one line of the text form splits into tokens."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.spelling import NUMBER, WORD

T = TypeVar("T")

MAX_NESTING = 32
KEYWORDS = {"true": True, "false": False, "null": None}

_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<end>\#.*|$) | (?P<number>{NUMBER}) | (?P<word>{WORD}) | (?P<sigil>[@%]\w+)
        | (?P<string>"[^"\\]*(?:\\.[^"\\]*)*") | (?P<mark>->|\.\.\.|//|[<>=]=|\S)
    )""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str
    column: int


class Line:
    """A cursor over the tokens of one line. Its errors give the line and the column."""

    def __init__(
        self, text: str, source: str, number: int, dims: dict[str, int] | None = None
    ) -> None:
        self.source, self.number = source, number
        self.dims = {} if dims is None else dims
        """The dimensions that the text has named so far. All of its lines share them."""
        self._text, self._offset, self._depth = text, 0, 0
        self.next = self._scan()

    def error(self, message: str, at: Token | None = None) -> InputError:
        where = f"line {self.number}, column {(at or self.next).column}"
        return InputError(f"{self.source}{', ' if self.source else ''}{where}: {message}")

    def unexpected(self, wanted: str) -> InputError:
        found = "the end of the line" if self.next.kind == "end" else repr(self.next.text[:40])
        return self.error(f"expected {wanted}, found {found}")

    def take(self) -> Token:
        token, self.next = self.next, self._scan()
        return token

    def accept(self, text: str) -> bool:
        """Takes the next token if it is this one."""
        found = self.next.text == text
        if found:
            self.take()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(f"'{text}'")

    def expect_end(self) -> None:
        if self.next.kind != "end":
            raise self.unexpected("the end of the line")

    def name(self) -> str:
        """A word, or any text in quotes."""
        if self.next.kind == "word":
            return self.take().text
        if self.next.kind != "string":
            raise self.unexpected("a name")
        token = self.take()
        try:
            return str(json.loads(token.text))
        except ValueError as error:
            raise self.error("a backslash or a control character is not escaped", token) from error

    def number_value(self) -> int | float:
        if self.next.kind != "number" or len(self.next.text) > 400:
            raise self.unexpected("a number")
        text = self.take().text
        return int(text) if text.lstrip("+-").isdigit() else float(text)

    def integer(self) -> int:
        token = self.next
        value = self.number_value()
        if not isinstance(value, int):
            raise self.error(f"expected an integer, found '{token.text}'", token)
        return value

    def items(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """A list between two brackets, with commas."""
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.error(f"brackets nest deeper than the limit of {MAX_NESTING}")
        self.expect(brackets[0])
        found: list[T] = []
        while not self.accept(brackets[1]):
            found.append(item())
            if self.next.text != brackets[1] and not self.accept(","):
                raise self.unexpected(f"',' or '{brackets[1]}'")
        self._depth -= 1
        return found

    def _scan(self) -> Token:
        match = _TOKEN.match(self._text, self._offset)
        assert match is not None and match.lastgroup is not None  # Any character is a mark.
        self._offset, kind = match.end(), match.lastgroup
        return Token(kind, "" if kind == "end" else match[kind], match.start(kind) + 1)
