"""Connects an engine's prefix cache to `prefix_cache_dir`, under a name for all that its bits
depend on. Whatever differs in any of it sees other files."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path

import numpy as np
import xxhash

from forerun import _native
from forerun.backends.backend import Backend
from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.machine import choose_isa
from forerun.cache.disk.folder import PrefixFolder
from forerun.cache.disk.tier import DiskIdentity
from forerun.cache.manager import CacheManager
from forerun.checkpoints.checkpoint import identity_of
from forerun.core.target import TargetModel
from forerun.speculation.drafters.catalog import DrafterSelection
from forerun.speculation.speculator import DrafterSet
from forerun.utils.log import logger

_PACKAGE = Path(__file__).parents[1]


def open_disk_cache(
    target: TargetModel, cache: CacheManager, selection: DrafterSelection, drafter_set: DrafterSet
) -> None:
    """Call it once the drafters have added their groups."""
    config = target.config
    if not config.prefix_cache_dir:
        return
    folder = PrefixFolder(Path(config.prefix_cache_dir), config.prefix_cache_dir_bytes)
    if not folder.prepare():
        return
    chosen = drafter_set.chosen[-1:]

    def drafter_works() -> bool:
        return drafter_set.chosen[-1:] == chosen

    identity = DiskIdentity(_model_identity(target), selection.identity, drafter_works)
    cache.keep_on_disk(folder, identity)
    logger.info("Prefixes are kept in %s, up to %.3g GB.", folder.path, folder.limit / 1e9)


def _model_identity(target: TargetModel) -> str:
    checkpoint, config = target.source.checkpoint, target.config
    parts = [
        identity_of(checkpoint, checkpoint.stamps),
        config.model_overrides,
        target.precision,
        target.cache_spec,
        config.block_size,
        _device_identity(target.backend),
        _code_digest(),
        # Rotary angles and activations go through their mathematical functions.
        (np.__version__, platform.machine(), platform.libc_ver()),
    ]
    return json.dumps(parts, default=repr, sort_keys=True)


def _device_identity(backend: Backend) -> str:
    if isinstance(backend, NativeBackend):  # whose bits do not depend on the threads
        return choose_isa()
    # Replicas on like GPUs share their files.
    device = re.sub(r"cuda:\d+", "cuda", backend.description)
    libraries = (metadata.distributions(name=name) for name in ("torch", "triton"))
    return f"{device} {[each.version for found in libraries for each in found]}"


def _code_digest() -> str:
    """Changes with any line of forerun, so that nobody has to say which ones change the bits."""
    digest = xxhash.xxh3_128()
    for path in (Path(_native.__file__), *sorted(_PACKAGE.rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()
