"""Where forerun keeps what it can make again."""

import os
from pathlib import Path


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.path.expanduser(os.environ.get("FORERUN_CACHE_DIR") or home / "forerun"))
