"""The real boto3 against a stand-in for Textract on loopback."""

import json
import os
import re
import tomllib
from pathlib import Path

import pytest
from botocore.exceptions import ClientError

from examples.textract import textract
from examples.textract.textract import Document, Textract
from sluicegate import AccountRejected, Context, Job, Throttled
from tests.handlers.stub import Answer, Stub

DOCUMENT = Document(bucket="scans", key="report.pdf")
CTX = Context(task_id="t1", idempotency_key="run/1", http=None)
BLOCKS = {
    None: ([("PAGE", 1, None), ("LINE", 1, "Invoice"), ("WORD", 1, "Invoice")], "second"),
    "second": ([("LINE", 1, "4217"), ("PAGE", 2, None)], "third"),
    "third": ([("PAGE", 3, None), ("LINE", 3, "Total")], None),
}


def error(name, status=400):
    return Answer({"__type": name, "message": "as told"}, status)


class StandIn:
    """`instead` holds answers that replace the next ones, after the request has had its effect."""

    def __init__(self):
        self.jobs = {}
        self.calls = []
        self.instead = []

    def __call__(self, request):
        operation, body = request.headers["X-Amz-Target"], json.loads(request.content)
        self.calls.append((operation.removeprefix("Textract."), body))
        answer = self.start(body) if "Start" in operation else self.get(body)
        return self.instead.pop(0) if self.instead else answer

    def start(self, body):
        if not re.fullmatch(r"[\w-]{1,64}", body["ClientRequestToken"]):
            return error("InvalidParameterException")
        return {"JobId": self.jobs.setdefault(body["ClientRequestToken"], f"j{len(self.jobs)}")}

    def get(self, body):
        if body["JobId"] not in self.jobs.values():
            return error("InvalidJobIdException")
        blocks, token = BLOCKS[body.get("NextToken")]
        return {
            "JobStatus": "SUCCEEDED",
            "DocumentMetadata": {"Pages": 3},
            "Blocks": [{"BlockType": t, "Page": page, "Text": text} for t, page, text in blocks],
            "NextToken": token,
        }


@pytest.fixture
def aws(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    stand_in = StandIn()
    with Stub({"POST /": stand_in}) as server:
        for name, value in {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "planted",
            "AWS_SECRET_ACCESS_KEY": "planted",
            "AWS_CONFIG_FILE": tmp_path / "none",
            "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, str(value))
        yield stand_in


async def test_a_lost_reply_costs_one_job_and_every_page_is_read(aws, deploy, monkeypatch):
    directory = Path(textract.__file__).parent
    monkeypatch.syspath_prepend(directory)
    config = tomllib.loads((directory / "sluicegate.toml").read_text())
    client = await deploy(config | {"handlers": {"textract": {"poll_interval": "100ms"}}})
    aws.instead = [error("InternalServerError", 500)]

    record = await (await client.submit("textract", DOCUMENT.model_dump())).wait()

    assert record.result == {"pages": ["Invoice\n4217", "", "Total"], "warnings": []}
    first, second = [body for name, body in aws.calls if name == "StartDocumentTextDetection"]
    assert first == second
    assert first["DocumentLocation"] == {"S3Object": {"Bucket": "scans", "Name": "report.pdf"}}
    assert list(aws.jobs.values()) == [record.job_id]


@pytest.mark.parametrize(
    ("answer", "raised"),
    [
        (error("LimitExceededException"), Throttled),
        (error("ThrottlingException", 500), Throttled),
        (error("AccessDeniedException"), AccountRejected),
        (error("InternalServerError", 500), ClientError),
    ],
)
async def test_the_sdk_does_not_repeat_a_refused_submit(aws, answer, raised):
    aws.instead = [answer]
    with pytest.raises(raised):
        await Textract().submit(DOCUMENT, CTX)
    assert len(aws.calls) == 1


async def test_a_bad_document_fails_its_task(aws):
    aws.instead = [error("UnsupportedDocumentException")]
    assert "UnsupportedDocument" in (await Textract().submit(DOCUMENT, CTX)).message


async def test_a_request_that_the_sdk_refuses_is_no_unknown_outcome(aws):
    answer = await Textract().submit(DOCUMENT.model_copy(update={"key": ""}), CTX)
    assert ("Invalid length" in answer.message, aws.calls) == (True, [])


async def test_running_failed_and_forgotten_jobs(aws):
    handler, job = Textract(), Job("other")
    aws.instead = [{"JobStatus": "IN_PROGRESS"}, {"JobStatus": "FAILED", "StatusMessage": "torn"}]
    assert (await handler.poll(job, CTX)).provider_status == "IN_PROGRESS"
    assert (await handler.poll(job, CTX)).message == "torn"
    assert (await handler.poll(job, CTX)).code == "job_lost"
