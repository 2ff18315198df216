"""Ready-made tables for known providers: one TOML file each, in this directory."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jmespath

from sluicegate.handlers.http.billed import TableHandler
from sluicegate.handlers.http.direct import DirectHandler
from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.presets import assemblyai, chat, fal, gitee, llamaparse, mineru, ocr, video
from sluicegate.handlers.presets.tokens import INPUT_PARTS
from sluicegate.model.errors import ConfigError, unknown_name

PRESETS = {file.stem: file for file in Path(__file__).parent.glob("*.toml")}

ADAPTERS: dict[str, type[TableHandler[Any]]] = {
    "anthropic-messages": chat.AnthropicMessages,
    "ark-video": video.Ark,
    "assemblyai": assemblyai.AssemblyAi,
    "azure-ocr": ocr.Azure,
    "baidu-ocr": ocr.Baidu,
    "dashscope-video": video.DashScope,
    "datalab": ocr.Datalab,
    "docling": ocr.Docling,
    "fal": fal.Fal,
    "gitee-ocr": gitee.Gitee,
    "gitee-video": gitee.GiteeVideo,
    "llamaparse": llamaparse.LlamaParse,
    "mineru": mineru.MinerU,
    "openai-chat": chat.OpenAiChat,
    "replicate": video.Replicate,
    "runway": video.Runway,
}
"""The presets that need code for what a table cannot say."""


def apply_preset(
    table: Mapping[str, Any], where: str
) -> tuple[type[TableHandler[Any]], Mapping[str, Any]]:
    """Return the class for a table, and the table laid over its preset if it names one."""
    if "preset" not in table:
        return DirectHandler if "call" in table else HttpHandler, table
    own = dict(table)
    name = str(own.pop("preset"))
    if name not in PRESETS:
        raise ConfigError(f"{where}.preset: {unknown_name('preset', name, PRESETS)}")
    preset = tomllib.loads(PRESETS[name].read_text(encoding="utf-8"))
    kind = ADAPTERS.get(name, HttpHandler)
    if "poll" in preset:
        _yield_statuses(preset["poll"], own.get("poll"))
    if issubclass(kind, chat.Chat):
        _fit_server(preset, own)
    return kind, _overlay(preset, own)


def _fit_server(preset: dict[str, Any], own: Mapping[str, Any]) -> None:
    """Adjust a chat preset to the server that the user's table names."""
    if own.get("base_url", preset["base_url"]) != preset["base_url"]:
        # Many companies serve these protocols, and none of them may see the vendor's key.
        del preset["api_key_env"]
    host = re.match(r"https?://([^/:]+)", str(own.get("base_url", preset["base_url"])))
    for domain, settings in preset.pop("hosts", {}).items():
        if host and f".{host[1].lower()}".endswith(f".{domain}"):
            preset |= settings
    if jmespath.search("call.usage.input_tokens", own):
        # A count of the user's own may not hold the cached tokens.
        for part in INPUT_PARTS:
            del preset["call"]["usage"][part]


def _yield_statuses(preset: dict[str, Any], own: object) -> None:
    """A status that the user's table calls an end no longer means running."""
    if not isinstance(own, dict):
        return
    lists = [own.get(key) for key in ("succeeded", "failed", "lost")]
    ended = {str(status).casefold() for each in lists if isinstance(each, list) for status in each}
    preset["running"] = [status for status in preset["running"] if status.casefold() not in ended]


def _overlay(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _overlay(base[key], value) if nested else value
    return merged
