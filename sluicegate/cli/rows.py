"""The options that say where `run` and `submit` find their rows, and how they read them."""

import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from sluicegate.batch.input.json_rows import parse_value
from sluicegate.batch.input.taskfile import Entry, TaskFile
from sluicegate.cli.common import err, interruptible, note, set_parameters
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.prompts import Prompt
from sluicegate.model.errors import BadInput

T = TypeVar("T")


def _option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel="Rows")


@dataclass
class RowOptions:
    file: Annotated[
        Path | None, _option("The rows: a workbook, CSV, JSON Lines or a JSON array.")
    ] = None
    dir: Annotated[
        Path | None, _option("A row for each file here. With --file, where its paths start.")
    ] = None
    glob: Annotated[
        str | None, _option("The files of --dir, such as '**/*.pdf'.", metavar="PATTERN")
    ] = None
    columns: Annotated[
        str | None, _option("The columns to use. Others only pass through.", metavar="A,B")
    ] = None
    mapping: Annotated[
        list[str] | None,
        _option("Use a column under another name.", "--map", metavar="PARAMETER=COLUMN"),
    ] = None
    constants: Annotated[
        list[str] | None,
        _option("Add a parameter; NAME:=JSON if no text.", "--set", metavar="NAME=TEXT"),
    ] = None
    prompt: Annotated[
        str | None, _option("Each row's prompt, such as 'Rate {review}'.", metavar="TEMPLATE")
    ] = None
    sheet: Annotated[str | None, _option("The workbook's, if it has several.", metavar="NAME")] = (
        None
    )
    include_hidden: Annotated[
        bool, _option("Also send the rows that a workbook hides.", "--include-hidden")
    ] = False
    separator: Annotated[
        str | None, _option("Between cells, such as ';' or tab.", metavar="CHAR")
    ] = None
    no_header: Annotated[
        bool, _option("The first row is data; --columns names each column.", "--no-header")
    ] = False
    encoding: Annotated[str | None, _option("The file's, if it is not UTF-8.")] = None

    def check(self) -> None:
        for_a_file = {
            "--sheet": self.sheet,
            "--include-hidden": self.include_hidden,
            "--separator": self.separator,
            "--no-header": self.no_header,
            "--encoding": self.encoding,
        }
        for_rows: dict[str, object] = {
            "--columns": self.columns,
            "--map": self.mapping,
            "--set": self.constants,
        }
        for_rows |= {"--prompt": self.prompt}
        for name, given in (for_a_file | ({} if self.dir else for_rows)).items():
            if given and not self.file:
                raise BadInput(f"{name} needs --file")
        if self.glob is not None and (self.file or not self.dir):
            raise BadInput("--glob goes with --dir, and without --file")
        if self.no_header and (self.mapping or not self.columns):
            raise BadInput(
                "with --no-header, --columns names every column in order, such as prompt,seed;"
                " an empty name leaves one out"
            )

    @property
    def folder(self) -> Path:
        """Where local files are, for a command with a worker of its own."""
        return self.dir or (self.file or Path()).parent

    def source(
        self, handler: str, catalog: Catalog, leave_out: Iterable[Path] = (), **more: Any
    ) -> TaskFile:
        root = catalog.config.files
        if self.dir and root and not self.dir.resolve().is_relative_to(root.resolve()):
            raise BadInput(f"--dir: {self.dir} is outside {root}, which `files` names")
        mapping = dict(map(_parse_mapping, self.mapping or ()))
        if len(mapping) < len(self.mapping or ()):
            raise BadInput("--map gives one parameter two columns")
        return TaskFile(
            Path("/dev/stdin") if str(self.file) == "-" else self.file,
            handler,
            catalog,
            note,
            self.encoding,
            columns=None if self.columns is None else list(map(str.strip, self.columns.split(","))),
            mapping=mapping,
            constants=dict(map(_parse_constant, self.constants or ())),
            prompt=Prompt(self.prompt) if self.prompt else None,
            sheet=self.sheet,
            include_hidden=self.include_hidden,
            separator=None if self.separator is None else _parse_separator(self.separator),
            no_header=self.no_header,
            dir=self.dir,
            glob="*" if self.glob is None else self.glob,
            leave_out=[*leave_out, *filter(None, [catalog.config.path])],
            **more,
        )


def with_rows(
    function: Callable[..., Coroutine[Any, Any, T]],
) -> Callable[..., Coroutine[Any, Any, T]]:
    """Give a command the options of `RowOptions` in place of its parameter `rows`."""
    options = inspect.signature(RowOptions).parameters
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "rows"]

    @wraps(function)
    async def command(**values: Any) -> T:
        rows = RowOptions(**{name: values.pop(name) for name in options})
        rows.check()
        return await function(rows=rows, **values)

    set_parameters(command, [*own, *options.values()])
    return command


def checking(source: TaskFile) -> Iterator[Entry]:
    with err.status("Checking the rows"), interruptible():
        yield from source


def _parse_mapping(text: str) -> tuple[str, str]:
    name, _, column = map(str.strip, text.partition("="))
    if not (name and column):
        raise BadInput(f"--map {text}: write PARAMETER=COLUMN")
    return name, column


def _parse_constant(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.removesuffix(":")):
        raise BadInput(f"--set {text}: write NAME=TEXT or NAME:=JSON")
    try:
        return (name[:-1], parse_value(value)) if name.endswith(":") else (name, value)
    except ValueError as error:
        raise BadInput(f"--set {name}=: not valid JSON: {error}") from None


def _parse_separator(text: str) -> str:
    separator = "\t" if text.lower() in ("tab", "\\t") else text
    if len(separator) != 1 or separator in '" \r\n':
        raise BadInput(f"--separator {text!r}: give one character, such as ';', or the word tab")
    return separator
