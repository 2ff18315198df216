"""Templates over the columns of a task file."""

from pathlib import Path

import pytest

from tests.support import write_config

ROWS = "id,Product name,review,model,Remarks\n7,Lamp,Too {dim},T1,private\n"


@pytest.fixture
def dry_run(cli):
    def run(*options, **table):
        handlers = {
            "label": {"preset": "openai-chat", "defaults": {"model": "m"}, **table},
            "ocr": {"preset": "mineru"},
        }
        write_config(Path("sluicegate.toml"), {"handlers": handlers}, "q")
        Path("in.csv").write_text(ROWS)
        return cli("run", *options, "--file", "in.csv", "--out", "out.csv", "--dry-run", "--json")

    return run


@pytest.mark.parametrize("table", [{}, {"prompt": "Another {text}"}])
async def test_the_commands_prompt_is_filled_in_and_is_all_that_is_sent(dry_run, table):
    template = "{id}, {shop}: rate {product_name} {model}: {review}"
    outcome = await dry_run("label", "--prompt", template, "--set", "shop=S", **table)
    assert outcome.json["first"] == [{"params": {"prompt": "7, S: rate Lamp T1: Too {dim}"}}]


async def test_a_handlers_template_takes_only_its_columns(dry_run):
    outcome = await dry_run("label", "--map", "text=review", prompt="{Product name}: {text}")
    assert outcome.json["first"] == [{"params": {"Product name": "Lamp", "text": "Too {dim}"}}]
    outcome = await dry_run("label", prompt="{review}")
    assert outcome.json["first"] == [{"params": {"review": "Too {dim}"}}]


@pytest.mark.parametrize(
    ("handler", "complaint"), [("label", "needs a value for {stars}"), ("ocr", "takes no prompt")]
)
async def test_a_prompt_that_cannot_be_filled_or_sent_is_refused(dry_run, handler, complaint):
    outcome = await dry_run(handler, "--prompt", "{review} {stars}")
    assert (outcome.status, complaint in outcome.err) == (2, True)


async def test_a_price_that_the_estimate_leaves_out_is_named(dry_run):
    prices = {"usd": {"tokens": 1, "searches": 1}}
    outcome = await dry_run("label", prompt="{review}", units=["searches"], prices=prices)
    assert "usd leaves out searches" in outcome.err
