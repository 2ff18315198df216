"""AWS Textract as a Python handler: its requests are signed, so a TOML table cannot make them."""

import asyncio
import hashlib
from functools import cached_property
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import (
    ClientError,
    ConnectTimeoutError,
    EndpointConnectionError,
    NoCredentialsError,
    NoRegionError,
    ParamValidationError,
)
from pydantic import BaseModel

from sluicegate import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    Job,
    NotSent,
    Running,
    Submitted,
    Succeeded,
    Throttled,
)

THROTTLED = {
    "LimitExceededException",
    "ProvisionedThroughputExceededException",
    "ThrottlingException",
}
KEY_REFUSED = {
    "AccessDeniedException",
    "ExpiredTokenException",
    "InvalidSignatureException",
    "UnrecognizedClientException",
}
REJECTED = {
    "BadDocumentException",
    "DocumentTooLargeException",
    "InvalidKMSKeyException",
    "InvalidParameterException",
    "InvalidS3ObjectException",
    "UnsupportedDocumentException",
}


class Document(BaseModel):
    """A file in S3, which is the only place that Textract reads a long document from."""

    bucket: str
    key: str


class Textract(Handler[Document]):
    key = "textract"
    default_rate = "1/s"
    poll_interval = "5s"
    idempotent = True  # Textract answers a repeated ClientRequestToken with the first job.

    @cached_property
    def client(self) -> Any:
        # The SDK's own retries must be off. Sluicegate cannot see them, so they would pass the
        # rate limit, and at a provider without an idempotency token they would pay twice.
        config = Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=30)
        return boto3.Session().client("textract", config=config)

    async def submit(self, params: Document, ctx: Context) -> Submitted | Failed:
        try:
            reply = await self.call(
                "start_document_text_detection",
                DocumentLocation={"S3Object": {"Bucket": params.bucket, "Name": params.key}},
                # A token is at most 64 letters, digits, hyphens and underscores.
                ClientRequestToken=hashlib.sha256(ctx.idempotency_key.encode()).hexdigest(),
            )
        except (ConnectTimeoutError, EndpointConnectionError, NoRegionError) as error:
            raise NotSent(str(error)) from error
        except ParamValidationError as error:  # The SDK has refused it before any request.
            return Failed(str(error))
        except ClientError as error:
            if code_of(error) in REJECTED:
                return Failed(str(error))
            raise  # The outcome is unknown, so the same token is sent again.
        return Submitted(reply["JobId"])

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed:
        try:
            reply = await self.call("get_document_text_detection", JobId=job.id)
        except ClientError as error:
            if code_of(error) == "InvalidJobIdException":
                return Failed(str(error), "job_lost")
            raise
        status = reply["JobStatus"]
        if status == "FAILED":
            return Failed(reply.get("StatusMessage", status), provider_status=status)
        if status not in ("SUCCEEDED", "PARTIAL_SUCCESS"):
            return Running(provider_status=status)
        return Succeeded(await self.read(job, reply), status)

    async def read(self, job: Job, reply: dict[str, Any]) -> dict[str, Any]:
        """Gather the result, which comes 1,000 blocks at a time."""
        pages: list[list[str]] = [[] for _ in range(reply["DocumentMetadata"]["Pages"])]
        warnings = reply.get("Warnings", [])
        while True:
            for block in reply["Blocks"]:
                if block["BlockType"] == "LINE":
                    pages[block.get("Page", 1) - 1].append(block["Text"])
            if not (token := reply.get("NextToken")):
                return {"pages": ["\n".join(lines) for lines in pages], "warnings": warnings}
            reply = await self.call("get_document_text_detection", JobId=job.id, NextToken=token)

    async def call(self, operation: str, **request: Any) -> dict[str, Any]:
        try:
            # boto3 blocks, so it runs in a thread.
            return await asyncio.to_thread(lambda: getattr(self.client, operation)(**request))
        except NoCredentialsError as error:
            raise AccountRejected(str(error)) from error
        except ClientError as error:
            if code_of(error) in THROTTLED:
                raise Throttled(str(error)) from error
            if code_of(error) in KEY_REFUSED:
                raise AccountRejected(str(error)) from error
            raise


def code_of(error: ClientError) -> str:
    return error.response["Error"].get("Code", "")
