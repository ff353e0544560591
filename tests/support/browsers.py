"""The system's Chromium, driven by Playwright and kept to loopback."""

import shutil
from contextlib import contextmanager

import pytest

from support.servers import PATIENCE

# No name resolves, so the browser's own services reach nothing either.
_FLAGS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextmanager
def open_browser():
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs Chromium on the PATH; `make test` installs it where it can use apt")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@contextmanager
def open_page(browser, url, **options):
    """Fails if the page throws, breaks its content policy, or asks another server for anything."""
    faults = []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    with browser.new_context(**options) as context:
        context.route(lambda address: not address.startswith(f"{url}/"), refuse)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.goto(url)
        yield page
    assert not faults
