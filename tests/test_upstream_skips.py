"""The tests against upstream tools' files cannot be skipped unnoticed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# In two parts, or this file would count as one that reads ../shared.
READS = "shared_path" + "('x')"
FILES = {
    "test_library.py": f"pytest.importorskip('no_such_library')\ndef test(): {READS}",
    "test_marked.py": f"@pytest.mark.skip(reason='later')\ndef test(): {READS}",
    "test_gpu.py": f"@pytest.mark.skip(reason='needs a GPU')\ndef test(): {READS}",
    "test_other.py": "def test(): pytest.skip('needs a browser')",
}


@pytest.mark.parametrize(
    ("ci", "has_shared", "failing"),
    [("true", True, ["test_library.py", "test_marked.py"]), ("true", False, []), ("", True, [])],
)
def test_a_skip_fails_only_in_ci_with_the_files(ci, has_shared, failing, tmp_path):
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    if has_shared:
        (tmp_path / "shared").mkdir()
    for name, text in FILES.items():
        (checkout / name).write_text(f"import pytest\n{text}\n")
    settings = {"CI": ci, "PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    flags = ["-p", "support.upstream_skips", "--continue-on-collection-errors"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags],
        cwd=checkout,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert re.findall(r"^ERROR (\w+\.py)", done.stdout, re.MULTILINE) == failing
    assert f"{len(FILES) - len(failing)} skipped" in done.stdout
    assert done.returncode == bool(failing)


def test_the_plugin_is_in_use(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("support.upstream_skips")


def test_no_test_finds_the_folder_by_itself():
    finds = re.compile(r"""/ ["']shared\b|["'](\.\./)+shared\b""")
    found = [path.name for path in TESTS.glob("*/**/*.py") if finds.search(path.read_text())]
    assert sorted(found) == ["runs.py", "upstream_skips.py"]
