"""A careful script on the `openai` package. It spaces its calls, and notes each answer at once."""

import asyncio
import json
import sys
import time
from pathlib import Path
from typing import TextIO

from openai import APIError, AsyncOpenAI, DefaultAioHttpClient

from benchmarks.peers.labels import PROMPTS, REQUEST, SETTINGS, write


async def ask(client: AsyncOpenAI, prompt: str) -> str | None:
    messages = [{"role": "user", "content": prompt}]
    try:
        reply = await client.chat.completions.create(
            model=SETTINGS.model, messages=messages, **REQUEST
        )
    except APIError:
        return None
    return reply.choices[0].message.content


async def main(answers: dict[int, str], notes: TextIO) -> None:
    http = DefaultAioHttpClient() if "aiohttp" in sys.argv else None
    left = (row for row in range(len(PROMPTS)) if row not in answers)
    turn = 0.0

    async def caller() -> None:
        nonlocal turn
        for row in left:
            if SETTINGS.per_second:
                turn = max(time.monotonic(), turn + 1 / SETTINGS.per_second)
                await asyncio.sleep(turn - time.monotonic())
            if answer := await ask(client, PROMPTS[row]):
                answers[row] = answer
                print(json.dumps([row, answer]), file=notes, flush=True)

    async with AsyncOpenAI(base_url=SETTINGS.url, http_client=http) as client:
        await asyncio.gather(*(caller() for _ in range(SETTINGS.at_once)))


if __name__ == "__main__":
    with Path("answers.jsonl").open("a+") as notes:
        notes.seek(0)
        answers = dict(map(json.loads, notes))
        asyncio.run(main(answers, notes))
    write(map(answers.get, range(len(PROMPTS))))
