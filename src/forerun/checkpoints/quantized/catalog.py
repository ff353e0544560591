"""Finds out how a checkpoint is quantized."""

from collections.abc import Callable

from forerun.checkpoints.quantized.awq import Awq
from forerun.checkpoints.quantized.compressed_tensors import CompressedTensors
from forerun.checkpoints.quantized.gptq import Gptq
from forerun.checkpoints.quantized.scheme import Scheme
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.settings import Settings
from forerun.errors import ModelError

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    scheme.method: scheme for scheme in (Gptq, Awq, CompressedTensors)
}
# Older tools left config.json alone and wrote one of these beside it.
_SIDE_FILES = ("quantize_config.json", "quant_config.json")


def quantization_settings(repository: Repository, config: Settings) -> Settings:
    """Empty for a checkpoint that is not quantized."""
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.values.get(key):
            return config.section(key)
    values = next(filter(None, map(repository.json, _SIDE_FILES)), {})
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
    return _SCHEMES[method](settings)
