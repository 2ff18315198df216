"""The job on async-batch-llm."""

import asyncio

from async_batch_llm import (
    ArtifactIdentity,
    JsonlArtifactStore,
    ProcessorConfig,
    ResumePolicy,
    llm,
    process_prompts,
)

from benchmarks.peers.labels import PER_MINUTE, PROMPTS, REQUEST, SETTINGS, write


async def main() -> None:
    model = f"openai-compatible:{SETTINGS.model}"
    identity = ArtifactIdentity(provider="openai", model=SETTINGS.model)
    resuming = {
        "artifact_store": JsonlArtifactStore("answers.jsonl", identity=identity),
        "resume": ResumePolicy.REUSE_SUCCESSES,
    }
    batch = await process_prompts(
        llm(model, base_url=SETTINGS.url, generation_config=REQUEST),
        PROMPTS,
        config=ProcessorConfig(concurrency=SETTINGS.at_once, max_requests_per_minute=PER_MINUTE),
        preserve_order=True,
        **(resuming if SETTINGS.resumes else {}),
    )
    write(result.output for result in batch.results)


asyncio.run(main())
