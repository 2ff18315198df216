import json
import os
import tracemalloc
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sluicegate import BadInput
from sluicegate.batch.input.reading import MAX_FILE
from sluicegate.batch.input.rows import MAX_ROW
from sluicegate.batch.input.taskfile import TaskFile
from sluicegate.handlers.prompts import Prompt

CLEAN = 'id,tenant,code,note\n007,t1,0042,"a, b"\n8,,1e3,"Zoë\nsays ""hi"""\n'


def test_options_are_taken_out_and_values_stay_as_typed(read):
    first, second = read(CLEAN)
    assert (first.id, first.tenant, first.params) == ("007", "t1", {"code": "0042", "note": "a, b"})
    assert (second.tenant, second.params) == (None, {"code": "1e3", "note": 'Zoë\nsays "hi"'})


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"a{separator} b", "a, b")


SAVED = {
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big end first": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "pandas' row numbers": "," + CLEAN.replace("\n007", "\n0,007").replace("\n8,", "\n1,8,"),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "spaces after commas": separated(", "),
    "blank rows": "\n" + CLEAN.replace("\n8,", "\n\n  \n,,,\n8,") + ",,,\n\n",
    "title": "Invoices of May\n" + CLEAN,
    "padded title": "Invoices,,,\nExported,today,,\n,,,\n" + CLEAN,
    "title with another separator": "Invoices, May, 2030\n\n" + separated(";"),
    "sep line": "sep=;\n" + separated(";"),
    "header case and spaces": CLEAN.replace("id,tenant", " ID ,Tenant "),
    "empty last column": 'id,tenant,code,note,\n007,t1,0042,"a, b",\n' + CLEAN.split("\n", 2)[2],
    "repeated header": CLEAN.replace("\n8,", "\n\ufeffid,tenant,code,note\n8,"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_give_the_same_tasks(read, content):
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize(
    "content",
    [
        "Films\n\nprompt,seed\nfox,1\n",
        "Films,\nprompt,seed\nfox,1\n",
        "# Source: studio\nprompt;seed\nfox;1\n",
    ],
)
def test_a_title_is_skipped_and_reported_even_if_no_column_is_known(read, content):
    assert [spec.params for spec in read(content)] == [{"prompt": "fox", "seed": "1"}]
    assert "Skipping line 1" in read.notes[0]


def test_one_column_keeps_cells_that_hold_other_separators(read):
    specs = read('prompt\n\nA fox; red\n"a dog, running"\na cat\n')
    assert [spec.params["prompt"] for spec in specs] == ["A fox; red", "a dog, running", "a cat"]


@pytest.mark.parametrize("remark", ["sep=,", "# Exported: today"])
def test_a_remark_is_not_the_header_of_one_column(read, remark):
    assert read(f"{remark}\nurl\na\n") == read("url\na\n")


def test_a_handlers_parameters_are_known_headers(read):
    [spec] = read("Scans\nURL,Page Count\nhttps://a.example/1,3\n", handler="typed")
    assert spec.params == {"url": "https://a.example/1", "page_count": "3"}


def test_json_lines_and_arrays_give_the_same_tasks(read):
    rows = [
        {"id": 17, "priority": 5, "delay": "2m", "tenant": None, "url": "u", "pages": [1, 2]},
        {"account": "main", "timeout": 60, "params": {"id": "the provider's"}, "note": "x"},
    ]
    first, second = specs = read("\n\n".join(map(json.dumps, rows)), "rows.jsonl")
    assert (first.id, first.priority, first.delay) == ("17", 5, 120)
    assert first.params == {"url": "u", "pages": [1, 2]}
    assert (second.account, second.timeout) == ("main", 60)
    assert second.params == {"id": "the provider's"}
    assert read.notes == ["Not sent, as they are outside `params`: note"]
    assert read(json.dumps(rows), "rows.json") == specs
    assert read("\ufeff\n" + json.dumps(rows, indent=2), "no-extension") == specs


def test_a_params_cell_holds_json(read):
    assert read('id,params\n1,"{""n"": 2}"\n')[0].params == {"n": 2}


def test_derived_ids_follow_content_and_occurrence(read):
    def ids(content, **options):
        return [spec.id for spec in read(content, **options)]

    a, b, a_again = ids("url\na\nb\na\n")
    assert len({a, b, a_again}) == 3
    assert ids("priority,url\n1,b\n2,c\n3,a\n")[::2] == [b, a]
    assert a not in ids("url\na\n", defaults={"tenant": "t2"}) + ids("url\na\n", handler="typed")
    # If this changes, files that users submit again are billed again.
    assert a == "b99f8de24f612b1c70889ca9-1"


def test_a_rows_options_win_over_the_command_lines(read):
    defaults = {"tenant": "t0", "priority": 3, "at": datetime.now(UTC), "timeout": None}
    own, bare = read("tenant,priority,delay,url\nt1,0,5s,a\n,,,b\n", defaults=defaults)
    assert (own.tenant, own.priority, own.delay, own.at) == ("t1", 0, 5, None)
    assert (bare.tenant, bare.priority, bare.at) == ("t0", 3, defaults["at"])


def test_columns_pick_the_parameters_and_constants_add_to_them(read):
    [spec] = read("Image URL,Customer\nu,Ada\n", columns=["image_url"], constants={"model": "x"})
    assert spec.params == {"image_url": "u", "model": "x"}
    with pytest.raises(BadInput, match=r"unknown column 'ulr'.*'url'"):
        read("url,customer\nu,Ada\n", columns=["ulr"])


def test_another_encoding_must_be_named(read):
    content = ("name\n" + ("x" * 99 + "\n") * 200 + "Zoë\n").encode("cp1252")
    with pytest.raises(BadInput, match=r"line 202 is not utf-8.*--encoding"):
        read(content)
    assert read(content, encoding="cp1252")[-1].params == {"name": "Zoë"}
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == read(CLEAN)
    with pytest.raises(BadInput, match="'klingon' is not a text encoding"):
        read(CLEAN, encoding="klingon")


REFUSED = [
    ("a.csv", "", "there are no rows"),
    ("a.csv", "id,url\n", "there are no rows"),
    ("a.xlsx", "PK", "cannot be read as a workbook"),
    ("a.ods", "PK", "save it as .xlsx or CSV"),
    ("a.csv", "```csv\nurl\na\n```\n", "line 1: delete the ```"),
    ("a.csv", "id,url\n1,a\n2,b,c\n", r"line 3 \('2, b, c'\) has 3 cells.*quote"),
    ("a.csv", "id,url\n1,a\n2 rows\n", "line 3 .* has 1 cell"),
    ("a.csv", "id,url,\n1,a,b\n", "line 2: 'b' is in column 3, which has no name"),
    ("a.csv", 'id,url\n1,"a\n2,b\n', "line 2: a quoted cell does not end"),
    ("a.csv", "id,url,ID\n1,a,2\n", "two columns are named 'ID'"),
    ("a.csv", "id,url\n1,a\n1,b\n", "line 3: the id '1' is on line 2 too"),
    ("a.csv", "id,url\n1,\n2,\n", "every row would be skipped: the column 'url' is empty"),
    ("a.csv", "name,pages\na,1\nTotal,1\n", "line 3 .* totals"),
    ("a.csv", ",name,pages\n,a,1\n,Total,1\n", "line 3 .* totals"),
    ("a.csv", ",name,pages\n0,a,1\n1,Total,1\n", "line 3 .* totals"),
    ("a.csv", "https://a.example/1\nhttps://a.example/2\n", "add a first row that names"),
    ("a.csv", "prompt\na fox, red\na dog, running\n", "cannot tell whether the header is line 1"),
    ("a.csv", "Films\n\nprompt\na fox\n", "cannot tell whether the header is line 1"),
    ("a.csv", "a red fox\na dog asleep\ncats\n", "line 1 .* looks like data.*--no-header"),
    ("a.csv", "一只狐狸在雪地里奔跑\n一只小狗在草地上睡觉\n", "looks like data"),
    ("a.csv", "a fox,1\na dog,2\n", "looks like data"),
    ("a.csv", "a.pdf\nb.pdf\n", "looks like data"),
    ("a.csv", "prompt,length\n-,(s)\nfox,2\n", "line 2 .* units"),
    ("a.csv", ",Title\na,b\n1,2\n", "'a' is in column 1, which has no name"),
    ("a.csv", "PK\3\4", "must end in .xlsx"),
    ("a.csv", "url;priority\na;1.000\n", "line 2: priority: '1.000' is ambiguous"),
    ("a.csv", "url;delay\na;1,500\n", "line 2: delay: '1,500' is ambiguous"),
    ("a.json", '{"tasks": [{"url": "a"}, {"url": "b"}]}', "the rows inside 'tasks'"),
    ("a.json", '{"url": {"0": "a", "1": "b"}, "n": {"0": 1, "1": 2}}', "by columns"),
    ("a.json", '{"url": ["a", "b"], "n": [1, 2]}', "by columns"),
    ("a.json", '{"columns": ["url"], "index": [0], "data": [["a"]]}', "inside 'data'"),
    ("a.json", '{"tasks": [' + '{"a": 1},' * MAX_ROW, "If it holds all the rows"),
    ("a.jsonl", '{"a": "\\ud83d!"}', "not valid Unicode"),
    ("a.jsonl", '{"a": ' + "1" * 5000 + "}", "thousands of digits"),
    ("a.jsonl", '{"a": 1e999}', "too large"),
    ("a.csv", "a,b;c\n1,2;3\n", "may be separated by ',' or by ';'"),
    ("a.csv", "priority,url\nhigh,a\n1,b\nlow,c\n", "line 2: priority.*'high'.*line 4: .*'low'"),
    ("a.csv", "delay,url\nsoon,a\n", "line 2: delay: 'soon' is not a duration"),
    ("a.csv", "url\n" + "x" * 300_000, "line 2: .*256 KiB"),
    ("a.csv", "url\n" + "x" * 2 * MAX_ROW, "line 2: the row is over the limit"),
    ("a.csv", 'url\n"' + "xxxxxxx\n" * MAX_ROW, "line 2: the row is over the limit"),
    ("a.jsonl", '{}\n{"a": "' + "x" * 4 * MAX_ROW, "line 2: the row is over the limit"),
    ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: not valid JSON"),
    ("a.jsonl", '{"a": 1}\n"a"\n', "line 2: a row must be a JSON object"),
    ("a.jsonl", '{"a": NaN}', "line 1: .*NaN must be null"),
    ("a.jsonl", '{"a": {"b": [NaN]}}', "line 1: the column 'a' .*NaN must be null"),
    ("a.jsonl", '{"id": 1, "ID": 2}', "two fields mean 'id'"),
    ("a.json", '[{"a": 1},\n{"a": 2},\n]', "item 3 .*a comma too many"),
    ("a.csv", 'params\n"{""n"": NaN}"', "params: not valid JSON: .*NaN must be null"),
    ("a.jsonl", '{"a": 1, "a": 2}', "'a' comes twice"),
    ("a.jsonl", '{"a": ' + "[" * 100_000, "nested too deeply"),
    ("a.jsonl", '{"params": [1]}', "params: must be a JSON object"),
    ("a.jsonl", '{"priority": true}', "priority: cannot be true"),
    ("a.json", '[{"a": 1},\n{"a": 2}', "line 2: not valid JSON: the array has no closing"),
    ("a.json", '[{"a": 1}]\n[{"a": 2}]', "line 2: there is more after the end"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[m for *_, m in REFUSED])
def test_a_bad_file_is_refused_with_the_row_and_the_cause(read, name, content, message):
    with pytest.raises(BadInput, match=f"{name}: .*{message}"):
        read(content, name)


def test_rows_are_checked_against_the_handlers_model(read):
    with pytest.raises(BadInput, match=r"line 3: .*page_count"):
        read("url,page_count\na,1\nb,many\n", handler="typed")


def test_an_array_on_one_line_is_never_in_memory_whole(read, tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([{"n": n, "text": "x" * 100_000} for n in range(300)]))
    tracemalloc.start()
    try:
        source = TaskFile(path, "plain", read.catalog, print)
        numbers = [entry.spec.params["n"] for entry in source]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert numbers == list(range(300))
    assert peak < path.stat().st_size / 2


def params(specs):
    return [spec.params for spec in specs]


def test_decimal_commas_do_not_make_the_header_a_title(read):
    rows = "nom;montant;url\nA;3,5;https://f.example/1\nB;4,5;https://f.example/2\n"
    assert params(read(rows))[0] == {"nom": "A", "montant": "3,5", "url": "https://f.example/1"}
    assert len(read(rows)) == 2


def test_a_file_without_a_header_is_read_as_told(read):
    told = {"no_header": True, "columns": ["prompt"]}
    assert params(read("a fox, red\na dog, wet\n", **told)) == [
        {"prompt": "a fox, red"},
        {"prompt": "a dog, wet"},
    ]
    [spec] = read("7;x;a fox, red\n", no_header=True, columns=["id", "", "prompt"])
    assert (spec.id, spec.params) == ("7", {"prompt": "a fox, red"})


def test_a_header_that_could_be_a_row_is_shown(read):
    assert len(read("fox\ndog\ncat\n")) == 2
    assert read.notes == ["Taking line 1 ('fox') for the header."]


def test_a_batch_of_release_0_1_keeps_a_header_that_looks_like_data(read):
    assert params(read("My prompt\na fox\n", legacy=True)) == [{"My prompt": "a fox"}]


def test_a_batch_of_release_0_1_keeps_cells_whose_correction_would_be_paid_for(read, tmp_path):
    (tmp_path / "a.pdf").write_text("%PDF")
    specs = read("url;page_count\na.pdf;2\nb;1.000\n", handler="typed", legacy=True)
    assert [list(each.values()) for each in params(specs)] == [["a.pdf", "2"], ["b", "1.000"]]


def test_a_named_separator_settles_a_tie(read):
    assert params(read("a,b;c\n1,2;3\n", separator=";")) == [{"a,b": "1,2", "c": "3"}]


@pytest.mark.parametrize("options", [{}, {"columns": ["url"]}])
def test_pandas_row_numbers_are_not_sent(read, options):
    assert params(read(",url\n0,a\n1,b\n", **options)) == [{"url": "a"}, {"url": "b"}]


def test_quotes_between_tabs_may_be_text_or_quoting(read):
    rows = 'prompt\tseed\n"Hello" she said\t1\n"two\nlines"\t2\n'
    assert [p["prompt"] for p in params(read(rows, "a.tsv"))] == ['"Hello" she said', "two\nlines"]


def test_a_point_is_ambiguous_only_in_a_number_of_a_file_without_commas(read):
    with pytest.raises(BadInput, match=r"page_count: '1\.000' is ambiguous.*1000"):
        read("url;page_count\na;1.000\n", handler="typed")
    assert params(read("url;page_count\n1.000;1.0\n", handler="typed"))[0]["url"] == "1.000"


CUSTOMERS = "ID,Account,Tenant,Priority,Lien\n1,A-17,Mr Smith,high,u\n"


def test_columns_that_were_not_named_are_no_options(read):
    [spec] = read(CUSTOMERS, columns=["lien"])
    assert (spec.tenant, spec.account, spec.priority, spec.params) == (None, None, 0, {"lien": "u"})
    assert read.notes[-1].endswith("ID, Tenant, Account, Priority")
    [spec] = read(CUSTOMERS, columns=["id"], mapping={"url": "lien", "tenant": "Account"})
    assert (spec.id, spec.tenant, spec.account, spec.params) == ("1", "A-17", None, {"url": "u"})


def test_a_mapped_column_can_go_into_an_object(read):
    [spec] = read("Texte\nfox\n", mapping={"input.prompt": "Texte"}, constants={"input": {"n": 1}})
    assert spec.params == {"input": {"n": 1, "prompt": "fox"}}


def test_one_mistake_in_many_rows_is_told_once(read):
    with pytest.raises(BadInput) as refusal:
        read("link\n" + "a\n" * 9, handler="typed")
    assert str(refusal.value).endswith("line 5, line 6: params.url: Field required")
    with pytest.raises(BadInput) as refusal:
        read("Lien,Nom\n" + "a,b\n" * 9, mapping={"url": "Adresse"})
    assert str(refusal.value).endswith(
        "rows.csv: --map: unknown column 'Adresse'; the choices are 'Lien', 'Nom'"
    )


def test_one_object_is_a_row_unless_it_looks_like_a_table(read):
    assert params(read('{"url": "a",\n "pages": [1]}', "a.json")) == [{"url": "a", "pages": [1]}]
    chat = {"messages": [{"role": "user"}]}
    assert params(read(json.dumps(chat), "a.jsonl")) == params(read(json.dumps([chat]), "a.json"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.text(), max_size=3) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.fixed_dictionaries({"v": VALUES}), min_size=1, max_size=3), st.booleans())
def test_json_is_read_as_the_standard_library_reads_it(read, rows, escaped):
    text = json.dumps(rows, ensure_ascii=escaped, indent=1 if escaped else None)
    assert json.dumps(params(read(text, "a.json"))) == json.dumps(rows)


def test_the_name_of_a_local_file_is_not_sent_in_its_place(read, tmp_path):
    (tmp_path / "a.pdf").write_text("%PDF")
    with pytest.raises(BadInput, match=r"line 2: .*names a local file"):
        read("url\na.pdf\n")
    assert len(read("url,name\nhttps://f.example/1,a.pdf\n")) == 1


def test_a_file_over_the_limit_is_refused_unread(read, tmp_path):
    (path := tmp_path / "huge.csv").touch()
    os.truncate(path, MAX_FILE + 1)
    with pytest.raises(BadInput, match="over the limit of 2 GiB"):
        list(TaskFile(path, "plain", read.catalog, print))


def reasons(read):
    return [entry.skipped for entry in read.entries]


SURVEY = "id,Product,Review\n1,Lamp,Dim\n2,Desk,\n3,Rug,Soft\n4,Bed, \n"


@pytest.mark.parametrize(
    "options",
    [
        {"handler": "rate"},
        {"handler": "chat", "prompt": Prompt("{review}")},
        {"handler": "chat", "mapping": {"id": "id", "prompt": "Review"}},
        {"handler": "chat", "mapping": {"id": "id", "prompt": "Review", "system": "Product"}},
    ],
)
def test_a_row_with_a_blank_where_its_text_belongs_is_skipped(read, options):
    assert [spec.id for spec in read(SURVEY, **options)] == ["1", "3"]
    assert read.notes == ["Skipping 2 rows (line 3, line 5): the column 'Review' is empty."]
    sent, blank, *_ = read.entries
    assert blank.fields == {"id": "2", "Product": "Desk", "Review": ""}
    assert (blank.task["id"], blank.estimate, blank.task.keys()) == ("2", {}, sent.task.keys())


def test_skipped_rows_have_ids_of_their_own_and_change_no_other(read):
    told = {"mapping": {"url": "link"}}
    assert read("name,link\nx,\ny,a\nz,\n", **told) == read("name,link\ny,a\n", **told)
    read("name,link\nx,\ny,a\nz,\n", **told)
    assert len({entry.task["id"] for entry in read.entries}) == 3


def test_a_blank_excuses_no_other_mistake(read):
    assert len(read("url,page_count\na,\n,2\n", handler="typed")) == 1
    assert reasons(read) == [None, "the column 'url' is empty"]
    with pytest.raises(BadInput, match=r"line 2: params\.seed"):
        read("prompt,file,seed\nfox,,many\n", handler="chat")
    for content in ("product,reveiw\nLamp,Dim\n", '{"product": "Lamp", "reveiw": "Dim"}'):
        with pytest.raises(BadInput, match=r"\{review\}: unknown column 'review'.*'reveiw'"):
            read(content, "rows", "rate")


def test_in_json_null_and_a_missing_field_are_blank(read):
    rows = [{"review": "Dim"}, {"review": None}, {}, {"review": " "}]
    assert len(read(json.dumps(rows), "a.json", "chat", prompt=Prompt("Rate {review}"))) == 1
    assert reasons(read) == [None, *["the column 'review' is empty"] * 3]


def test_braces_in_a_constant_are_not_sent_unsaid(read):
    with pytest.raises(BadInput, match=r"--set prompt: \{product\} names a column.*--prompt"):
        read(SURVEY, handler="chat", constants={"prompt": "Rate {product}: {review}"})
    with pytest.raises(BadInput, match=r"--set messages: \{review\}"):
        read(SURVEY, handler="chat", constants={"messages": [{"content": "{review}"}]})
    read("prompt\nfox\n", constants={"style": "like {prompt}", "form": '{"a": 1} {other}'})
    assert read.notes[1:] == ["{prompt} in `style` is sent as it is written, and is not filled in."]


def test_columns_that_a_model_would_not_read_are_named(read):
    rows = "Prompt,Remarks,seed,stop\nfox,call Ada,1,.\n"
    read(rows, handler="chat")
    [note] = read.notes
    assert note.startswith("Sent as fields of the request, which the model does not read: Remarks.")
    read(rows, handler="chat", mapping={"prompt": "Prompt", "user": "Remarks"})
    assert read.notes == []


UNUSED = {
    "two of one name": ("a.csv", "Note,product,review,Note\nx,Lamp,Dim,y\n"),
    "no name": ("a.csv", "product,review,\nLamp,Dim,x\n"),
    "a footer": ("a.csv", "scan,product,review\na.pdf,Lamp,Dim\n\nBy Ada,,\n"),
    "totals": ("a.csv", "name,product,review\na,Lamp,Dim\nTotal,1,1\n"),
    "units": ("a.csv", "product,review,size\n,,(cm)\nLamp,Dim,3\n"),
    "odd JSON": (
        "a.jsonl",
        '{"product": "Lamp", "review": "Dim", "a": NaN, "b": [1e999], "c": "\\ud83d", "d": 1,'
        f' "d": 2, "e": "{"1" * 5000}", "Seed": 1, "seed": 2}}',
    ),
}


@pytest.mark.parametrize(("name", "content"), UNUSED.values(), ids=UNUSED)
def test_what_is_in_an_unused_column_refuses_no_file(read, name, content):
    assert params(read(content, name, "rate")) == [{"product": "Lamp", "review": "Dim"}]
    json.dumps([entry.fields for entry in read.entries], allow_nan=False)


def test_two_unused_columns_of_one_name_both_pass_through(read):
    read("Note,url,Note\nx,a,y\n", columns=["url"])
    assert read.entries[0].fields == {"Note": "x", "url": "a", "Note (column 3)": "y"}


def from_memory(read, records, handler="plain", **options):
    return list(TaskFile(None, handler, read.catalog, print, records=records, **options))


def test_rows_in_memory_give_the_tasks_that_json_gives(read):
    record = {"id": 7.0, "on": date(2030, 1, 31), "sum": Decimal("1.50"), "all": (1, Decimal(2))}
    [entry] = from_memory(read, [record | {"none": None, "nan": float("nan")}])
    read('[{"id": 7, "on": "2030-01-31", "sum": 1.5, "all": [1, 2]}]', "a.json")
    assert entry == read.entries[0]._replace(fields={})


def test_rows_in_memory_each_give_an_entry_whatever_their_other_fields_hold(read):
    records = [{"product": "Lamp", "review": text, 0: object()} for text in ("Dim", float("nan"))]
    sent, blank = from_memory(read, iter(records), "rate")
    assert sent.task["params"] == {"product": "Lamp", "review": "Dim"}
    assert blank.skipped == "the column 'review' is empty"
    with pytest.raises(BadInput, match=r"^row 2: the column 'review' .* not JSON \(bytes\)"):
        from_memory(read, [records[0], {"product": "Rug", "review": b"Soft"}], "rate")


def test_a_heading_in_braces_is_filled_in_or_refused(read):
    rows = "Customer's review,Q1: Comments\nfine,late\n"
    [spec] = read(rows, handler="chat", prompt=Prompt("""{Customer's review} as {"a": 1}"""))
    assert spec.params["prompt"] == 'fine as {"a": 1}'
    with pytest.raises(BadInput, match=r"\{Q1: Comments\} names a column.*--map text='Q1: Co"):
        read(rows, handler="chat", prompt=Prompt("{Customer's review} {Q1: Comments}"))
    [spec] = read(rows, handler="chat", prompt=Prompt("{text}"), mapping={"text": "Q1: Comments"})
    assert spec.params["prompt"] == "late"


def test_rows_without_a_header_are_not_split_by_a_guess(read):
    rows, told = "Lamp\tCheap, dim\nDesk\tSolid, big\n", {"no_header": True, "columns": ["a", "b"]}
    with pytest.raises(BadInput, match=r"line 1 .* say which with --separator"):
        read(rows, **told)
    assert read(rows, separator="\t", **told)[0].params == {"a": "Lamp", "b": "Cheap, dim"}


def test_an_empty_text_in_json_is_skipped_like_an_empty_cell(read):
    rows = [{"product": "Lamp", "review": review} for review in ("dim", "", " ", 0)]
    assert len(read(json.dumps(rows), "a.json", "rate")) == 2
    assert reasons(read) == [None, *["the column 'review' is empty"] * 2, None]


def test_a_value_that_equals_its_only_heading_keeps_its_line(read):
    assert len(read("word\ncat\nword\ndog\n")) == 2
    assert reasons(read) == [None, "it repeats the header", None]


def test_a_file_that_says_it_is_utf_8_is_read_so(read):
    assert read("\ufeff" + CLEAN, encoding="cp1252") == read(CLEAN)


def test_columns_beside_a_template_that_become_options_are_named(read):
    advice = "add --columns 'id,product,review'"
    with pytest.raises(BadInput, match=f"priority: .*options of the tasks: Priority.*{advice}"):
        read("id,product,review,Priority\n1,a,b,High\n", handler="rate")
    rows = "id,product,review,Delay\n1,a,b,3 days\n"
    read(rows, handler="rate")
    assert read.notes[0].endswith(advice)
    assert read(rows, handler="rate", columns=["id", "product", "review"])[0].delay is None
