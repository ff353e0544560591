"""The playground in a real browser, which can reach nothing but the test's own server."""

import json
import re

import pytest

from support.browsers import open_browser, open_page
from support.runs import record_prompts
from support.scripted import serve_scripted

playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
expect = playwright.expect

MARKUP = '<img src=x onerror="document.title=1"><b>red</b> & </p><script>alert(1)</script>\n'
KEY = "open-sesame"


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture(scope="module")
def served(tiny, browser):
    with serve_scripted(tiny, api_key=[KEY], served_model_name=["<i>tiny</i>"]) as endpoint:
        yield endpoint


@pytest.fixture
def page(browser, served):
    """Unlocked, by keyboard alone."""
    with open_page(browser, served.url) as opened:
        expect(opened.get_by_label("API key")).to_be_focused()
        opened.keyboard.type(f"{KEY}\n")
        expect(opened.get_by_label("Message", exact=True)).to_be_focused()
        yield opened


def send(page, text, key="Enter"):
    turns = page.locator(".turn").count()
    page.keyboard.insert_text(text)
    page.keyboard.press(key)
    expect(page.locator(".turn")).to_have_count(turns + 1)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_a_wrong_key_is_reported(browser, served):
    with open_page(browser, served.url) as page:
        expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
        page.keyboard.type("guess\n")
        expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")


def test_a_chat_shows_drafters_and_keeps_markup_as_text(page, served):
    prompts = record_prompts(served.engine)
    served.script(MARKUP, "Again.")
    send(page, MARKUP)
    assert (
        page.locator(".text").text_content() == page.locator(".question").text_content() == MARKUP
    )
    assert page.locator("img, .turn b, i, body script").count() == 0
    assert page.title() == "forerun playground"

    looked_up = page.locator(".text [data-drafter=lookup]")
    assert looked_up.count() > 20
    expect(page.locator(".legend")).to_contain_text(f"lookup {looked_up.count()}")
    expect(looked_up.first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"tokens/s · \d+% of drafts"))

    send(page, "More")
    assert f"assistant\n{MARKUP}<|end|>" in prompts[-1]
    page.get_by_role("button", name="New chat").click()
    send(page, "Fresh")
    assert MARKUP not in prompts[-1]


def test_compare_shows_both_times_and_whether_the_texts_agree(page, served):
    served.script("")
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("1")
    page.get_by_label("JSON Schema").fill(
        json.dumps({"type": "string", "pattern": "^[a-z]{9} is my word$"})
    )
    page.get_by_label("Message", exact=True).fill("A word?")
    page.get_by_role("button", name="Compare").click()
    verdict = page.locator(".verdict")
    expect(verdict).to_have_text(re.compile(r"The texts are identical\. [\d.]+ s off, [\d.]+ s on"))
    off, on = page.locator(".text").all()
    assert off.text_content() == on.text_content() and "is my word" in on.text_content()
    assert off.locator("[data-drafter]").count() == 0 < on.locator("[data-drafter=grammar]").count()

    page.get_by_label("JSON Schema").fill("")
    page.get_by_label("Message", exact=True).focus()
    served.script("one", "two")
    send(page, "Differ", "Control+Enter")
    expect(verdict.last).to_contain_text("The texts differ")


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    page.get_by_text("Settings").click()
    page.get_by_label("JSON Schema").fill('{"not": {}}')
    page.get_by_label("Message", exact=True).fill("Keep me")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text('"not"')
    expect(page.get_by_label("Message", exact=True)).to_have_value("Keep me")
    assert page.locator(".turn").count() == 0


def test_figures_are_live_and_escape_stops_the_answer(page, served):
    served.script("red green blue pink " * 60)
    served.turnstile.hold_after(12)
    try:
        page.keyboard.type("Go\n")
        expect(page.locator(".figures")).to_contain_text("% of drafts accepted")
        page.keyboard.press("Escape")
        expect(page.locator(".figures")).to_have_text("Stopped")
    finally:
        served.turnstile.allow()
    expect(page.locator(".text")).to_contain_text("red green blue")


def test_a_phone_in_dark_mode(page, served):
    def brightness(style):
        colour = page.evaluate(f"getComputedStyle(document.body).{style}")
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    assert brightness("backgroundColor") > 200 > 60 > brightness("color")
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > 200 > 60 > brightness("backgroundColor")

    page.set_viewport_size({"width": 320, "height": 640})
    served.script("x" * 120)
    send(page, "y" * 120, "Control+Enter")
    for part in ("html", "main"):
        assert page.locator(part).evaluate("e => e.scrollWidth <= e.clientWidth")
    off, on = (card.bounding_box() for card in page.locator(".answer").all())
    assert on["y"] >= off["y"] + off["height"]
    expect(page.get_by_role("button", name="Compare")).to_be_in_viewport(ratio=1)
