"""Searching a server's database for a marker, however it is packed."""

import base64
import re
import sqlite3
import zlib
from contextlib import closing, suppress

from sluicegate.embedded import DATABASE

_BASE64 = re.compile(rb"[A-Za-z0-9+/_-]{24,}")
_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")


def unpacked(data, depth=2):
    """The data, and what each stretch of zlib or base64 within it holds."""
    yield data
    if not depth:
        return
    for match in _ZLIB.finditer(data):
        stream, start = zlib.decompressobj(), match.start()
        parts = []
        with suppress(zlib.error):  # whatever follows the stream, or its first piece
            for at in range(start, len(data), 512):
                parts.append(stream.decompress(data[at : at + 512]))
                if stream.eof:
                    break
        yield from unpacked(b"".join(parts), depth - 1)
    for match in _BASE64.finditer(data):
        for text in (match[0][shift:] for shift in range(4)):
            yield from unpacked(base64.urlsafe_b64decode(text[: len(text) // 4 * 4]), depth - 1)


def found_in(chunks, markers):
    found = set()
    for chunk in chunks:
        for data in unpacked(chunk):
            found |= {marker for marker in markers if marker.encode() in data}
    return found


def cells(directory):
    """The database as it is now, and each value in it, since SQLite splits up a long one."""
    with closing(sqlite3.connect(f"file:{directory / DATABASE}?mode=ro", uri=True)) as database:
        yield database.serialize()  # with its free pages
        database.text_factory = bytes
        for (table,) in database.execute(
            "SELECT name FROM sqlite_master WHERE rootpage AND type = 'table'"
        ).fetchall():
            for row in database.execute(f'SELECT * FROM "{table.decode()}"').fetchall():
                yield from (value for value in row if isinstance(value, bytes))


def in_database(directory, markers, *, files=True):
    """With `files`, the search includes the write-ahead log and the server's log."""
    raw = [file.read_bytes() for file in directory.iterdir()] if files else []
    found = {marker for marker in markers for data in raw if marker.encode() in data}
    return found | found_in(cells(directory), markers)
