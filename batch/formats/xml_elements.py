"""Streams the elements of one part of a workbook, in bounded memory whatever the XML holds."""

from collections.abc import Iterator
from typing import IO, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from batch.formats.allowance import Allowance
from batch.tables.rows import MAX_DEPTH, MAX_LINE_BYTES, Unreadable

ELEMENT_BYTES = 32  # the least that an element counts for while it is held in memory

# Expat scans an unfinished tag again with each chunk, so small chunks would make a long tag slow.
_CHUNK_BYTES = 128 * 1024
_MOST_NAME_CHARACTERS = 100_000


def read_elements(xml: IO[bytes], name: str, within: str | None, allowance: Allowance) -> Iterator[Element]:
    """Gives each element called `name` once it is whole. With `within`, only the children of that element.

    Raises ValueError or ExpatError for XML that no spreadsheet program writes.
    """
    collector, names = _Collector(name, within), dict[str, str]()
    # Namespaces stay unresolved: a long one would otherwise be copied into the name of every element.
    parser = expat.ParserCreate(intern=names)
    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = _refuse_doctype
    parser.StartElementHandler = collector.start
    parser.EndElementHandler = collector.end
    parser.CharacterDataHandler = collector.text
    held = 0
    while chunk := xml.read(_CHUNK_BYTES):
        started, released = collector.started, collector.released
        parser.Parse(chunk)
        elements = collector.started - started
        allowance.spend(len(chunk), elements)
        size = max(len(chunk), ELEMENT_BYTES * elements)
        held = held + size if collector.released == released else 0
        if held > 2 * MAX_LINE_BYTES:
            message = f"A row of the workbook is over the limit of {MAX_LINE_BYTES >> 20} MiB."
            raise Unreadable("line_too_long", message)
        if sum(map(len, names)) > _MOST_NAME_CHARACTERS:  # expat remembers every name that it has met
            raise ValueError(f"its XML has over {_MOST_NAME_CHARACTERS:,} characters of different names")
        yield from collector.take()
    parser.Parse(b"", True)
    yield from collector.take()


def _refuse_doctype(*_: object) -> NoReturn:
    """Entities and default attributes are declared there, and both repeat text without limit."""
    raise ValueError("its XML has a DOCTYPE, which the format forbids")


class _Collector:
    """Builds the wanted elements, and keeps nothing of the others but the names of those still open."""

    def __init__(self, name: str, within: str | None) -> None:
        self._name, self._within = name, within
        self._open = [""]
        self._builder: TreeBuilder | None = None
        self._builder_depth = 0
        self._whole: list[Element] = []
        self.started = 0
        self.released = 0  # elements that have ended and are no part of an unfinished one

    def take(self) -> list[Element]:
        whole, self._whole = self._whole, []
        return whole

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if not self._builder and tag == self._name and self._within in (None, self._open[-1]):
            self._builder, self._builder_depth = TreeBuilder(), len(self._open)
        if self._builder:
            self._builder.start(tag, attributes)
        if len(self._open) > MAX_DEPTH:
            raise Unreadable("nested_too_deep", f"The workbook is nested more than {MAX_DEPTH} levels deep.")
        self._open.append(tag)
        self.started += 1

    def end(self, _: str) -> None:
        tag = self._open.pop()
        if self._builder:
            element = self._builder.end(tag)
            if len(self._open) > self._builder_depth:
                return
            self._whole.append(element)
            self._builder = None
        self.released += 1

    def text(self, text: str) -> None:
        if self._builder:
            self._builder.data(text)
