"""Picks the backend. torch takes seconds to import, so that waits until it is needed."""

import ctypes
from importlib.util import find_spec

from forerun.backends.backend import Backend
from forerun.backends.native.backend import NativeBackend
from forerun.config.engine import EngineConfig
from forerun.config.foreign import log_idle
from forerun.errors import OptionError
from forerun.utils.extras import install_command, require_extra
from forerun.utils.log import logger

_GPU_OPTIONS = ("enforce_eager", "gpu_memory_utilization")


def backend_name(config: EngineConfig) -> str:
    if config.backend != "auto":
        return config.backend
    if config.tensor_parallel_size > 1:
        return "torch"
    wants_torch = _has_cuda() if config.device == "auto" else config.device != "cpu"
    return "torch" if wants_torch else "native"


def has_int8_kv(config: EngineConfig) -> bool:
    """Whether the KV cache is in int8.

    int8 is the native backend's nearest type to fp8. The torch backend's is the model's own.
    """
    return config.kv_cache_dtype in ("int8", "fp8") and backend_name(config) == "native"


def report_idle_options(config: EngineConfig, backend: Backend) -> None:
    """Logs, in one line, every option that was accepted but is not followed to the letter."""
    idle = list(config.idle_options)
    if not backend.has_own_memory:
        idle += [name for name in _GPU_OPTIONS if getattr(config, name)]
    if config.distributed_executor_backend and config.tensor_parallel_size == 1:
        idle.append("distributed_executor_backend")
    if config.kv_cache_dtype not in ("auto", "int8"):
        nearest = "int8" if has_int8_kv(config) else "the backend's usual type"
        idle.append(f"kv_cache_dtype {config.kv_cache_dtype} (the KV cache is in {nearest})")
    log_idle(idle)


def open_backend(config: EngineConfig) -> Backend:
    if backend_name(config) == "native":
        return NativeBackend(config.threads)
    if config.kv_cache_dtype == "int8":
        raise OptionError("Only the native backend has an int8 KV cache; leave out kv_cache_dtype.")
    require_extra("torch", "The torch backend, which runs GPUs and tensor parallelism,")
    from forerun.backends.torch.backend import TorchBackend

    share = config.gpu_memory_utilization
    return TorchBackend(config.device, config.threads, config.enforce_eager, share)


def _has_cuda() -> bool:
    if not _driver_sees_a_gpu():
        return False
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return True
    logger.warning(
        "The GPU goes unused, for want of a PyTorch that can drive it; run `%s`.",
        install_command("torch"),
    )
    return False


def _driver_sees_a_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0
