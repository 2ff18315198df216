"""A codec that ties each payload to its serialization context, as one with signatures would."""

import dataclasses

from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec, WithSerializationContext

mismatches = []


class Bound(PayloadCodec, WithSerializationContext):
    def __init__(self, context=b"no context"):
        self._context = context

    def with_context(self, context):
        # The SDK itself gives an activity's id on the activity's side only.
        fields = dataclasses.asdict(context) | {"activity_id": None}
        return Bound(repr(fields).encode())

    async def encode(self, payloads):
        metadata = {"encoding": b"binary/bound", "context": self._context}
        return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        for payload in payloads:
            if payload.metadata.get("context") != self._context:
                mismatches.append((payload.metadata.get("context"), self._context))
                raise ValueError("the payload belongs elsewhere")
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


converter = dataclasses.replace(DataConverter.default, payload_codec=Bound())
