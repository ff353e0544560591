"""What decides a job's answers besides its rows, so that no file mixes answers of two kinds."""

import json
import os
from typing import Any

from forerun.config.fields import options_of
from forerun.core.target import TargetModel

# Options that may change between the runs of one job: they set speed and resources, or let rows
# through that had failed. Any option that is not listed counts.
_FREE_OPTIONS = {
    *("download_dir", "backend", "device", "threads", "enforce_eager", "gpu_memory_utilization"),
    *("tensor_parallel_size", "data_parallel_size", "disable_log_stats", "task", "max_logprobs"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching"),
    *("prefix_cache_dir", "prefix_cache_dir_bytes"),
    *("block_size", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
    *("num_speculative_tokens", "default_drafters", "share_drafts", "datastore"),
    *("enable_lora", "max_cpu_loras", "lora_target_modules"),
}
_FREE_PREFIXES = ("speculative_", "ngram_", "distributed_")


def job_settings(target: TargetModel, own: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide a job's answers, as JSON values.

    Defaults are left out, so that a version with more options finds the same.
    """
    config = target.config
    settings = {
        name: getattr(config, name)
        for name, (_, default) in options_of(config).items()
        if getattr(config, name) != default
        and not (name in _FREE_OPTIONS or name.startswith(_FREE_PREFIXES))
    }
    if os.path.exists(config.model):
        settings["model"] = os.path.realpath(config.model)
    settings["the model's weights"] = target.source.fingerprint
    given = {name: value for name, value in own.items() if value is not None}
    return dict(json.loads(json.dumps(settings | given)))
