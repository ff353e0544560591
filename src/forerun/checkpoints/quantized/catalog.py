"""Finds out how a checkpoint is quantized."""

import re
from collections.abc import Callable

from forerun.checkpoints.quantized.awq import Awq
from forerun.checkpoints.quantized.compressed_tensors import CompressedTensors
from forerun.checkpoints.quantized.gptq import Gptq
from forerun.checkpoints.quantized.mxfp4 import Mxfp4
from forerun.checkpoints.quantized.scheme import Scheme
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.errors import ModelError

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    scheme.method: scheme for scheme in (Gptq, Awq, CompressedTensors, Mxfp4)
}
# Older tools left config.json alone and wrote one of these beside it.
_SIDE_FILES = ("quantize_config.json", "quant_config.json")
# Keys that tell how the codes were found, or which kernels to use. The tensors show the result.
_QUANTIZER_NOTES = re.compile(
    r"""
      quant_method | (.*_)?version | meta | provider | model_(name_or_path|file_base_name|seqlen)
    | damp_.* | true_sequential | static_groups | act_group_aware | hyb_act | mse
    | dataset | tokenizer | batch_size | pad_token_id | n?samples | seqlen | iters | (minmax_)?lr
    | enable_.* | amp | low_gpu_mem_usage | gradient_accumulate_steps | scale_dtype | zp_dtype
    | block_name_to_quantize | module_name_preceding_first_block | modules_in_block_to_quantize
    | cache_block_outputs | backend | .*exllama.* | use_cuda_fp16 | max_input_length | desc_act
    | do_fuse | fuse_max_seq_len | modules_to_fuse | quantization_status | global_compression_ratio
    | run_compressed | observer(_kwargs)?
    """,
    re.VERBOSE,
)


def quantization_settings(repository: Repository, config: Settings) -> Settings:
    """The quantizer's settings, which are empty for a checkpoint of floats."""
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.values.get(key):
            return config.section(key)
    if modelopt := repository.json("hf_quant_config.json"):
        kind = Settings(config.name, modelopt).section("quantization").raw("quant_algo")
        return Settings(config.name, {"quant_method": f"ModelOpt {kind}"})
    sides = map(repository.json, _SIDE_FILES)
    # A file that only names the weights' file says nothing of their format.
    values = next((side for side in sides if side.keys() - {"model_file_base_name"}), {})
    method = {"quant_method": "awq" if "w_bit" in values else "gptq"} if values else {}
    return Settings(config.name, method | values)


def scheme_of(settings: Settings) -> Scheme | None:
    if not settings.values:
        return None
    method = str(settings.values.get("quant_method") or "an unnamed method").lower()
    if method not in _SCHEMES:
        raise ModelError(
            f"{settings.name} is quantized with {method}, which is not supported; use a "
            f"{', '.join(_SCHEMES)} or GGUF version, or the original with --quantization int4."
        )
    scheme = _SCHEMES[method](settings)
    settings.warn_of(path for path in settings.unread() if not _QUANTIZER_NOTES.fullmatch(path[-1]))
    return scheme
