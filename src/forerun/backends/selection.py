"""Picks the backend. torch takes seconds to import, so that waits until it is needed."""

import ctypes
from importlib.util import find_spec

from forerun.backends.backend import Backend
from forerun.backends.native.backend import NativeBackend
from forerun.config.engine import EngineConfig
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


def open_backend(config: EngineConfig) -> Backend:
    backend = _open(config)
    given = [name for name in _GPU_OPTIONS if getattr(config, name)]
    if given and not backend.has_own_memory:
        logger.info("Accepted, with nothing to do without a GPU: %s.", ", ".join(given))
    return backend


def _open(config: EngineConfig) -> Backend:
    if backend_name(config) == "native":
        return NativeBackend(config.threads)
    if config.kv_cache_dtype != "auto":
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
