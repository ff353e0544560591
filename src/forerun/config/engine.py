"""Every option of the engine. Each is a keyword of `LLM` and a flag of every command."""

import os
from dataclasses import dataclass, field
from typing import Any

from forerun.config.fields import check_options, option
from forerun.errors import OptionError

MOST_SPECULATIVE_TOKENS = 64

_QUANTIZATIONS = (
    *("int8", "int4", "none", "gptq", "awq", "compressed-tensors", "gguf", "mxfp4"),
    *("fp8", "fbgemm_fp8", "mxfp8", "modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"),
)
_DTYPE_SPELLINGS = {"half": "float16", "float": "float32"}
# The start of each of vLLM's names for a quantized KV cache.
_QUANTIZED_KV = ("fp8", "int8_", "int4_", "nvfp4", "turboquant_", "ultraquant_", "octave_")

# Keys of a model's config that are read before hf_overrides is applied.
_NOT_OVERRIDDEN = {
    "quantization_config": "quantization",
    "eos_token_id": "override_generation_config",
}


@dataclass
class EngineConfig:
    """The engine's options, checked. `spellings.engine_config` also takes other names."""

    model: str = option(None, str, "a Hugging Face name, a folder or a GGUF file")
    tokenizer: str | None = option(None, str, "take the tokenizer from this name or folder")
    revision: str | None = option(None, str, "the model's branch, tag or commit")
    tokenizer_revision: str | None = option(None, str, "the tokenizer's branch, tag or commit")
    download_dir: str | None = option(
        None, str, "where downloads are kept (default: the Hugging Face cache)"
    )
    dtype: str = option(
        "auto",
        str,
        "auto keeps weights as stored, and the 16-bit types convert them; float32 keeps "
        "activations and KV in fp32",
        choices=("auto", "float32", "bfloat16", "float16", *_DTYPE_SPELLINGS),
    )
    quantization: str | None = option(
        None,
        str,
        "int8 and int4 quantize at load; a file format only confirms it",
        choices=_QUANTIZATIONS,
    )
    rope_scaling: dict[str, Any] | None = option(
        None, dict, "replaces the model's own rope_scaling, to stretch its context"
    )
    hf_overrides: dict[str, Any] | None = option(
        None, dict, "replaces these keys of the model's config.json"
    )
    generation_config: str = option(
        "auto",
        str,
        "where the default sampling options come from: auto (the model), vllm (neutral ones) or "
        "a folder with a generation_config.json",
    )
    override_generation_config: dict[str, Any] | None = option(
        None, dict, "changes those defaults; its max_new_tokens also limits every answer"
    )
    backend: str = option(
        "auto", str, "auto is torch where there is a GPU", choices=("auto", "native", "torch")
    )
    device: str = option("auto", str, "cpu, or a device of the torch backend, such as cuda:1")
    enforce_eager: bool = option(False, bool, "use no CUDA graphs")
    gpu_memory_utilization: float | None = option(
        None, float, "the share of a GPU's memory to use (default: 0.9)", low=0.01, high=1
    )
    threads: int | None = option(
        None,
        int,
        "CPU threads (default: the cores that the affinity mask and the cgroup quota allow)",
        low=1,
        high=1024,
    )
    seed: int | None = option(
        None, int, "seeds the requests that have no seed of their own; -1 is no seed"
    )
    task: str = option(
        "auto", str, "embed also turns on embeddings", choices=("auto", "generate", "embed")
    )
    pooling: str = option(
        "last", str, "embed the last token's state, or the mean of all", choices=("last", "mean")
    )

    enable_lora: bool = option(False, bool, "let requests run with LoRA adapters")
    max_cpu_loras: int = option(
        8, int, "how many adapters of past `LoRARequest`s stay in memory", low=1
    )
    lora_target_modules: list[str] | None = option(
        None, list, "refuse adapters that change other modules than these, such as o_proj"
    )

    tensor_parallel_size: int = option(
        1, int, "split the model over so many devices or processes", low=1, high=256
    )
    speculative_draft_tensor_parallel_size: int = option(
        1, int, "1 keeps the drafter on one rank; tensor_parallel_size splits it too", low=1
    )
    distributed_executor_backend: str | None = option(
        None, str, "ranks are local processes (the default) or Ray actors", choices=("mp", "ray")
    )
    distributed_timeout_seconds: float = option(
        120.0, float, "a rank or replica that is stuck for so long has failed", low=1, high=10**6
    )
    data_parallel_size: int = option(
        1, int, "serve so many engines behind one address, on Ray", low=1, high=1024
    )

    max_model_len: int | None = option(
        None,
        int,
        "the longest prompt plus answer, in tokens (default: auto, which is the model's context, "
        "or what the KV budget holds)",
        low=2,
        is_size=True,
        has_auto=True,
    )
    max_num_seqs: int = option(256, int, "the most sequences that run at once", low=1)
    max_num_batched_tokens: int | None = option(
        None,
        int,
        "the most tokens a step, drafts aside (default: sized by time, up to 512)",
        low=1,
        is_size=True,
    )
    max_logprobs: int = option(
        20,
        int,
        "the most top logprobs a token that a request may ask for; -1 is any number",
        low=-1,
    )
    block_size: int = option(
        16, int, "tokens a KV block; multiples of 16 waste no memory", low=1, high=1024
    )
    kv_cache_dtype: str = option(
        "auto",
        str,
        "int8 nearly halves the KV, and changes answers slightly (native backend only); fp8, like "
        "vLLM's other quantized types, gets the nearest type that the backend has",
        choices=("auto", "int8", "fp8", "float16", "bfloat16"),
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        int,
        "the KV budget of target and drafter together (default: 4 GiB, or what max_model_len "
        "needs, within free memory; on a GPU, all that is left of its share)",
        low=1,
        is_size=True,
    )
    num_gpu_blocks_override: int | None = option(
        None, int, "the KV budget in blocks", low=1, high=2**24
    )
    enable_prefix_caching: bool = option(True, bool, "reuse the KV of prompts that start alike")
    prefix_cache_dir: str | None = option(
        None, str, "also keep that KV in this folder, across restarts; it reveals users' text"
    )
    prefix_cache_dir_bytes: int = option(
        20 * 10**9, int, "the size limit of that folder", low=1, is_size=True
    )
    disable_log_stats: bool = option(False, bool, "leave out the periodic log of statistics")

    speculative_model: str | None = option(
        None, str, "the drafter: auto, a name or folder, [mtp], [ngram], [self] or [layerskip]"
    )
    num_speculative_tokens: int | None = option(
        None,
        int,
        "draft a chain of this length; 0 turns speculation off (default: automatic)",
        low=0,
        high=MOST_SPECULATIVE_TOKENS,
    )
    speculative_model_quantization: str | None = option(
        None,
        str,
        "the drafter's weights (default: int8 or int4, where that is faster)",
        choices=_QUANTIZATIONS,
    )
    speculative_model_revision: str | None = option(None, str, "the drafter's branch or commit")
    parallel_drafting: bool | None = option(
        None, bool, "the drafter guesses a block of tokens in one pass (default: if it can)"
    )
    speculative_max_model_len: int | None = option(
        None, int, "longer sequences go on without drafts", low=1, is_size=True
    )
    speculative_disable_by_batch_size: int | None = option(
        None, int, "make no drafts while this many sequences, or more, are decoding", low=2
    )
    default_drafters: bool = option(
        True, bool, "draft with prompt lookup, token recycling and the model's own MTP layer"
    )
    warm_when_idle: bool = option(
        True, bool, "let an idle server run `forerun warm`, once for a model that has no drafter"
    )
    share_drafts: bool = option(
        False, bool, "let the default drafters learn across requests (timing can then leak text)"
    )
    datastore: str | None = option(None, str, "draft from this folder, made by `forerun index`")
    ngram_prompt_lookup_min: int = option(1, int, "the shortest match that lookup uses", low=1)
    ngram_prompt_lookup_max: int | None = option(
        None, int, "lookup ranks all longer matches as this long", low=1
    )
    spec_decoding_acceptance_method: str = option(
        "exact",
        str,
        "exact keeps the tokens of plain decoding; typical acceptance is lossy",
        choices=("exact", "rejection_sampler", "typical_acceptance_sampler"),
    )
    typical_acceptance_sampler_posterior_threshold: float = option(
        0.09, float, "typical acceptance takes any draft more likely than this", low=0, high=1
    )
    typical_acceptance_sampler_posterior_alpha: float = option(
        0.3, float, "scales typical acceptance's bar where the target is unsure", low=0
    )
    # The `method` of speculative_config. The drafter's tensors decide; this is checked by them.
    speculative_method: str | None = None
    # The user's own `Drafter` objects. There is no flag for them.
    drafters: Any = ()
    # The names of options that were accepted with nothing to do, for the log.
    idle_options: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        # Scripts pass torch.bfloat16 and the like.
        self.dtype = str(self.dtype or "auto").removeprefix("torch.")
        if isinstance(self.quantization, str):  # vLLM's names may include a GPU kernel's
            self.quantization = self.quantization.removesuffix("_marlin").removeprefix("auto_")
        if str(self.kv_cache_dtype).startswith(_QUANTIZED_KV):
            self.kv_cache_dtype = "fp8"
        if self.distributed_executor_backend == "uni" and self.tensor_parallel_size in (None, 1):
            self.distributed_executor_backend = "mp"
        check_options(self)
        self.seed = None if self.seed == -1 else self.seed
        self.max_logprobs = 2**31 if self.max_logprobs == -1 else self.max_logprobs
        self.dtype = _DTYPE_SPELLINGS.get(self.dtype, self.dtype)
        if not self.model:
            raise OptionError("No model was given; name a Hugging Face model or a folder.")
        if self.backend == "native" and self.device not in ("auto", "cpu"):
            raise OptionError(f"The native backend cannot use {self.device!r}; use backend torch.")
        if self.pooling != "last" and self.task != "embed":
            raise OptionError("pooling applies only to embeddings; also set task to embed.")
        if self.backend == "native" and self.tensor_parallel_size > 1:
            raise OptionError(
                "tensor_parallel_size needs the torch backend; the native one already uses every "
                "core, so leave out one or the other."
            )
        if self.enable_lora and self.tensor_parallel_size > 1:
            raise OptionError(
                "enable_lora is not supported with tensor_parallel_size; use data_parallel_size, "
                "or merge the adapter into the model."
            )
        if self.speculative_draft_tensor_parallel_size not in (1, self.tensor_parallel_size):
            raise OptionError(
                "speculative_draft_tensor_parallel_size must be 1 or tensor_parallel_size "
                f"({self.tensor_parallel_size}), not {self.speculative_draft_tensor_parallel_size}."
            )
        for key, remedy in _NOT_OVERRIDDEN.items():
            if key in (self.hf_overrides or {}):
                raise OptionError(f"hf_overrides cannot change {key}; use {remedy}.")
        longest = self.ngram_prompt_lookup_max
        if longest is not None and longest < self.ngram_prompt_lookup_min:
            raise OptionError("ngram_prompt_lookup_min exceeds ngram_prompt_lookup_max; lower it.")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise OptionError("Give kv_cache_memory_bytes or num_gpu_blocks_override, not both.")
        if self.prefix_cache_dir:
            # Replicas may run in other folders.
            self.prefix_cache_dir = os.path.abspath(os.path.expanduser(self.prefix_cache_dir))
            self._check_prefix_cache_dir(self.prefix_cache_dir)

    def _check_prefix_cache_dir(self, folder: str) -> None:
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise OptionError(f"prefix_cache_dir must be a folder, and {folder} is a file.")
        if not self.enable_prefix_caching:
            raise OptionError("prefix_cache_dir needs enable_prefix_caching; turn that on.")
        if self.tensor_parallel_size > 1:
            raise OptionError(
                "prefix_cache_dir does not work with tensor_parallel_size; leave out one of them."
            )

    @property
    def model_overrides(self) -> dict[str, Any]:
        """What stands in for keys of the model's config."""
        own = {"rope_scaling": self.rope_scaling, "max_model_len": self.max_model_len}
        return (self.hf_overrides or {}) | {key: value for key, value in own.items() if value}
