"""Workbooks as task files, and the tables that `run` writes."""

import csv
import json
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
from sluicegate.batch.sheets import write_csv, write_workbook
from sluicegate.handlers.prompts import Prompt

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
    "a total in German": [*PROMPTS, ["Summe", 3]],
    "words under documents": [*SCANS, ["All scans", 3]],
    "a note apart": [*PROMPTS, [], ["Exported by Ada"], ["Page 1 of 1"]],
    "a note under one column": [["prompt"], ["a fox"], ["a dog"], [], ["Exported by Ada"]],
}


@pytest.mark.parametrize("rows", FOOTERS.values(), ids=FOOTERS)
def test_a_footer_is_refused(read, rows):
    with pytest.raises(BadInput, match=r"row [45] .* (footer|totals)"):
        read(workbook(rows), "a.xlsx", columns=rows[0][:1])


@pytest.mark.parametrize("last", [[None, "=SUM(B2:B3)"], ["All films", "=SUBTOTAL(109,[seed])"]])
def test_a_sum_is_refused_in_a_used_column_and_skipped_in_another(read, last):
    with pytest.raises(BadInput, match=r"row 4 .* totals"):
        read(workbook([*PROMPTS, last]), "a.xlsx")
    assert len(read(workbook([*PROMPTS, last]), "a.xlsx", columns=["prompt"])) == 2
    assert read.notes == ["Skipping 1 row (row 4): it looks like a row of totals."]


def test_a_summary_beside_the_table_takes_no_row_away(read):
    rows = [
        [*row, None, beside]
        for row, beside in zip(PROMPTS, ["mean", "=AVERAGE(T[seed])", None], strict=True)
    ]
    assert len(read(workbook(rows), "a.xlsx", columns=["prompt"])) == 2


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
    monkeypatch.setattr("sluicegate.batch.input.package.MAX_UNPACKED", 2**20)
    saved = BytesIO(workbook())
    with ZipFile(saved, "a", ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * 2**20)
    with pytest.raises(BadInput, match="over the limit of 1 MiB"):
        read(saved.getvalue(), "a.xlsx")


def hiding(*numbers):
    def hide(sheet):
        for number in numbers:
            sheet.row_dimensions[number].hidden = True

    return hide


def test_hidden_rows_are_skipped_and_keep_their_ids(read):
    content = workbook([["url"], ["a"], ["a"], ["b"]], hiding(2, 4))
    assert len(read(content, "a.xlsx", include_hidden=True)) == 3
    keys = [(entry.task["id"], entry.content) for entry in read.entries]
    assert [spec.id for spec in read(content, "a.xlsx")] == [keys[1][0]]
    assert [(entry.task["id"], entry.content) for entry in read.entries] == keys
    assert read.notes[-1].startswith("Skipping 2 rows (row 2, row 4): it is hidden or filtered")


def test_a_mistake_in_a_hidden_row_refuses_no_file(read):
    rows = [["url", "priority"], ["#N/A", 1], ["b", "high"], ["c", 1], ["Total", 2]]
    assert [s.params for s in read(workbook(rows, hiding(2, 3, 5)), "a.xlsx")] == [{"url": "c"}]


URL = "https://f.example/7.pdf"


def linked(shown, target=None):
    """A row with a link, which is the cell's own if there is a `target`."""
    saved = BytesIO()
    with xlsxwriter.Workbook(saved) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["Scan", "Number"])
        sheet.write(1, 1, 7)
        if target:
            sheet.write_url(1, 0, target, string=shown)
        else:
            sheet.write_formula(1, 0, shown, None, "Open scan")
    return saved.getvalue()


LINKS = {
    "a link": (linked("Open scan", URL), URL),
    "to a page": (linked("Open scan", f"{URL}#page=2"), f"{URL}#page=2"),
    "a formula": (linked(f'=HYPERLINK("{URL}","Open scan")'), URL),
    "put together": (linked('=HYPERLINK("https://f.example/" & $B2&".pdf","Open scan")'), URL),
    "never worked out": (workbook([["Scan"], [f'=HYPERLINK("{URL}")']]), URL),
    "a URL is shown": (linked(URL, "https://old.example/"), URL),
    "within the workbook": (linked("Open scan", "internal:Sheet1!B2"), "Open scan"),
}


@pytest.mark.parametrize(("content", "sent"), LINKS.values(), ids=LINKS)
def test_a_link_gives_its_target_where_a_url_is_wanted(read, content, sent):
    assert read(content, "a.xlsx", mapping={"image_url": "Scan"})[0].params == {"image_url": sent}


def test_a_link_gives_its_words_to_a_prompt_and_says_so(read):
    [spec] = read(linked("Open scan", URL), "a.xlsx", "chat", prompt=Prompt("Rate {scan}"))
    assert spec.params == {"prompt": "Rate Open scan"}
    assert read.notes == ["Sent as the words that they show, without their links: Scan"]


def test_a_link_that_cannot_be_worked_out_is_refused_where_a_url_is_wanted(read):
    content = linked('=HYPERLINK(VLOOKUP(B2,D:E,2),"Open scan")')
    with pytest.raises(BadInput, match="row 2: the column 'Scan' has a link whose target"):
        read(content, "a.xlsx", mapping={"url": "Scan"})
    assert len(read(content, "a.xlsx", columns=["Number"])) == 1


@pytest.mark.parametrize(("shown", "target"), [("Open", "external:a b.pdf"), ("a b.pdf", URL)])
def test_a_local_file_is_found_by_its_link_or_by_its_name(read, tmp_path, shown, target):
    (tmp_path / "a b.pdf").write_text("%PDF")
    told = {"mapping": {"file": "Scan"}, "constants": {"prompt": "Read it"}}
    [spec] = read(linked(shown, target), "a.xlsx", "chat", **told)
    assert spec.params["file"]["$file"] == "a b.pdf"


def repacked(content, *changes):
    def changed(text):
        for old, new in changes:
            text = text.replace(old, new)
        return text

    saved = BytesIO()
    with ZipFile(BytesIO(content)) as old, ZipFile(saved, "w") as new:
        for name in old.namelist():
            new.writestr(changed(name), changed(old.read(name).decode()))
    return saved.getvalue()


USUAL, STRICT = "http://schemas.openxmlformats.org/", "http://purl.oclc.org/ooxml/"
PACKAGES = {
    "strict": [
        (f"{USUAL}spreadsheetml/2006/main", f"{STRICT}spreadsheetml/main"),
        (f"{USUAL}officeDocument/2006/relationships", f"{STRICT}officeDocument/relationships"),
        ("<workbook ", '<workbook conformance="strict" '),
    ],
    "no folder xl": [("xl/", "")],
    "another folder": [("xl/", "book/")],
}


@pytest.mark.parametrize("changes", PACKAGES.values(), ids=PACKAGES)
def test_other_packages_are_read_as_the_usual_one(read, changes):
    for content in (SAVED["zeros by format"], with_formula('="x"&A3', "xb")):
        assert read(repacked(content, *changes), "a.xlsx") == read(content, "a.xlsx")
    [spec] = read(repacked(linked("Open", URL), *changes), "a.xlsx", mapping={"url": "Scan"})
    assert spec.params == {"url": URL}


def test_only_a_workbook_that_may_have_a_password_is_said_to(read):
    with pytest.raises(BadInput, match="it has a password, or is in the old format"):
        read(bytes.fromhex("d0cf11e0a1b11ae1"), "a.xlsx")
    with pytest.raises(BadInput, match=r"\(ParseError: [^;]*; open it in a spreadsheet"):
        read(repacked(workbook(), ("</sheets>", "")), "a.xlsx")


def test_a_workbooks_own_columns_keep_their_types(read, tmp_path):
    row = ["a", 7, 0.5, True, datetime(2030, 1, 31), time(9, 30), timedelta(hours=30), "Open", "08"]

    def dress(sheet):
        sheet["B2"].number_format, sheet["C2"].number_format = "000", "0%"
        sheet["B2"].hyperlink = sheet["H2"].hyperlink = URL

    def cells(file):
        row = load_workbook(file).active[2]
        return [(c.value, c.number_format, c.hyperlink and c.hyperlink.target) for c in row]

    read(workbook([["url", *"bcdefghi"], row], dress), "a.xlsx", columns=["url"])
    fields = read.entries[0].fields
    write_workbook(tmp_path / "out.xlsx", [list(fields), list(fields.values())], set_aside=None)
    assert cells(tmp_path / "out.xlsx") == cells(tmp_path / "a.xlsx")
    assert json.dumps(fields).startswith('{"url": "a", "b": "007", "c": "0.5", "d": "true"')


def test_json_values_are_written_with_their_types(tmp_path):
    row = [True, -5, -1e-07, None, "-x", 10**15, float("inf"), ["é"], {"a": 1}]
    write_workbook(tmp_path / "out.xlsx", [row], set_aside=None)
    texts = ["1000000000000000", "Infinity", '["é"]', '{"a": 1}']
    assert [*load_workbook(tmp_path / "out.xlsx").active.values] == [(*row[:5], *texts)]
    write_csv(tmp_path / "out.csv", [row], ",")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["true", "-5", "-1e-07", "", "'-x", *texts]]


async def test_submit_creates_no_task_for_a_skipped_row(batch, serve, provider):
    await serve(provider, worker=False)
    batch.write("name,link", "x,a", "y,", "z,b")
    result = await batch.invoke("submit", "ocr", "--file", "rows.csv", "--map", "url=link")
    assert len(result.stdout.split()) == 2
    assert "3 rows: 2 created, 0 there already, 1 skipped." in result.stderr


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
