"""The handler contract, the declarative HTTP handler and its presets.

Handlers are slow to import, and reading a task or pausing a provider needs none. So the client
reaches them only through this package's names, which load at their first use.
"""

from typing import TYPE_CHECKING

from sluicegate.model.exports import export_lazily

if TYPE_CHECKING:
    from sluicegate.handlers.catalog import Catalog as Catalog
    from sluicegate.handlers.chat import ChatRequest as ChatRequest
    from sluicegate.handlers.chat import ChatResult as ChatResult
    from sluicegate.handlers.http.callbacks import named_job as named_job
    from sluicegate.handlers.loading import load_object as load_object
    from sluicegate.handlers.media import OcrRequest as OcrRequest
    from sluicegate.handlers.media import OcrResult as OcrResult
    from sluicegate.handlers.media import VideoRequest as VideoRequest
    from sluicegate.handlers.media import VideoResult as VideoResult
    from sluicegate.handlers.moves import moved as moved

export_lazily(
    __name__,
    {
        "catalog": ["Catalog"],
        "chat": ["ChatRequest", "ChatResult"],
        "http.callbacks": ["named_job"],
        "loading": ["load_object"],
        "media": ["OcrRequest", "OcrResult", "VideoRequest", "VideoResult"],
        "moves": ["moved"],
    },
)
