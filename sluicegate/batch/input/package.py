"""What openpyxl does not read of a workbook's zip file: other layouts, and facts of a sheet."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
from xml.parsers import expat
from zipfile import ZipFile, ZipInfo

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils import range_boundaries
from openpyxl.xml.constants import (
    ARC_CONTENT_TYPES,
    ARC_ROOT_RELS,
    ARC_STYLE,
    REL_NS,
    SHEET_MAIN_NS,
    STYLES_TYPE,
)
from openpyxl.xml.functions import fromstring

from sluicegate.model.errors import BadInput

MAX_UNPACKED = 256 * 2**20

_STRICT = b"http://purl.oclc.org/ooxml/"
_TRANSITIONAL = {
    _STRICT + b"spreadsheetml/main": SHEET_MAIN_NS.encode(),
    _STRICT + b"officeDocument/relationships": REL_NS.encode(),
    b' conformance="strict"': b"",
}
"""Strict Open XML has other names for the same things."""
_ROW, _MERGE, _LINK = (f"{SHEET_MAIN_NS} {tag}" for tag in ("row", "mergeCell", "hyperlink"))
_NO_DOCUMENT = re.compile(r"#|mailto:|tel:", re.IGNORECASE)


@contextmanager
def usual_package(path: Path) -> Iterator[Path | IO[bytes]]:
    """Open the workbook, or else a copy with the names that openpyxl expects."""
    with ZipFile(path) as archive:
        # zipfile never reads past the size that a part states.
        if sum(part.file_size for part in parts(archive)) > MAX_UNPACKED:
            raise BadInput(
                f"unpacked, the workbook is over the limit of {MAX_UNPACKED // 2**20} MiB;"
                " save the sheet as CSV"
            )
        names = archive.namelist()
        strict = ARC_ROOT_RELS in names and _STRICT in archive.read(ARC_ROOT_RELS)
        types = fromstring(archive.read(ARC_CONTENT_TYPES))
        styles = {
            part.get("PartName", "").lstrip("/")
            for part in types
            if part.get("ContentType") == STYLES_TYPE and ARC_STYLE not in names
        }
        if not (strict or styles):
            yield path
            return
        with TemporaryFile() as copy:
            with ZipFile(copy, "w") as usual:
                for part in parts(archive):
                    xml = archive.read(part)
                    for name, usual_name in _TRANSITIONAL.items():
                        xml = xml.replace(name, usual_name)
                    usual.writestr(ARC_STYLE if part.filename in styles else part.filename, xml)
            yield copy


def parts(archive: ZipFile) -> list[ZipInfo]:
    """All but the pictures, which are never read."""
    return [part for part in archive.infolist() if "/media/" not in f"/{part.filename}"]


def link_target(target: str) -> str | None:
    """None for a link to a place in the workbook, or to a person."""
    return None if not target or _NO_DOCUMENT.match(target) else target


class Layout:
    """What openpyxl's streaming reader does not tell of a sheet. Columns count from 0."""

    def __init__(self, archive: ZipFile, part: str) -> None:
        self.hidden: set[int] = set()
        self.merged: dict[int, list[tuple[int, int]]] = {}
        """By first row, the column and last row of each cell that is merged over several rows."""
        self.links: dict[int, list[tuple[range, int, str]]] = {}
        """By first row, the columns, last row and target of each link."""
        self._row = 0
        self._targets = {}
        relations = get_rels_path(part)  # type: ignore[no-untyped-call]
        if relations in archive.namelist():
            self._targets = {each.Id: each.Target for each in get_dependents(archive, relations)}
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.StartElementHandler = self._note
        with archive.open(part) as xml:
            parser.ParseFile(xml)

    def _note(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == _ROW:
            self._row = int(float(attributes.get("r", self._row + 1)))
            if attributes.get("hidden") in ("1", "true") or attributes.get("ht") in ("0", "0.0"):
                self.hidden.add(self._row)
        elif tag in (_MERGE, _LINK):
            left, top, right, bottom = range_boundaries(attributes["ref"])
            if not (left and top and right and bottom):
                return
            if tag == _MERGE and bottom > top:
                self.merged.setdefault(top, []).append((left - 1, bottom))
            elif target := link_target(self._targets.get(attributes.get(f"{REL_NS} id"), "")):
                fragment = f"#{attributes['location']}" if attributes.get("location") else ""
                link = range(left - 1, right), bottom, target + fragment * ("://" in target)
                self.links.setdefault(top, []).append(link)
