"""Workbooks as task files, and the tables that `run` writes."""

import csv
import shutil
import subprocess
from datetime import date, datetime, time, timedelta
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
import xlsxwriter
from openpyxl import Workbook, load_workbook

from sluicegate import BadInput
from sluicegate.batch.sheets import write_workbook

ROWS = [["id", "url", "note"], ["007", "a", "Zoë"], [8, "b", None]]


def workbook(rows=ROWS, then=lambda sheet: None):
    book, saved = Workbook(), BytesIO()
    for row in rows:
        book.active.append(row)
    then(book.active)
    book.save(saved)
    return saved.getvalue()


def with_formula(formula, *value):
    """Unlike openpyxl, this writer stores a formula's value."""
    saved = BytesIO()
    with xlsxwriter.Workbook(saved) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["url", "note"])
        sheet.write_column(1, 0, ["a", "b", "c"])
        sheet.write_formula(2, 1, formula, None, *value)
    return saved.getvalue()


def other_sheet(*rows, state="visible"):
    def add(sheet):
        other = sheet.parent.create_sheet("Other", 0)
        other.sheet_state = state
        sheet.parent.active = 1
        for row in rows:
            other.append(row)

    return add


SAVED = {
    "plain": workbook(),
    "title": workbook([["Factures reçues"], ["Exported", date(2030, 1, 1)], [], *ROWS]),
    "merged title": workbook([["Factures"], *ROWS], lambda sheet: sheet.merge_cells("A1:C1")),
    "title with a known name": workbook([["Account", "Acme"], [], *ROWS]),
    "margin": workbook([[], *([None, *row] for row in ROWS)]),
    "notes": workbook(then=other_sheet(["Read me first"])),
    "hidden sheet": workbook(then=other_sheet(*ROWS, state="hidden")),
    "zeros by format": workbook(
        [ROWS[0], [7, "a", "Zoë"], ROWS[2]], lambda s: setattr(s["A2"], "number_format", "000")
    ),
    "far styled cell": workbook(then=lambda s: setattr(s["XFD9000"], "number_format", "0.0")),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_sheet_gives_the_tasks_that_its_csv_gives(read, content):
    assert read(content, "a.xlsx") == read("id,url,note\n007,a,Zoë\n8,b,\n")


def test_values_become_plain_text(read):
    values = {
        "3": 3.0,
        "0.3": 0.1 + 0.2,
        "0.0000001": 1e-7,
        "123456789012345": 123456789012345,
        "true": True,
        "2030-01-31": date(2030, 1, 31),
        "2030-01-31T09:30:00": datetime(2030, 1, 31, 9, 30),
        "09:30:00": time(9, 30),
        "90": timedelta(seconds=90),
        "a\r\nb": "a_x000D_\nb",
    }
    specs = read(workbook([["value"], *([value] for value in values.values())]), "a.xlsx")
    assert [spec.params["value"] for spec in specs] == list(values)


def test_a_formula_gives_its_stored_value(read):
    notes = [spec.params.get("note") for spec in read(with_formula('="x"&A3', "xb"), "a.xlsx")]
    assert notes == [None, "xb", None]


def test_a_cell_merged_over_rows_counts_for_each(read):
    rows = [["url", "tenant"], ["a", "acme"], ["b"], ["c"]]
    specs = read(workbook(rows, lambda sheet: sheet.merge_cells("B2:B3")), "a.xlsx")
    assert [spec.tenant for spec in specs] == ["acme", "acme", None]


def test_a_header_of_two_rows_is_refused(read):
    rows = [["url", "Client"], [None, "Nom", "Ville"], ["a", "Zoë", "Lyon"]]
    with pytest.raises(BadInput, match="header seems to go on in row 2"):
        read(workbook(rows, lambda sheet: sheet.merge_cells("A1:A2")), "a.xlsx", columns=["url"])


@pytest.mark.parametrize("margin", [[], [None]])
@pytest.mark.parametrize("total", [1, "=SUM(C2:C2)", None])
def test_a_row_of_totals_is_refused(read, margin, total):
    rows = [["url", "pages"], ["a", 1], ["Total", total]]
    with pytest.raises(BadInput, match=r"row 3 .* totals"):
        read(workbook([[*margin, *row] for row in rows]), "a.xlsx", columns=["url"])


SCANS = [["url", "pages"], ["https://f.example/1", 1], ["https://f.example/2", 2]]
PROMPTS = [["prompt", "seed"], ["a fox", 1], ["a dog", 2]]
FOOTERS = {
    "a sum without a label": [*PROMPTS, [None, "=SUM(B2:B3)"]],
    "a table's own total": [*PROMPTS, ["All films", "=SUBTOTAL(109,[seed])"]],
    "a total in German": [*PROMPTS, ["Summe", 3]],
    "words under documents": [*SCANS, ["All scans", 3]],
    "a note apart": [*PROMPTS, [], ["Exported by Ada"], ["Page 1 of 1"]],
    "a note under one column": [["prompt"], ["a fox"], ["a dog"], [], ["Exported by Ada"]],
}


@pytest.mark.parametrize("rows", FOOTERS.values(), ids=FOOTERS)
def test_a_footer_is_refused(read, rows):
    with pytest.raises(BadInput, match=r"row [45] .* (footer|totals)"):
        read(workbook(rows), "a.xlsx", columns=rows[0][:1])


def test_last_rows_that_only_differ_a_little_are_no_footer(read):
    for rows in (
        [*PROMPTS, ["a cat"]],
        [*PROMPTS, [], ["a cat", 3]],
        [*PROMPTS, ["a cat", "=COUNT(B$1:B3)"]],
        [*SCANS, [], ["scan 3.bmp"]],
        [*SCANS, ["f.example/3", 3]],
        [["word", "count"], ["sum", 3], ["fox", 1]],
        [["word", "meaning"], ["fox"], ["Sum"]],
        [["prompt"], ["Sum up https://f.example/1"], ["Tell a joke"]],
        [["name", "url"], ["a.pdf", "https://f.example/1"], ["notes", "https://f.example/2"]],
        [["prompt"], ["a fox"], [], ["a dog"], [], ["a cat"], [], ["an owl"], [], ["a bee"]],
    ):
        specs = read(workbook(rows), "a.xlsx", columns=rows[0][:1])
        assert len(specs) == sum(map(bool, rows)) - 1


UNUSABLE = {
    "no stored value": workbook([["url", "note"], ["a", "=1+1"]]),
    "recalculate": with_formula("=1+1"),
    "the error #N/A": with_formula("=NA()", "#N/A"),
    "over 15 digits": workbook([["url", "note"], ["a", 12345678901234567]]),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_a_cell_without_a_true_value_passes_through_but_is_never_sent(read, cause):
    with pytest.raises(BadInput, match=rf"row \d: the column 'note' .*{cause}"):
        read(UNUSABLE[cause], "a.xlsx")
    assert read(UNUSABLE[cause], "a.xlsx", columns=["url"])[0].params == {"url": "a"}


def test_of_two_likely_sheets_one_must_be_named(read):
    content = workbook(then=other_sheet(["id", "url"], [1, "z"]))
    with pytest.raises(BadInput, match="'Other', 'Sheet'; choose one with --sheet"):
        read(content, "a.xlsx")
    with pytest.raises(BadInput, match="the choices are 'Other', 'Sheet'"):
        read(content, "a.xlsx", sheet="Mai")
    assert [spec.id for spec in read(content, "a.xlsx", sheet="other")] == ["1"]


def test_a_workbook_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("sluicegate.batch.input.workbook.MAX_UNPACKED", 2**20)
    saved = BytesIO(workbook())
    with ZipFile(saved, "a", ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * 2**20)
    with pytest.raises(BadInput, match="over the limit of 1 MiB"):
        read(saved.getvalue(), "a.xlsx")


AWKWARD = ["007", "=1+1", "#N/A", "<r>&</r>", "Zoë\x0c😀", "_x0041_", "-5", "two\nlines"]


@pytest.mark.skipif(not shutil.which("libreoffice"), reason="needs LibreOffice")
def test_libreoffice_shows_every_cell_as_it_was_written(tmp_path):
    write_workbook(tmp_path / "out.xlsx", [AWKWARD], set_aside=None)
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    as_csv = "--convert-to", "csv:Text - txt - csv (StarCalc):44,34,76"
    subprocess.run(["libreoffice", profile, "--headless", *as_csv, "out.xlsx"], cwd=tmp_path)
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [AWKWARD]


async def test_the_output_suits_the_spreadsheet_that_will_open_it(batch, serve, provider):
    await serve(provider)
    long = "😀" * 20_000
    batch.write("id;text;Montant", f"007;{long};3,5", "8;=1+1;4")

    await batch.run("--columns", "id,text", out="out.csv")
    await batch.run("--columns", "id,text", out="out.xlsx")

    assert Path("out.csv").read_text("utf-8-sig").startswith("id;text;Montant;status;output_text;")
    header, first, second = load_workbook("out.xlsx").active.iter_rows(max_col=5)
    assert [cell.value for cell in second] == ["8", "=1+1", "4", "SUCCEEDED", "=1+1"]
    assert {cell.data_type for cell in (*header, *first, *second)} == {"s"}
    assert (first[0].value, first[2].value) == ("007", "3,5")
    assert Path(first[4].value).read_text("utf-8") == long
    assert len(provider.log.jobs) == 2
