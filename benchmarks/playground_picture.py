"""Runs one comparison in a server's playground, and saves the picture that the docs show.

    playground_picture.py http://127.0.0.1:8000 docs/playground.png

Needs Playwright and `chromium`. The paragraph describes nothing real, and was written by a model.
"""

import argparse
import json
import shutil

from playwright.sync_api import sync_playwright

PROMPT = (
    "Extract the record as JSON. The Riverside Jazz Festival returns to Albert Park in Glasgow on "
    "12 July. Organised by the Clyde Arts Trust, it is headlined by the Maya Brooks Quartet. "
    "Tickets cost 35 pounds."
)
TEXTS = ("event_name", "venue", "city", "date", "organiser", "headliner")
KINDS = dict.fromkeys(TEXTS, "string") | {"ticket_price": "integer"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in KINDS.items()},
    "required": list(KINDS),
    "additionalProperties": False,
}


def compare(page, url: str) -> None:
    page.goto(url)
    page.get_by_text("Settings").click()
    page.get_by_label("JSON Schema").fill(json.dumps(SCHEMA))
    page.get_by_text("Settings").click()
    page.get_by_label("Message", exact=True).fill(PROMPT)
    page.get_by_role("button", name="Compare").click()
    print(page.locator(".verdict").text_content(timeout=300_000))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("picture")
    args = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[
                "--disable-background-networking",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ],
        )
        page = browser.new_page(viewport={"width": 1000, "height": 660}, device_scale_factor=1.5)
        compare(page, args.url)
        page.screenshot(path=args.picture)


if __name__ == "__main__":
    main()
