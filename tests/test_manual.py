"""The README and the docs: their examples run, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.models import SMOL
from support.servers import serve_process

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
# These pages' Python is a part of some file, or is run where its subject is tested.
NOT_SCRIPTS = ("contributing.md", "drafters.md")


def blocks(page, language):
    """The smallest model stands in for the larger ones."""
    text = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", SMOL, page.read_text())
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def readme_command(name):
    """Its words after `forerun`."""
    lines = "".join(blocks(README, "sh")).replace("\\\n", "").splitlines()
    [line] = [line for line in lines if line.startswith(f"forerun {name} ")]
    return shlex.split(line, comments=True)[1:]


def run_python(*words, stdin=""):
    done = subprocess.run([sys.executable, *words], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def server():
    with serve_process(*readme_command("serve")[1:]) as server:
        yield server


def test_every_command_of_the_readme_is_run_here():
    names = re.findall(r"^forerun (\w+)", "".join(blocks(README, "sh")), re.MULTILINE)
    assert names == ["generate", "chat", "serve"]


def test_the_readmes_generate_command():
    # The small model stands in for both here. It cannot pay as its own drafter, so a length is set.
    options = "--max-tokens", "48", "--num-speculative-tokens", "3"
    done = run_python("-m", "forerun", *readme_command("generate"), *options)
    assert "gear" in done.stdout
    assert re.search(r"model: [1-9]\d* of \d+ ", done.stderr), done.stderr


def test_the_readmes_chat_command():
    done = run_python("-m", "forerun", *readme_command("chat"), stdin="Hi there\n")
    assert "help" in done.stdout


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(script, id=f"{page.name}-{number}")
        for page in PAGES
        for number, script in enumerate(blocks(page, "python"))
        if page.name not in NOT_SCRIPTS
    ],
)
def test_python_examples(script, server):
    printed = run_python("-c", script.replace("http://127.0.0.1:8000", server.url)).stdout
    assert printed.strip() not in ("", "None")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", README.read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]
