"""Prompt templates, and answers of a given form."""

import json

import pytest
from pydantic import BaseModel, Field, field_validator

from sluicegate import Config, ConfigError, InvalidTask, TaskSpec
from sluicegate.handlers.catalog import Catalog
from tests.handlers.presets.peer import ANTHROPIC, OPENAI, Peer, catalog_of, estimate
from tests.handlers.presets.protocols.chat import USED, completion, message
from tests.handlers.stub import load, submit

MODEL = {"defaults": {"model": "m"}}
LABEL = {"sentiment": ["good", "bad"], "topics": "list[str]"}
LABEL_SCHEMA = {
    "type": "object",
    "properties": {
        "sentiment": {"type": "string", "enum": ["good", "bad"]},
        "topics": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["sentiment", "topics"],
    "additionalProperties": False,
}
GOOD = {"sentiment": "good", "topics": ["price"]}


class Maker(BaseModel):
    name: str

    @field_validator("name")
    @classmethod
    def _known(cls, name):
        return {"acme": "Acme"}[name]


class Rating(BaseModel):
    stars: int = Field(ge=1, le=5)
    maker: Maker = Field(description="Who made it")
    note: str | None = None


def saying(data):
    return completion(content=json.dumps(data))


@pytest.mark.parametrize(
    ("template", "params", "text"),
    [
        ("{a}: {b}", {"a": "{b} {0} \\1", "b": 2}, "{b} {0} \\1: 2"),
        ('As {"x": {"y": 1}}, {{a}}: {Prix (€)}', {"Prix (€)": 5}, 'As {"x": {"y": 1}}, {a}: 5'),
        ("{model}, {n}, {file}", {"model": "T", "n": "a", "file": "b.pdf"}, "T, a, b.pdf"),
        ("Translate: {prompt}", {"prompt": "Hi"}, "Translate: Hi"),
        ("{a}", {"prompt": "My own", "a": "x"}, "My own"),
    ],
)
async def test_a_template_takes_the_parameters_which_are_then_not_sent(ask, template, params, text):
    more = {"Remarks": "private", "max_tokens": "9"}
    await ask(OPENAI, completion(content="a"), params | more, prompt=template, **MODEL)
    messages = [{"role": "user", "content": text}]
    assert ask.sent.body == {"model": "m", "messages": messages, "max_tokens": 9}


def test_a_template_is_filled_before_anything_is_paid_for():
    table = {"prompt": "{review}"}
    assert estimate(OPENAI, table, review="word " * 600)["input_tokens"] > 1000
    with pytest.raises(InvalidTask, match=r"needs a value for \{review\}"):
        estimate(OPENAI, table, text="a")


def test_a_tenant_may_set_a_templates_value_whatever_its_name():
    table = {
        "prompt": "{model}",
        "prices": {"usd": {"tokens": 1}},
        "tenants": {"params": ["model"]},
    }
    access = catalog_of(OPENAI, table).handlers["x"].tenant_access
    assert access.forbidden_param({"model": "T"}) is None
    assert access.forbidden_param({"prompt": "p"}) == "params.prompt"


async def test_output_is_asked_for_in_each_vendors_form(ask):
    assert (await ask(OPENAI, saying(GOOD), output=LABEL)).result.data == GOOD
    form = {"name": "output", "schema": LABEL_SCHEMA, "strict": True}
    assert ask.sent.body["response_format"] == {"type": "json_schema", "json_schema": form}

    effort = {"defaults": {"output_config": {"effort": "low"}}}
    answer = await ask(ANTHROPIC, message(json.dumps(GOOD)), output=LABEL, **effort)
    assert answer.result.data == GOOD
    form = {"type": "json_schema", "schema": LABEL_SCHEMA}
    assert ask.sent.body["output_config"] == {"effort": "low", "format": form}


@pytest.mark.parametrize(("mode", "form"), [("json", {"type": "json_object"}), ("prompt", None)])
async def test_a_server_that_takes_no_schema_gets_it_in_the_system_prompt(ask, mode, form):
    await ask(OPENAI, saying(GOOD), output=LABEL, output_mode=mode)
    system = ask.sent.body["messages"][0]["content"]
    assert system.startswith("Be brief.")
    assert system.endswith(json.dumps(LABEL_SCHEMA))
    assert ask.sent.body.get("response_format") == form


def test_deepseek_is_known_to_take_no_schema():
    table = {"preset": OPENAI, "base_url": "https://api.deepseek.com/v1"}
    assert load(table).inner.table.output_mode == "json"


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (GOOD | {"sentiment": "fine"}, "$.sentiment: 'fine' is not one of"),
        (GOOD | {"topics": [1]}, "$.topics[0]"),
        ({"sentiment": "good"}, "'topics' is a required"),
        (GOOD | {"more": 1}, "'more'"),
        (None, "not of type 'object'"),
    ],
)
async def test_an_answer_that_does_not_fit_fails_with_its_text_and_usage(ask, data, why):
    failed = await ask(OPENAI, saying(data), output=LABEL)
    assert (failed.code, failed.usage, failed.job_id) == ("invalid_output", USED, "j1")
    assert (failed.partial_result.text, failed.partial_result.data) == (json.dumps(data), None)
    assert why in failed.message


async def test_json_that_was_cut_off_is_truncated_and_not_worth_asking_again(ask):
    reply = completion("length", content='{"sent')
    assert (await ask(OPENAI, reply, output=LABEL, allow_truncated=True)).code == "truncated"


async def test_a_table_has_nested_optional_and_repeated_fields(ask):
    table = {"age": "int | None", "tags": [["a", "b"]], "lines": [{"sum": "float"}], "n": [1, 2]}
    data = {"age": None, "tags": ["b"], "lines": [{"sum": 1.5}], "n": 2}
    assert (await ask(OPENAI, saying(data), output=table)).result.data == data
    for wrong in ({"age": "1"}, {"tags": ["c"]}, {"lines": [{}]}, {"n": 3}):
        assert (await ask(OPENAI, saying(data | wrong), output=table)).code == "invalid_output"


async def test_a_model_checks_what_the_vendor_cannot(ask):
    data, output = {"stars": 5, "maker": {"name": "acme"}}, f"{__name__}:Rating"
    answer = await ask(OPENAI, saying(data), output=output)
    assert answer.result.data == {"stars": 5, "maker": {"name": "Acme"}, "note": None}
    form = ask.sent.body["response_format"]["json_schema"]
    assert (form["strict"], form["schema"]["required"]) == (True, ["stars", "maker", "note"])
    assert form["schema"]["properties"]["maker"] == {"$ref": "#/$defs/Maker"}
    assert form["schema"]["properties"]["stars"]["maximum"] == 5
    assert form["schema"]["$defs"]["Maker"]["additionalProperties"] is False

    failed = await ask(ANTHROPIC, message(json.dumps(data | {"stars": 6})), output=output)
    assert "stars: Input should be less than or equal to 5" in failed.message
    stars = ask.sent.body["output_config"]["format"]["schema"]["properties"]["stars"]
    assert "maximum" not in stars
    assert '"maximum": 5' in stars["description"]

    failed = await ask(OPENAI, saying(data | {"maker": {"name": "x"}}), output=Rating)
    assert (failed.code, "KeyError" in failed.message) == ("invalid_output", True)


async def test_a_schema_that_no_vendor_enforces_is_told_and_checked(ask, tmp_path):
    (path := tmp_path / "s.json").write_text('{"type": "array", "items": {"type": "integer"}}')
    assert (await ask(OPENAI, saying([1]), output=str(path))).result.data == [1]
    assert "response_format" not in ask.sent.body
    assert path.read_text() in ask.sent.body["messages"][0]["content"]
    assert (await ask(OPENAI, saying(["1"]), output=str(path))).code == "invalid_output"


@pytest.mark.parametrize(
    ("output", "schema", "complaint"),
    [
        ('{ a = "string" }', "", "a: unknown type 'string'"),
        ("{ a = [] }", "", "a: write a type"),
        ("{}", "", "at least one"),
        ('"json:loads"', "", "must name a pydantic model"),
        ('"other.json"', "", "cannot read"),
        ('"s.json"', "{", "not JSON"),
        ('"s.json"', '{"type": "text"}', "not a JSON Schema"),
        ('"s.json"', '{"items": {"$ref": "#/$defs/a"}}', "not within the schema"),
        ('"s.json"', '{"$ref": "other.json"}', "not within the schema"),
    ],
)
def test_a_wrong_output_is_refused_with_the_file(tmp_path, output, schema, complaint):
    (tmp_path / "s.json").write_text(schema)
    (file := tmp_path / "c.toml").write_text(
        f'[handlers.x]\npreset = "{OPENAI}"\noutput = {output}'
    )
    with pytest.raises(ConfigError, match=f"handlers.x.output: .*{complaint}"):
        Catalog(Config.load(file))


def test_a_task_cannot_ask_for_another_format():
    with pytest.raises(InvalidTask, match="`output` sets"):
        estimate(OPENAI, {"output": LABEL}, prompt="p", response_format={"type": "text"})


@pytest.mark.parametrize(
    ("table", "reasks"), [({}, 0), ({"output": LABEL}, 2), ({"output": LABEL, "reasks": 0}, 0)]
)
def test_a_handler_with_an_output_may_ask_twice_more(table, reasks):
    assert load({"preset": OPENAI, **table}).reasks == reasks


async def test_a_file_goes_with_a_template(serve, ctx, tmp_path):
    (tmp_path / "scan.pdf").write_bytes(b"%PDF-")
    peer = Peer(OPENAI, serve)
    table = peer.table | MODEL | {"prompt": "Find {what}"}
    catalog = Catalog(Config(handlers={"x": table}, files=tmp_path))
    spec = TaskSpec(handler="x", params={"what": "the sum", "file": "scan.pdf"})
    await submit(catalog.handlers["x"], catalog.check(catalog.attach(spec)).params, ctx)
    file, text = peer.api.requests[0].body["messages"][0]["content"]
    assert (file["file"]["filename"], text["text"]) == ("scan.pdf", "Find the sum")
