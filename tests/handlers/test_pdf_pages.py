"""A PDF's pages are counted when its task is submitted, and estimates go by them."""

import io

import pytest
from PIL import Image

from sluicegate import BadInput, Config, TaskSpec
from sluicegate.handlers.catalog import Catalog
from sluicegate.store.files import check_upload, write_upload
from sluicegate.store.storage import Storage

CHAT = {"preset": "anthropic-messages", "defaults": {"model": "m", "max_tokens": 10}}
OCR = {"preset": "datalab", "usage": {"pages": "params.file.pages || `1`"}}


def scan(pages, format="PDF"):
    first, *more = [Image.new("1", (8, 8)) for _ in range(pages)]
    first.save(content := io.BytesIO(), format, save_all=True, append_images=more)
    return content.getvalue()


@pytest.fixture
def estimate(tmp_path):
    (tmp_path / "t1").mkdir()
    catalog = Catalog(Config(handlers={"chat": CHAT, "ocr": OCR}, files=tmp_path))

    def estimate(handler, params, within=""):
        estimate.spec = catalog.attach(TaskSpec(handler=handler, params=params), within)
        return catalog.check_and_estimate(estimate.spec)[1].usage

    return estimate


def test_a_model_is_expected_to_read_every_page(estimate, tmp_path):
    def tokens(pages):
        (tmp_path / "a.pdf").write_bytes(scan(pages))
        return estimate("chat", {"prompt": "Sum up", "file": "a.pdf"})["input_tokens"]

    assert 3000 < tokens(1) < 3100
    assert tokens(40) - tokens(1) == 39 * 3000


@pytest.mark.parametrize(
    ("name", "content", "pages"),
    [
        ("a.pdf", scan(40), 40),
        ("misnamed.png", scan(3), 3),
        ("after a blank line.pdf", b"\r\n" + scan(3), 3),
        ("a.png", scan(1, "PNG"), 1),
        ("cut short.pdf", scan(3)[:200], 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_can_estimate_by_the_pages(estimate, tmp_path, caplog, name, content, pages):
    (tmp_path / name).write_bytes(content)
    assert estimate("ocr", {"file": name})["pages"] == pages
    assert not caplog.records


def test_a_tenant_cannot_claim_fewer_pages_of_a_local_file(estimate, tmp_path):
    (tmp_path / "t1" / "a.pdf").write_bytes(scan(5))
    estimate("ocr", {"file": "a.pdf"}, within="t1")
    for pages in (1, None):
        claimed = estimate.spec.params["file"] | {"pages": pages}
        assert estimate("ocr", {"file": claimed}, within="t1")["pages"] == 5


async def test_a_tenant_cannot_claim_fewer_pages_of_an_upload(estimate, tmp_path):
    storage = Storage(tmp_path / "storage")
    file = await write_upload(storage, "t1", "a.pdf", scan(5))
    await check_upload(storage, file, "t1")
    assert estimate("ocr", {"file": file.model_dump()}, within="t1")["pages"] == 5
    for pages in (1, None):
        with pytest.raises(BadInput, match="no such upload"):
            await check_upload(storage, file.model_copy(update={"pages": pages}), "t1")
