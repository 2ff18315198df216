"""What a preset's table cannot say."""

from io import BytesIO
from pathlib import PurePosixPath
from typing import Any
from zipfile import ZipFile

import httpx

from sluicegate.handlers.fetch import TooLarge
from sluicegate.handlers.http.endpoint import MAX_DOWNLOAD_BYTES
from sluicegate.handlers.http.handler import HttpHandler, last_segment
from sluicegate.handlers.http.tables import Submit

_WAN_SIZES = {
    "480p": {"16:9": "832*480", "9:16": "480*832", "1:1": "624*624"},
    "720p": {"16:9": "1280*720", "9:16": "720*1280", "1:1": "960*960"},
    "1080p": {"16:9": "1920*1080", "9:16": "1080*1920", "1:1": "1440*1440"},
}


class Baidu(HttpHandler):
    """Tells a document's format by its name."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        name = values.setdefault("file_name", last_segment(values["url"]))
        if not PurePosixPath(name).suffix:
            raise ValueError('Baidu needs a file_name with the true suffix, such as "scan.pdf"')
        if len(values["url"].encode()) > 1024:
            raise ValueError("Baidu takes a url of at most 1,024 bytes")
        return self.table.submit


class MinerU(HttpHandler):
    """Delivers the Markdown inside a zip file."""

    def read_text(self, response: httpx.Response) -> str | None:
        with ZipFile(BytesIO(response.content)) as archive:
            for member in archive.infolist():
                if PurePosixPath(member.filename).name == "full.md":
                    if member.file_size > MAX_DOWNLOAD_BYTES:
                        raise TooLarge(f"full.md is larger than {MAX_DOWNLOAD_BYTES:,} bytes")
                    return archive.read(member).decode(errors="replace")
        return None


class GiteeVideo(HttpHandler):
    """Has another path, and other models, for a video that starts from an image."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        if "image_url" not in values:
            values.setdefault("model", "Wan2.1-T2V-14B")
            return self.table.submit
        values.setdefault("model", "Wan2_2-I2V-A14B")
        return _moved(self.table.submit, "/generations", "/image-to-video")


class DashScope(HttpHandler):
    """Each family of Wan models has its own names for the frames and the picture's size."""

    def adapt(self, values: dict[str, Any]) -> Submit:
        families = {"t2v": "wan2.6-t2v", "i2v": "wan2.6-i2v-flash", "kf2v": "wan2.2-kf2v-flash"}
        family = "kf2v" if "last_frame_url" in values else "i2v" if "image_url" in values else "t2v"
        model = str(values.setdefault("model", families[family]))
        if family not in model and any(other in model for other in families):
            raise ValueError(f"the frames given need a {family} model, and {model} is not one")
        if family == "t2v":
            if values.keys() & {"resolution", "aspect_ratio"}:
                values["size"] = _wan_size(values)
        elif "resolution" in values:
            values["resolution"] = str(values["resolution"]).upper()
        if family != "kf2v":
            return self.table.submit
        values["first_frame_url"] = values.pop("image_url", None)
        return _moved(self.table.submit, "/video-generation/", "/image2video/")


def _wan_size(values: dict[str, Any]) -> str:
    resolution, ratio = values.pop("resolution", "720p"), values.pop("aspect_ratio", "16:9")
    if "size" in values:
        raise ValueError("give size, or resolution and aspect_ratio, not both")
    if not (size := _WAN_SIZES.get(resolution, {}).get(ratio)):
        raise ValueError(f"no size is known for {resolution} at {ratio}; use the option size")
    return size


def _moved(submit: Submit, old: str, new: str) -> Submit:
    return submit.model_copy(update={"path": submit.path.replace(old, new)})


ADAPTERS: dict[str, type[HttpHandler]] = {
    "baidu-ocr": Baidu,
    "dashscope-video": DashScope,
    "gitee-video": GiteeVideo,
    "mineru": MinerU,
}
