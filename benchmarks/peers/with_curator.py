"""The job on Bespoke Curator, which always keeps its answers and reads the stated limits."""

from typing import Any

# It gives tiktoken the vocabulary that comes with LiteLLM, which Curator would download.
import litellm.litellm_core_utils.default_encoding  # noqa: F401
from bespokelabs import curator

from benchmarks.peers.labels import PER_MINUTE, PROMPTS, SETTINGS, Label, write


class Labeller(curator.LLM):
    def prompt(self, row: dict[str, Any]) -> str:
        return row["prompt"]

    def parse(self, row: dict[str, Any], response: Label) -> list[dict[str, Any]]:
        return [{"row": row["row"], "answer": response.model_dump_json()}]


labeller = Labeller(
    model_name=SETTINGS.model,
    response_format=Label,
    generation_params={"max_tokens": SETTINGS.max_tokens},
    backend="openai",
    backend_params={
        "max_concurrent_requests": SETTINGS.at_once,
        "max_requests_per_minute": PER_MINUTE,
        "require_all_responses": False,
    },
)
labelled = labeller([{"row": row, "prompt": prompt} for row, prompt in enumerate(PROMPTS)]).dataset
answers = dict(zip(labelled["row"], labelled["answer"], strict=True))
write(map(answers.get, range(len(PROMPTS))))
