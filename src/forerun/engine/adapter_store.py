"""The LoRA adapters that an engine has read."""

import os
import threading
from collections.abc import Hashable, Sequence

from forerun.backends.adapter import Adapter
from forerun.checkpoints.peft_adapter import PeftAdapter, adapter_files
from forerun.config.engine import EngineConfig
from forerun.config.lora import LoRARequest
from forerun.core.target import TargetModel
from forerun.engine.request import Request
from forerun.errors import OptionError, RequestError
from forerun.models.lora.fitting import fit_adapter
from forerun.models.lora.targets import Targets
from forerun.utils.log import logger
from forerun.utils.pinned_file import PinnedFile

# One for all requests, or one for each. None is the base model.
WantedAdapters = LoRARequest | Sequence[LoRARequest | None] | None
# vLLM's names for modules that it joins, which lora_target_modules may use.
_JOINED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_JOINED |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")


class AdapterStore:
    """Reads adapters, and keeps those that were last used. Any thread may use it.

    A request holds its own adapter, so dropping one here never disturbs a request.
    """

    def __init__(self, target: TargetModel) -> None:
        self._target = target
        self._kept: dict[Hashable, Adapter] = {}  # the least recently used first
        self._lock = threading.Lock()
        # Finding them runs the model's Python, which must not happen beside a pass.
        if target.config.enable_lora:
            self._targets = Targets(target.source.open(), target.source.reader)

    def attach(self, requests: Sequence[Request], wanted: WantedAdapters) -> None:
        """Gives requests that are not yet in the engine their adapters."""
        each = wanted if isinstance(wanted, Sequence) else [wanted] * len(requests)
        if not all(own is None or isinstance(own, LoRARequest) for own in each):
            raise RequestError("lora_request must be a LoRARequest, or a list of them.")
        if len(each) != len(requests):
            raise RequestError(
                f"There are {len(requests)} prompts and {len(each)} lora_requests; give one for "
                "all, or one for each."
            )
        paths = dict.fromkeys(own.lora_path for own in each if own)
        adapters = {path: self.get(path) for path in paths}
        for request, own in zip(requests, each, strict=True):
            if own:
                request.use_adapter(own, adapters[own.lora_path])

    def get(self, path: str) -> Adapter:
        """The adapter as its files are now."""
        config = self._target.config
        is_folder = os.path.isdir(os.path.expanduser(path))
        # The hub is asked only once.
        key = (path, *_stamps(path, config)) if is_folder else path
        if (adapter := self._kept.get(key)) is None:
            adapter = self._read(path)
        with self._lock:
            self._kept[key] = adapter = self._kept.pop(key, adapter)
            while len(self._kept) > config.max_cpu_loras:
                del self._kept[next(iter(self._kept))]
        return adapter

    def _read(self, path: str) -> Adapter:
        config = self._target.config
        stored = read_adapter(path, config)
        for module, factors in stored.factors.items() if config.lora_target_modules else ():
            kind = module.removesuffix(".base_layer").rpartition(".")[2]
            if {kind, _JOINED.get(kind)}.isdisjoint(config.lora_target_modules or ()):
                raise stored.misfit(factors.a_name, f"lora_target_modules does not list {kind}")
        adapter = fit_adapter(stored, self._targets, self._target.precision.exact)
        logger.info("Loaded the adapter %s, for %d modules.", path, len(stored.factors))
        return adapter


def read_adapter(path: str, config: EngineConfig) -> PeftAdapter:
    """Reads an adapter's files, which needs no model."""
    if not config.enable_lora:
        raise OptionError("Adapters are off; start with --enable-lora, or enable_lora=True.")
    return PeftAdapter(path, *adapter_files(path, config.download_dir))


def _stamps(path: str, config: EngineConfig) -> list[str]:
    return [PinnedFile(file).stamp for file in adapter_files(path, config.download_dir)]
