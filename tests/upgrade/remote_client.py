"""Runs on the released version, and makes each call on standard input with its client."""

import asyncio
import json
import sys

from pydantic_core import to_json

from sluicegate import Client, Task


async def main():
    client = await Client.connect(config=sys.argv[1])
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, args, options = json.loads(line)
        target = client.task(args.pop(0)) if method.startswith("task.") else client
        answer = await getattr(target, method.removeprefix("task."))(*args, **options)
        print(to_json(answer.id if isinstance(answer, Task) else answer).decode(), flush=True)


asyncio.run(main())
