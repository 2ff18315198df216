"""A handler's `tenants` key: which names it takes, and what they allow."""

from typing import ClassVar

import pytest
from pydantic import AliasPath, BaseModel, Field

from sluicegate import Config, ConfigError, Handler, Succeeded
from sluicegate.handlers import Catalog


class Page(BaseModel):
    number: int = Field(1, alias="no")
    dpi: int = 100


class Scan(BaseModel):
    source_url: str = Field("", alias="sourceUrl")
    pages: list[Page] | None = None
    extras: dict[str, str] = {}
    engine: str = Field("cheap", validation_alias=AliasPath("extras", "engine"))


class Scanner(Handler[Scan]):
    key = "h"
    tenants: ClassVar = {"params": ["source_url", "pages.no"], "results": ["pages.text"]}

    async def submit(self, params, ctx):
        return Succeeded({})


CHAT = {"preset": "openai-chat"}
PLAIN = {"base_url": "https://api.example", "call": {"path": "/a", "result": "body.text"}}
WITH_BODY = PLAIN | {"call": PLAIN["call"] | {"body": {"text": "{prompt}"}}}


def catalog(table, **others):
    in_python = [] if table.keys() - {"tenants"} else [Scanner()]
    return Catalog(Config.parse({"handlers": {"h": table, **others}}), in_python)


@pytest.mark.parametrize(
    ("table", "tenants", "words"),
    [
        ({}, {"params": ["source"]}, "tenants.params: unknown parameter 'source'"),
        ({}, {"params": ["pages.size"]}, "unknown parameter 'size'"),
        ({}, {"params": ["sourceUrl.host"]}, "has no keys"),
        ({}, {"params": ["extras"]}, "sets several fields"),
        ({}, {"params": ["pages."]}, "tenants.params.0"),
        ({}, {"param": []}, "tenants.param: unknown key"),
        (CHAT, {"params": ["prompt.text"]}, "has no keys"),
        (CHAT, {"results": ["raw.id"]}, "provider's own reply"),
        (CHAT | {"prices": {"usd": {"tokens": 1}}}, {"params": ["model"]}, "of one model"),
        ({"preset": "fal"}, {"params": ["model"]}, "any path"),
        ({"preset": "datalab"}, {"params": ["prompt"]}, "unknown parameter 'prompt'"),
        ({"preset": "datalab"}, {"params": ["options"]}, "list each option"),
        ({"preset": "datalab"}, {"params": ["options.callback_url"]}, "would replace"),
        ({"preset": "assemblyai"}, {}, "tenants.results: list the fields"),
        (PLAIN | {"call": {"path": "/a"}}, {}, "provider's whole reply"),
        (PLAIN, {"params": ["idempotency_key"]}, "would replace"),
        (WITH_BODY, {"params": ["promt"]}, "nearest known parameter is 'prompt'"),
    ],
)
def test_a_wrong_or_unsafe_name_is_a_configuration_error(table, tenants, words):
    with pytest.raises(ConfigError, match=r"^handlers\.h") as caught:
        catalog(table | {"tenants": tenants})
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("params", "forbidden"),
    [
        (None, None),
        ({"source_url": "a"}, None),
        ({"sourceUrl": "a", "pages": [{"no": 1}, {"number": 2}]}, None),
        ({"engine": "dearest"}, "params.engine"),
        ({"extras": {"engine": "dearest"}}, "params.extras"),
        ({"pages": [{"no": 1}, {"dpi": 9600}]}, "params.pages.dpi"),
        ({"pages": '[{"dpi": 9600}]'}, "params.pages"),
        ({"pages.no": 1}, "params.pages.no"),
        ("text", "params"),
    ],
)
def test_only_the_listed_parameters_may_be_set_under_any_spelling(params, forbidden):
    [access] = catalog({}).tenant_access("h")
    assert access.forbidden_param(params) == forbidden


def test_a_result_keeps_the_listed_fields_and_never_raw():
    result = {"pages": [{"text": "a", "job": "j"}], "raw": {"id": "j"}}
    [listed] = catalog({}).tenant_access("h")
    [whole] = catalog({"tenants": {}}).tenant_access("h")

    assert listed.visible_result(result) == {"pages": [{"text": "a"}]}
    assert listed.visible_result("a text has no fields") is None
    assert whole.visible_result([result]) == [{"pages": result["pages"]}]
    assert whole.visible_result("text") == "text"


def test_a_table_can_close_a_python_handler():
    assert catalog({"tenants": False}).tenant_access("h") == []


def test_a_fallback_has_the_limits_of_the_open_handlers_that_lead_to_it():
    both = catalog(
        PLAIN | {"tenants": {}, "fallback": ["second"]},
        second=PLAIN | {"fallback": ["third"]},
        third=PLAIN | {"fallback": ["second"]},
        apart=PLAIN | {"fallback": ["h"]},
    )
    assert both.tenant_access("third") == both.tenant_access("h") != []
    assert both.tenant_access("apart") == both.tenant_access("removed") == []
