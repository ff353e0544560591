"""Says how to get an optional dependency."""

import json
import shlex
import sys
from importlib.util import find_spec

from forerun.errors import OptionError

_MODULES = {
    "plot": ("matplotlib",),
    "ray": ("ray",),
    "torch": ("torch", "cloudpickle"),
}


def require_extra(extra: str, user: str) -> None:
    for module in _MODULES[extra]:
        if not find_spec(module):
            raise OptionError(f"{user} needs {module}; run `{install_command(extra)}`.")


def install_command(extra: str) -> str:
    """The pip command that installs an extra.

    It installs from where this copy came from, since no index has the package.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", *_source_with(extra)])


def _source_with(extra: str) -> list[str]:
    # Not at the top, which --help would wait for.
    from importlib.metadata import distributions
    from urllib.request import url2pathname

    records = (found.read_text("direct_url.json") for found in distributions(name="forerun"))
    origin = json.loads(next(filter(None, records), "{}"))
    if not origin:
        return [f".[{extra}]"]
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        return [f"forerun[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if not url.startswith("file://"):
        return [f"forerun[{extra}] @ {url}"]
    path = f"{url2pathname(url.removeprefix('file://'))}[{extra}]"
    return ["-e", path] if origin.get("dir_info", {}).get("editable") else [path]
