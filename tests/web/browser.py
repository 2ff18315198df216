"""A real browser, and what the dashboard's tests do with it."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.web.support import TOKEN

PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)


@asynccontextmanager
async def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        pytest.skip("chromium is not on the PATH")
    # No name resolves, so neither the browser nor a page can reach another host.
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=path, args=[loopback_only, "--no-proxy-server"]
        )
        try:
            yield browser
        finally:
            await browser.close()


@asynccontextmanager
async def signed_in(browser, site, token=TOKEN, name="ann", at="/", **options):
    """A page that must raise no error, break no policy and ask for nothing outside the site."""
    context = await browser.new_context(**options)
    context.set_default_timeout(PATIENCE)
    page, faults = await context.new_page(), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda r: r.url.startswith(f"{site.url}/") or faults.append(r.url))
    await page.goto(site.url + at)
    await page.get_by_label("Your name").fill(name)
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    yield page
    await context.close()
    assert faults == []


async def follow(page, name):
    await page.get_by_role("link", name=name, exact=True).first.click()


async def send(page, button, **fields):
    """Fill in a form's fields by their names, and press one of its buttons."""
    for name, value in fields.items():
        await page.locator(f"main [name={name}]").fill(value)
    await page.get_by_role("button", name=button, exact=True).click()
