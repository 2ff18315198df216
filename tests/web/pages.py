"""Reading the dashboard's pages over HTTP."""

import html
import re

from sluicegate.testing import until


def words(reply):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", reply.text)).split())


async def shows(http, path, *texts):
    """The page, once it has loaded and says all this."""
    said = None

    async def loaded():
        nonlocal said
        said = words(reply := await http.get(path))
        return reply if all(t in said for t in texts) and "loading" not in reply.text else None

    try:
        return await until(loaded, interval=0.2)
    except AssertionError:
        raise AssertionError(f"{path} lacks one of {texts}: {said}") from None


async def confirming(http, path, title):
    """The hidden fields of the form that asks before a change."""
    form = await shows(http, path, title)
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form.text))
