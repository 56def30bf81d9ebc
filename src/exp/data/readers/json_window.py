"""The values of a JSON file of any size, one at a time.

Python's own decoder reads each from a window that moves over the text. Streaming parsers such as ijson refuse NaN,
turn half of a surrogate pair into "?", and don't say on which line a value is.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from exp.data.rows import LARGEST_ROW, too_large

_AHEAD = LARGEST_ROW + 64  # characters: a whole row, and enough after it to show where a word or an escape ends
_STRUCTURE, _IN_STRING, _WORD = re.compile(r'[^"\[\]{}]*'), re.compile(r'[^"\\]*'), re.compile(r"[^\s,\]]*")


class JsonWindow:
    def __init__(self, read: Callable[[int, int], str], decoder: json.JSONDecoder) -> None:
        """`read` takes a count of characters, and the line on which they begin."""
        self._read, self._decoder = read, decoder
        self._text, self._position, self._has_more = "", 0, True
        self.line = 1

    def peek(self) -> str:
        """The next character, or nothing at the end."""
        self._fill()
        return self._text[self._position : self._position + 1]

    def advance(self, characters: int = 1) -> None:
        self.line += self._text.count("\n", self._position, self._position + characters)
        self._position = min(self._position + characters, len(self._text))

    def skip(self, gap: re.Pattern[str]) -> None:
        while self.peek() and (match := gap.match(self._text, self._position)) and match.end() > self._position:
            self.advance(match.end() - self._position)

    def value(self) -> Any:
        """The next value. One over the limit is a `BadRow`, and stays the next until `skip_value`."""
        self._fill()
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            runs_on = error.pos - self._position > LARGEST_ROW or error.msg.startswith("Unterminated string")
            if runs_on and self._has_more:
                return too_large()
            self.advance(error.pos - self._position)  # to the line of the fault
            raise
        if end - self._position > LARGEST_ROW:
            return too_large()
        self.advance(end - self._position)
        return value

    def skip_value(self) -> None:
        """By its brackets and quotes alone, so that it is never held whole."""
        if self.peek() not in '"[{':
            return self.skip(_WORD)
        depth = 0
        while mark := self.peek():
            self.advance()
            if mark == '"':
                self._skip_string()
            depth += (mark in "[{") - (mark in "]}")
            if not depth:
                return
            self.skip(_STRUCTURE)

    def _skip_string(self) -> None:
        self.skip(_IN_STRING)
        while self.peek() == "\\":
            self.advance(2)
            self.skip(_IN_STRING)
        self.advance()

    def _fill(self) -> None:
        if self._has_more and len(self._text) - self._position < _AHEAD:
            rest = self._text[self._position :]
            more = self._read(2 * _AHEAD, self.line + rest.count("\n"))
            self._text, self._position, self._has_more = rest + more, 0, len(more) == 2 * _AHEAD
