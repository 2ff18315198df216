"""The handler contract, the declarative HTTP handler and its presets."""

from sluicegate.handlers.chat import ChatRequest, ChatResult
from sluicegate.handlers.media import OcrRequest, OcrResult, VideoRequest, VideoResult

__all__ = ["ChatRequest", "ChatResult", "OcrRequest", "OcrResult", "VideoRequest", "VideoResult"]
