"""Finds out how a checkpoint is quantized."""

import re
from collections.abc import Callable

from forerun.checkpoints.quantized.awq import Awq
from forerun.checkpoints.quantized.compressed_tensors import CompressedTensors
from forerun.checkpoints.quantized.fp8 import Fp8
from forerun.checkpoints.quantized.gptq import Gptq
from forerun.checkpoints.quantized.modelopt import ModelOpt
from forerun.checkpoints.quantized.mxfp4 import Mxfp4
from forerun.checkpoints.quantized.scheme import Scheme
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.errors import ModelError

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    scheme.method: scheme for scheme in (Gptq, Awq, CompressedTensors, Fp8, ModelOpt, Mxfp4)
}
# Other names for formats that are read in the same way.
_SPELLINGS = {"fbgemm_fp8": "fp8", "mxfp8": "fp8"}
_SPELLINGS |= {f"modelopt_{kind}": "modelopt" for kind in ("fp4", "mixed", "mxfp8")}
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
    keys = ("quantization_config", "compression_config", "quantization")
    text = config.values.get("text_config")
    for outer in (config, config.section("text_config")) if isinstance(text, dict) else (config,):
        if key := next(filter(outer.values.get, keys), None):
            settings = outer.section(key)
            is_modelopt = "quant_algo" in settings.values  # whose early versions name no method
            return settings.with_defaults(quant_method="modelopt") if is_modelopt else settings
    if modelopt := repository.json("hf_quant_config.json"):
        settings = Settings(config.name, modelopt, "hf_quant_config.json")
        own = settings.section("quantization") if "quantization" in modelopt else settings
        return own.with_values(quant_method="modelopt")
    sides = map(repository.json, _SIDE_FILES)
    # A file that only names the weights' file says nothing of their format.
    values = next((side for side in sides if side.keys() - {"model_file_base_name"}), {})
    method = {"quant_method": "awq" if "w_bit" in values else "gptq"} if values else {}
    return Settings(config.name, method | values)


def method_named(name: str) -> str:
    return _SPELLINGS.get(name, name)


def scheme_of(settings: Settings) -> Scheme | None:
    if not settings.values:
        return None
    method = str(settings.values.get("quant_method") or "an unnamed method").lower()
    method = method_named(method)
    if method not in _SCHEMES:
        raise ModelError(
            f"{settings.name} is quantized with {method}, which is not supported; use a "
            f"{', '.join(_SCHEMES)} or GGUF version, or the original with --quantization int4."
        )
    scheme = _SCHEMES[method](settings)
    settings.warn_of(path for path in settings.unread() if not _QUANTIZER_NOTES.fullmatch(path[-1]))
    return scheme
