"""What a command does before it needs a model."""

import importlib.metadata
import json
import shlex
import subprocess
import sys

import pytest

from forerun import ForerunError, __version__
from forerun.cli.main import main
from forerun.utils import extras

COMMANDS = ["", "generate", "run-batch", "chat", "serve", "index", "doctor", "train", "bench"]
COMMANDS += [f"bench {kind}" for kind in ("latency", "rows", "speculation", "quality", "serve")]
ASK_FOR_HELP = """
import contextlib, sys
before = set(sys.modules)
from forerun.cli.main import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
print(*{name.partition(".")[0] for name in set(sys.modules) - before}, file=sys.stderr)
"""


def test_help_waits_for_no_library():
    words = [sys.executable, "-c", ASK_FOR_HELP, *COMMANDS]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert set(done.stderr.split()) - sys.stdlib_module_names == {"forerun"}
    assert done.stdout.count("usage: forerun") == len(COMMANDS)
    assert "--speculative-model" in done.stdout


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"forerun {__version__}\n"
    assert importlib.metadata.version("forerun") == __version__


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///my%20code", "dir_info": {}}, ["/my code[ray]"]),
        ({"url": "file:///code", "dir_info": {"editable": True}}, ["-e", "/code[ray]"]),
        ({"url": "https://example.org/f.whl"}, ["forerun[ray] @ https://example.org/f.whl"]),
        (
            {"url": "file:///code", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            ["forerun[ray] @ git+file:///code@abc"],
        ),
        (None, [".[ray]"]),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(tmp_path, monkeypatch, origin, source):
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    installed = [importlib.metadata.PathDistribution(tmp_path)]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: installed)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ForerunError, match="Serving needs ray") as refusal:
        extras.require_extra("ray", "Serving")
    command = str(refusal.value).split("`")[1]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", *source]
