"""What a run will do. Whatever can be refused is refused here, before any long work."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from forerun.checkpoints.heads import HeadsCheckpoint, find_heads
from forerun.checkpoints.mtp import find_mtp
from forerun.checkpoints.repository import Repository
from forerun.config.engine import EngineConfig
from forerun.config.training import TrainingConfig
from forerun.engine.loader import open_target
from forerun.errors import ModelError, OptionError
from forerun.models.heads.catalog import can_have_own_drafter, read_heads
from forerun.models.heads.network import Heads
from forerun.models.model import streams_of
from forerun.models.source import ModelSource
from forerun.training.data import read_data
from forerun.training.features import most_bytes
from forerun.training.methods.catalog import METHODS
from forerun.training.methods.eagle3 import default_aux_layers
from forerun.training.prompt_source import PromptSource

_LONGEST_TEXT = 1024
_SHORTEST_TEXT = 16
_USUAL_TEXT = 640  # sizes the KV cache
_MOST_HELD_OUT = 24
_FEWEST_ON_DISK = 8  # conversations
# From about 24 rows a CPU's matrix products run at their full rate.
_AT_ONCE_ON_A_CPU = 32
_AT_ONCE_ON_A_GPU = 128
# A GPU trains far faster than the engine generates.
_GENERATION_SHARE_ON_A_GPU = 0.85
_RATE_FACTOR_FOR_INIT = 0.3


class TrainingPlan:
    """A run's checked settings: the target, method, prompts, limits and learning rate."""

    def __init__(self, config: EngineConfig, options: TrainingConfig) -> None:
        if config.speculative_model or config.num_speculative_tokens is not None:
            raise OptionError(
                "Training takes no speculative options; heads to continue from go in --init."
            )
        self.options = options
        self.target = target = open_target(config)
        if target.config.speculative_model:
            raise OptionError(f"{config.model} holds heads; give their model, and them as --init.")
        self.device: torch.device = getattr(target.backend, "device", torch.device("cpu"))
        self.seed = (config.seed or 0) % 2**32
        base, template = target.source.outline, target.tokenizer.chat_template
        paths = [Path(path).expanduser() for path in options.data or ()]
        self._rows = read_data(paths, template) if paths else []

        self.method = "mlp_speculator" if options.method == "mlp" else options.method or "eagle3"
        self.aux_layers = default_aux_layers(len(base.layers)) if self.method == "eagle3" else ()
        self.init = self._read_init(options.init) if options.init else None
        if self.method == "eagle3" and self.aux_layers and streams_of(base) > 1:
            raise ModelError(
                f"The layers of {config.model} are wider than its last state, which EAGLE-3 cannot "
                "read; use --method mlp."
            )
        usual_size = min(max(base.vocab_size // 2, 8192), 32768)
        self.draft_vocab_size = options.draft_vocab_size or usual_size

        self._length = min(config.max_model_len or _LONGEST_TEXT, _LONGEST_TEXT, base.max_length)
        if self._length < _SHORTEST_TEXT:
            raise OptionError(f"Training needs a max_model_len of at least {_SHORTEST_TEXT}.")
        parts = 1 + len(self.aux_layers) * streams_of(base)
        self.most_bytes_each = most_bytes(self._length, parts, base.hidden_size)
        self.most_bytes = int(options.max_disk_gb * 1e9)
        room = self.most_bytes // self.most_bytes_each
        if room < _FEWEST_ON_DISK:
            least = 1.01 * _FEWEST_ON_DISK * self.most_bytes_each / 1e9
            raise OptionError(f"--max-disk-gb must be at least {least:.3g} for this model.")
        held_out = min(_MOST_HELD_OUT, room // 4)
        self.scripts = PromptSource(self._rows, target.tokenizer, self.seed, held_out)

        is_cpu = self.device.type == "cpu"
        method = METHODS[self.method]
        self.at_once = _AT_ONCE_ON_A_CPU if is_cpu else _AT_ONCE_ON_A_GPU
        self.generation_share = method.generation_share if is_cpu else _GENERATION_SHARE_ON_A_GPU
        rate = method.rate * (1024 / base.hidden_size) ** 0.5
        self.rate = options.learning_rate or rate * (_RATE_FACTOR_FOR_INIT if self.init else 1)

    def settings(self) -> dict[str, Any]:
        """What must be the same for a run to resume."""
        options, config = self.options, self.target.config
        return {
            "model": self.target.source.fingerprint,
            "--method": self.method,
            "--data": hashlib.sha256(json.dumps(self._rows).encode()).hexdigest(),
            "--init": options.init,
            "--seed": self.seed,
            "--draft-vocab-size": self.draft_vocab_size,
            "--learning-rate": options.learning_rate,
            "--conversations": options.conversations,
            "--steps": options.steps,
            "--quantization": config.quantization,
            "--max-model-len": self._length,
        }

    def generation_engine_config(self) -> EngineConfig:
        target, config = self.target, self.target.config
        changes: dict[str, Any] = {"max_model_len": self._length}
        if not (config.kv_cache_memory_bytes or config.num_gpu_blocks_override):
            tokens = self.at_once * min(_USUAL_TEXT, self._length)
            changes["num_gpu_blocks_override"] = -(-tokens // config.block_size)
        # Where int8 is the faster format, twice the text is worth more than exact states.
        is_free = not (config.quantization or target.source.is_quantized or target.precision.exact)
        if is_free and target.backend.drafter_quantization == "int8":
            changes["quantization"] = "int8"
        return dataclasses.replace(config, **changes)

    def _read_init(self, name: str) -> tuple[HeadsCheckpoint, Heads]:
        source = self.target.source
        if name in ("mtp", "[mtp]") and not Path(name, "config.json").exists():
            name, checkpoint = source.name, None
        else:
            repository = Repository(name, None, self.target.config.download_dir)
            if not (checkpoint := find_heads(repository)):
                source = ModelSource(repository)
        if not checkpoint and can_have_own_drafter(source.outline):
            checkpoint = find_mtp(source.repository, source.checkpoint, may_download=True)
        if checkpoint is None:
            raise OptionError(
                f"{name} is a whole model without an MTP layer; --init takes Medusa, EAGLE or MLP "
                "heads, or a model that has one, such as a fine-tune's base."
            )
        if checkpoint.method not in METHODS:
            raise OptionError(f"{name} holds a kind of drafter that cannot be trained here.")
        if self.options.method and checkpoint.method != self.method:
            raise OptionError(
                f"--method is {self.options.method}, but {name} holds {checkpoint.method} heads; "
                "leave it out."
            )
        network, _ = read_heads(checkpoint, self.target.source.outline, self.target.tokenizer)
        self.method, self.aux_layers = checkpoint.method, network.aux_layers
        return checkpoint, network
