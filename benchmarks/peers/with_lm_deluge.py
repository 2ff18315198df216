"""The job on lm-deluge."""

from lm_deluge import LLMClient
from lm_deluge.cache import SqliteCache
from lm_deluge.models import register_model

from benchmarks.peers.labels import PER_MINUTE, PROMPTS, SETTINGS, Label, write

_NO_LIMIT = 10**10

register_model("local", SETTINGS.model, SETTINGS.url, "OPENAI_API_KEY", supports_json=True)
client = LLMClient(
    "local",
    max_new_tokens=SETTINGS.max_tokens,
    max_concurrent_requests=SETTINGS.at_once,
    max_requests_per_minute=PER_MINUTE or _NO_LIMIT,
    max_tokens_per_minute=_NO_LIMIT,
    cache=SqliteCache("answers.db") if SETTINGS.resumes else None,
)
replies = client.process_prompts_sync(PROMPTS, output_schema=Label, show_progress=False)
write(reply.completion for reply in replies)
