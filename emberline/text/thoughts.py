"""Separates a reply's thoughts from the rest of it, as the text arrives."""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto

from emberline.text.families import Channels
from emberline.text.reply_format import ReplyFormat
from emberline.text.scanner import Scanner
from emberline.text.tool_formats import HARMONY

_LONGEST_HEADER = 256


class Part(Enum):
    THOUGHT = auto()
    ANSWER = auto()
    CALL = auto()  # only where a header says so. Elsewhere, calls are part of the answer.


Pieces = Iterator[tuple[Part, str]]


class Thoughts:
    """Each state method yields what it can of the text so far. It sets `_state` if another should go on."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._scanner = Scanner()
        self._closer = reply_format.thinking_until or ""
        self._part = Part.THOUGHT if self._closer else Part.ANSWER
        self._seen: set[Part] = set()
        self._state: Callable[[], Pieces] = self._opening if self._closer else self._starting
        self._after = ""  # the marker that ended the last thought or message
        if reply_format.channels:
            self._state = self._message if self._closer or reply_format.is_answering else self._header

    @property
    def is_thinking(self) -> bool:
        return self._part is Part.THOUGHT and self._state != self._header

    @property
    def are_over(self) -> bool:
        return self._state == self._answering

    def read(self, text: str, is_last: bool) -> Pieces:
        self._scanner.push(text, is_last)
        state = None
        while state != self._state:
            state = self._state
            yield from state()

    def _starting(self) -> Pieces:
        scanner, thoughts = self._scanner, self._format.thoughts
        if (thoughts or self._after) and scanner.pass_space():
            return
        if (opener := scanner.starts_with(thoughts)) is None:
            return
        space = scanner.take_space()
        if opener:
            scanner.take(len(opener))
            self._closer, self._part, self._state = thoughts[opener], Part.THOUGHT, self._opening
        else:
            self._state = self._answering
            yield Part.ANSWER, "" if self._after else space

    def _opening(self) -> Pieces:
        if not self._scanner.pass_space():
            self._scanner.take_space()
            self._state = self._thinking
        yield from ()

    def _thinking(self) -> Pieces:
        thought, self._after = self._scanner.take_stripped_until([self._closer])
        if self._after:
            self._scanner.take_space()
            self._part = Part.ANSWER
            self._state = self._answering if self._format.keeps_space else self._starting
        yield Part.THOUGHT, thought

    def _answering(self) -> Pieces:
        yield self._part, self._scanner.take()

    @property
    def _channels(self) -> Channels:
        assert self._format.channels
        return self._format.channels

    def _message(self) -> Pieces:
        if self._format.is_guided and self._part is not Part.THOUGHT:
            self._state = self._answering
            return
        text, self._after = self._scanner.take_until([self._channels.end])
        if self._after:
            self._state = self._header
        yield self._part, text

    def _header(self) -> Pieces:
        scanner, channels = self._scanner, self._channels
        if scanner.pass_space():
            return
        start = scanner.starts_with([channels.start, channels.channel, channels.recipient])
        header, has_body, _ = scanner.peek(_LONGEST_HEADER).partition(channels.body)
        if start is None or (start and not (has_body or scanner.is_last or len(header) == _LONGEST_HEADER)):
            return
        self._state, space = self._message, scanner.take_space()
        if start and has_body and channels.end not in header:
            scanner.take(len(header + has_body))
            yield from self._begin(header)
        elif not has_body and len(header) < _LONGEST_HEADER and _says_nothing(header, channels):
            scanner.take()  # the reply ended before the next message began
        elif start:
            yield from self._begin("")  # a call that was cut off in its header, or a broken header
        else:
            yield self._part, self._after + space  # the marker was ordinary text

    def _begin(self, header: str) -> Pieces:
        channels = self._channels
        if self._part is Part.CALL:
            yield Part.CALL, HARMONY.closer or ""
        if recipient := re.search(rf"{channels.recipient}([^\s<]+)", header):
            self._part = Part.CALL
            yield Part.CALL, HARMONY.opener + recipient[1] + channels.body
            return
        self._part = Part.THOUGHT if channels.channel + channels.thought in header else Part.ANSWER
        yield self._part, "\n" if self._part in self._seen else ""
        self._seen.add(self._part)


def _says_nothing(header: str, channels: Channels) -> bool:
    """Whether the start of a header has at most a role, a channel and a content type."""
    start, channel = re.escape(channels.markers[0]), re.escape(channels.channel)
    constraints = "|".join(map(re.escape, channels.other_markers))
    return bool(re.fullmatch(rf"(?:{start}\w*)?(?:{channel}\w* ?(?:(?:{constraints})\w*)?)?", header))
