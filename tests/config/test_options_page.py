"""docs/options.md lists the options that the code declares."""

import runpy
from pathlib import Path

from forerun.config.fields import options_of

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/options_page.py"))


def test_the_page_is_current():
    page = SCRIPT["PAGE"].read_text()
    assert page == SCRIPT["current_page"](), "Run `python scripts/options_page.py`."
    for owner in SCRIPT["OWNERS"].values():
        assert all(f"\n| `{name}` | " in page for name in options_of(owner))
