"""The folder that tasks' files lie in. Nothing here opens a file outside it."""

import asyncio
import hashlib
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from sluicegate.handlers.contract import Handler
from sluicegate.model.errors import ConfigError, InvalidInput, InvalidTask
from sluicegate.model.files import KEY, File, check_total, files_in, replace_files
from sluicegate.model.params import check_storable, strings_in
from sluicegate.model.pdf import count_pages
from sluicegate.store.files import upload_key
from sluicegate.store.storage import Storage

_NO_FOLDER = (
    'a local file needs a folder that the workers share, such as files = "./scans" at the top of '
    "the configuration; or else upload it and pass its URL"
)
_PIECE = 2**20
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://|data:", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\n]{1,500}\.[A-Za-z][A-Za-z0-9]{1,4}")


class Folder:
    """`root` is the configuration's `files`, if it has any.

    Given `within`, a folder below the root, paths start there and must stay there.
    `check_size` may refuse a file before it is read.
    Errors say where the folder is only if it is not `private`, since a tenant may read them.
    Uploads are read from `storage`.
    """

    def __init__(
        self,
        root: Path | None,
        within: str | Path = "",
        check_size: Callable[[File], None] | None = None,
        *,
        private: bool = True,
        storage: Storage | None = None,
    ) -> None:
        self._storage = storage
        self._private = private
        self._check_size = check_size
        self._root = root
        self._within = within

    def attach(self, params: Any, names: Collection[str]) -> Any:
        """Return the parameters with each file as a task stores it. Raises `InvalidTask`.

        In the parameters that `names` lists, a path stands for a file.
        """
        for name in names:
            params = _marked(params, name.split("."))
        check_storable(params, "params")
        return replace_files(params, partial(self._refer, sizes=[]))

    async def fetch(self, file: File) -> IO[bytes]:
        """As `copy`, for an upload too."""
        if not (file.is_upload and self._storage):
            return await asyncio.to_thread(self.copy, file)
        try:
            copy = await self._storage.copy(upload_key(file))
        except FileNotFoundError:
            if self._storage.is_absent:
                raise ConfigError("this worker has another `storage` than the upload") from None
            raise InvalidInput(f"the upload {file.name!r} has been deleted") from None
        digest = await asyncio.to_thread(hashlib.file_digest, copy, "sha256")  # type: ignore[arg-type]
        if (digest.hexdigest(), copy.tell()) != (file.sha256, file.size):
            copy.close()
            raise InvalidInput(f"the upload {file.name!r} has another digest or size than is given")
        return copy

    def copy(self, file: File) -> IO[bytes]:
        """Return a temporary copy, so that what is sent is what was checked.

        `InvalidTask` says that the file is missing or has changed. A worker that lacks the whole
        folder raises `ConfigError`, so that the tasks wait for it.
        """
        if self._root is None:
            raise ConfigError(f"this worker has no folder for files: {_NO_FOLDER}")
        if not self._root.is_dir():
            raise ConfigError("this worker has no folder where its `files` setting says")
        with ExitStack() as on_failure:
            copy = on_failure.enter_context(TemporaryFile())
            with self._open(self._locate(file.path, self._base), file.path) as source:
                if same_size := os.fstat(source.fileno()).st_size == file.size:
                    digest = hashlib.sha256()
                    while piece := source.read(_PIECE):
                        digest.update(piece)
                        copy.write(piece)
            if not same_size or digest.hexdigest() != file.sha256:
                raise InvalidInput(f"the file {file.path!r} has changed since it was submitted")
            copy.flush()
            on_failure.pop_all()
        return copy

    @property
    def _real_root(self) -> Path:
        if self._root is None:
            raise InvalidTask(_NO_FOLDER)
        return Path(os.path.realpath(self._root))

    @property
    def _base(self) -> Path:
        return Path(os.path.realpath(self._real_root / self._within))

    def _named(self, folder: Path) -> str:
        return "the folder of files" if self._private else f"the folder {folder}"

    def _refer(self, given: File | dict[str, Any], sizes: list[int]) -> File | dict[str, Any]:
        """`sizes` are those of the task's files that have been read so far."""
        file = File.of(given)
        if file.is_upload:  # The client checks whose it is.
            return given
        # One that has been attached before has a path from the root. A tenant's is read again.
        start = self._real_root if file.sha256 else self._base
        if file.sha256 and not self._within:
            if not Path(os.path.normpath(start / file.path)).is_relative_to(start):
                raise InvalidInput(f"the file {file.path[:200]!r} is outside {self._named(start)}")
            return given
        path = self._locate(file.path, start)
        with self._open(path, file.path) as source:
            sizes.append(os.fstat(source.fileno()).st_size)
            if self._check_size:
                self._check_size(File(path=file.path, size=sizes[-1]))
            check_total(sizes)
            digest, size = hashlib.file_digest(source, "sha256").hexdigest(), source.tell()
            pages = count_pages(source)
        if not size:
            raise InvalidInput(f"the file {file.path!r} is empty")
        from_root = path.relative_to(self._real_root).as_posix()
        stored = File(path=from_root, sha256=digest, size=size, pages=pages)
        return stored if isinstance(given, File) else stored.model_dump()

    def _locate(self, written: str, start: Path) -> Path:
        """Return the path with its folders resolved. Its last part may be a link that stays in."""
        root, base = self._real_root, self._base
        if "\0" in written or written[:5].lower() == "file:":
            within = self._named(base)
            raise InvalidInput(f"{written[:200]!r} is not a path; write one within {within}")
        text = written.replace("\\", "/")
        # An accent may be a character of its own in a file's name or in the cell that names it.
        spellings = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
        path = start / next((each for each in spellings if os.path.lexists(start / each)), text)
        path = Path(os.path.realpath(path.parent), path.name)
        ends = path, Path(os.path.realpath(path))
        if not (base.is_relative_to(root) and all(end.is_relative_to(base) for end in ends)):
            raise InvalidInput(f"the file {written[:200]!r} is outside {self._named(base)}")
        # A task file from somebody else must not be able to send off .env or a database.
        if any(part.startswith(".") for end in ends for part in end.relative_to(root).parts):
            raise InvalidInput(f"the file {written[:200]!r} is hidden, so it is not read")
        return path

    @contextmanager
    def _open(self, path: Path, written: str) -> Iterator[Any]:
        root, real = self._real_root, Path(os.path.realpath(path))
        try:
            if not (real.is_relative_to(self._base) and stat.S_ISREG(real.stat().st_mode)):
                raise InvalidInput(f"{written[:200]!r} is not a regular file")
            descriptor = _open_below(root, real.relative_to(root).parts)
        except FileNotFoundError:
            folder = self._named(self._base)
            raise InvalidInput(f"there is no file {written[:200]!r} in {folder}") from None
        except OSError as error:
            raise InvalidInput(f"cannot read {written[:200]!r}: {error.strerror}") from None
        with os.fdopen(descriptor, "rb") as source:
            yield source


def _open_below(root: Path, parts: tuple[str, ...]) -> int:
    """Go down one folder at a time, so that a link made since the path was checked is refused."""
    if os.open not in os.supports_dir_fd:
        return os.open(root.joinpath(*parts), os.O_RDONLY | getattr(os, "O_BINARY", 0))
    descriptor = os.open(root, os.O_RDONLY)
    for part in parts:
        try:
            below = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = below
    return descriptor


def _marked(value: Any, name: list[str]) -> Any:
    """Turn the path or paths under a dotted name into files. A URL stays what it is."""
    if name:
        if not (isinstance(value, dict) and name[0] in value):
            return value
        return value | {name[0]: _marked(value[name[0]], name[1:])}
    if isinstance(value, list):
        return [item if isinstance(item, list) else _marked(item, []) for item in value]
    if isinstance(value, os.PathLike) or (isinstance(value, str) and not _URL.match(value)):
        return {KEY: os.fspath(value)}
    return value


def refuse_paths_as_text(params: Any, handler: Handler[Any], folder: Path) -> None:
    """Refuse attached parameters whose only document is text that names a file on this machine.

    Only commands ask this. A server's answer would tell its callers which files it has.
    """
    names = []
    for text in strings_in(params):
        if _URL.match(text):
            return  # Beside a URL or a file, such a name is only a label.
        if _FILE_NAME.fullmatch(text):
            names.append(text)
    if names and not files_in(params):
        for name in names:
            # Unlike pathlib's, these two never raise.
            path = os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
            if os.path.isfile(folder / path) or os.path.isfile(path):  # noqa: PTH113
                raise InvalidTask(
                    f"a parameter names a local file, and handler {handler.key!r} would send only "
                    f"that name; {_how_to_send(handler)}"
                )


def _how_to_send(handler: Handler[Any]) -> str:
    if name := min(handler.file_params, default=None):
        return f"it takes a file as `{name}`, so for a column use --map {name}=COLUMN"
    return (
        "upload the file and pass its URL, or give the handler an `upload`, a {name:base64} "
        "placeholder or `file_params`"
    )
