"""The parts of an xlsx archive, streamed.

openpyxl and calamine both keep all of a workbook's text in memory, which a large sheet does not allow.
"""

import posixpath
import re
import struct
from collections.abc import Iterator
from typing import IO, Any
from xml.etree.ElementTree import Element, XMLPullParser
from zipfile import ZipFile

from batch.formats.number_formats import STANDARD_FORMATS
from batch.formats.rows import MAX_LINE_BYTES, Unreadable

_CHUNK_BYTES = 16 * 1024
_ESCAPE = re.compile(r"_x(00[0-9A-Fa-f]{2})_")
_OFFSET = struct.Struct("<Q")
_SPAN = struct.Struct("<QQ")


class Workbook:
    def __init__(self, archive: ZipFile, strings: "SharedStrings") -> None:
        self._archive = archive
        self.strings = strings
        main = self._links("")["officeDocument"]
        links = self._links(main)
        self.sheets = {
            sheet.attrib["name"]: links[_link_id(sheet)]
            for sheet in self.elements(main, "sheet")
            if sheet.get("state", "visible") == "visible"
        }
        self.from_1904 = self._flag(main, "workbookPr", "date1904")
        self.awaits_calculation = self._flag(main, "calcPr", "fullCalcOnLoad")
        self.number_formats = self._number_formats(links["styles"]) if "styles" in links else {}
        if "sharedStrings" in links:
            for item in self.elements(links["sharedStrings"], "si"):
                strings.append(rich_text(item))

    def elements(self, part: str, name: str) -> Iterator[Element]:
        """Gives each element of that name once it is whole, and keeps nothing that it has passed."""
        parents: list[Element] = []
        inside = held = 0
        for size, events in self._parse(part):
            held += size
            for event, element in events:
                if event == "start":
                    element.tag = element.tag.rpartition("}")[2]
                    parents.append(element)
                    inside += element.tag == name
                    continue
                parents.pop()
                if element.tag == name:
                    inside -= 1
                    yield element
                if parents and not inside:
                    parents[-1].remove(element)
                    held = 0
            if held > 2 * MAX_LINE_BYTES:
                message = f"A row of the workbook is over the limit of {MAX_LINE_BYTES >> 20} MiB."
                raise Unreadable("line_too_long", message)

    def _parse(self, part: str) -> Iterator[tuple[int, Iterator[tuple[str, Element]]]]:
        parser: Any = XMLPullParser(("start", "end"))
        with self._archive.open(part) as xml:
            while chunk := xml.read(_CHUNK_BYTES):
                parser.feed(chunk)
                yield len(chunk), parser.read_events()
        parser.close()
        yield 0, parser.read_events()

    def _links(self, part: str) -> dict[str, str]:
        """The parts that `part` refers to, both by id and by kind."""
        folder, name = posixpath.split(part)
        links = {}
        for link in self.elements(posixpath.join(folder, "_rels", f"{name}.rels"), "Relationship"):
            target = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
            links[link.attrib["Id"]] = links[posixpath.basename(link.attrib["Type"])] = target
        return links

    def _flag(self, part: str, name: str, attribute: str) -> bool:
        return any(element.get(attribute) in ("1", "true") for element in self.elements(part, name))

    def _number_formats(self, part: str) -> dict[str, str]:
        """The format of each cell style, by the number that cells know it by."""
        codes = STANDARD_FORMATS | {
            int(custom.attrib["numFmtId"]): custom.attrib["formatCode"]
            for group in self.elements(part, "numFmts")
            for custom in group
        }
        return {
            str(index): codes.get(int(style.get("numFmtId", 0)), "General")
            for group in self.elements(part, "cellXfs")
            for index, style in enumerate(group)
        }


class SharedStrings:
    """The workbook's list of texts, kept in two temporary files."""

    def __init__(self, texts: IO[bytes], offsets: IO[bytes]) -> None:
        self._texts, self._offsets = texts, offsets
        self._size = 0
        offsets.write(_OFFSET.pack(0))

    def append(self, text: str) -> None:
        self._size += self._texts.write(text.encode())
        self._offsets.write(_OFFSET.pack(self._size))

    def __getitem__(self, index: int) -> str:
        self._offsets.seek(index * _OFFSET.size)
        start, end = _SPAN.unpack(self._offsets.read(_SPAN.size))
        self._texts.seek(start)
        return self._texts.read(end - start).decode()


def rich_text(item: Element) -> str:
    """Joins a text's runs, without the phonetic guides that Japanese sheets store beside them."""
    runs = (child for child in item if child.tag != "rPh")
    return unescape("".join(text.text or "" for run in runs for text in run.iter("t")))


def unescape(text: str) -> str:
    text = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _link_id(sheet: Element) -> str:
    return {key.rpartition("}")[2]: value for key, value in sheet.items()}["id"]
