"""What the tables of the video presets cannot say."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sluicegate.handlers.http.handler import HttpHandler
from sluicegate.handlers.http.tables import Submit
from sluicegate.handlers.presets.parameters import default_model, moved, require_model

_WAN_SIZES = {
    "480p": {"16:9": "832*480", "9:16": "480*832", "1:1": "624*624"},
    "720p": {"16:9": "1280*720", "9:16": "720*1280", "1:1": "960*960"},
    "1080p": {"16:9": "1920*1080", "9:16": "1080*1920", "1:1": "1440*1440"},
}
_RUNWAY_SIZES = {
    "720p": {"16:9": "1280:720", "9:16": "720:1280", "1:1": "960:960"},
    "1080p": {"16:9": "1920:1080", "9:16": "1080:1920"},
}
_RUNWAY_RATIOS = {
    "hailuo3": ("aspect", "aspect"),
    "grok_imagine_1_5": ("aspect", "none"),
    "h3_max": ("none", "none"),
    "happyhorse_1_0": ("pixels", "none"),
    "kling2.5_turbo_pro": ("pixels", "none"),
    "grok_imagine_1_5_lite": ("pixels", "auto"),
    "kling_4": ("pixels", "auto"),
}
"""What `ratio` is for a video from text, and for one from frames. For other models, pixels."""


class Ark(HttpHandler):
    def adapt(self, values: dict[str, Any]) -> Submit:
        require_model(values, "doubao-seedance-2-0-260128")
        return self.table.submit


class DashScope(HttpHandler):
    """Each family of Wan models has its own names for the frames and the picture's size."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        families = {"t2v": "wan2.6-t2v", "i2v": "wan2.6-i2v-flash", "kf2v": "wan2.2-kf2v-flash"}
        family = "kf2v" if "last_frame_url" in values else "i2v" if "image_url" in values else "t2v"
        model = default_model(values, families[family], self)
        if family not in model and any(other in model for other in families):
            raise ValueError(f"the frames given need a {family} model, and {model} is not one")
        if family == "t2v":
            if values.keys() & {"resolution", "aspect_ratio"}:
                values["size"] = _size(values, _WAN_SIZES, "size")
        elif "resolution" in values:
            values["resolution"] = str(values["resolution"]).upper()
        if family != "kf2v":
            return self.table.submit
        values["first_frame_url"] = values.pop("image_url", None)
        return moved(self.table.submit, "/video-generation/", "/image2video/")


class Replicate(HttpHandler):
    """Names a model by its version."""

    priced_by: ClassVar[Mapping[str, str | None]] = {**HttpHandler.priced_by, "version": None}


class Runway(HttpHandler):
    """Takes a picture's size in pixels, and has another path for a video from frames."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        require_model(values, "gen4.5")
        if values["model"] == "gen4.5" and "duration" not in values:
            raise ValueError("gen4.5 needs a duration")
        frames = [
            {"uri": values.pop(field), "position": position}
            for field, position in (("image_url", "first"), ("last_frame_url", "last"))
            if field in values
        ]
        if frames:
            values["promptImage"] = frames
        if "ratio" not in values:
            _set_ratio(values)
        if "promptImage" in values:
            return moved(self.table.submit, "/text_to_video", "/image_to_video")
        return self.table.submit


def _set_ratio(values: dict[str, Any]) -> None:
    from_text, from_frames = _RUNWAY_RATIOS.get(str(values["model"]), ("pixels", "pixels"))
    match from_frames if "promptImage" in values else from_text:
        case "pixels":
            values["ratio"] = _size(values, _RUNWAY_SIZES, "ratio")
        case "aspect":
            values["ratio"] = values.pop("aspect_ratio", None)
        case _ if "aspect_ratio" in values:
            raise ValueError(f"{values['model']} takes no aspect_ratio for this kind of video")
        case "auto":
            values["ratio"] = f"auto_{values.pop('resolution', '720p')}"


def _size(values: dict[str, Any], sizes: dict[str, dict[str, str]], option: str) -> str:
    """Take `resolution` and `aspect_ratio` out, and return the provider's `option` for them."""
    resolution, ratio = values.pop("resolution", "720p"), values.pop("aspect_ratio", "16:9")
    if option in values:
        raise ValueError(f"give {option}, or resolution and aspect_ratio, not both")
    if not (size := sizes.get(resolution, {}).get(ratio)):
        raise ValueError(f"no size is known for {resolution} at {ratio}; use the option {option}")
    return size
