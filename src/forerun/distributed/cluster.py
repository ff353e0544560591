"""Joins the Ray cluster that RAY_ADDRESS names, or starts one that keeps to this machine."""

import ipaddress
import logging
import os
from unittest import mock

from forerun.errors import EngineError, OptionError, first_line
from forerun.utils.extras import require_extra
from forerun.utils.log import logger

# Ray's processes inherit these.
LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, this makes loopback the node's address, and so the only one that Ray listens
    # on. Otherwise Ray finds an address by opening a socket towards a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or any call after Ray has been shut down would start another, with Ray's own defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Ray lowers its workers' priority by 15, so any other busy program would starve the engines.
    "RAY_worker_niceness": "0",
}
# Only small messages pass through the object store, which by default takes 30% of memory.
_OBJECT_STORE_BYTES = 256 << 20


def require_ray() -> None:
    require_extra("ray", "Running on Ray")


def connect() -> bool:
    """Joins or starts a cluster. Returns whether it started one, which ends with this process."""
    import ray

    if ray.is_initialized():
        return False
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        logger.info("Starting Ray on this machine. To use a cluster instead, set RAY_ADDRESS.")
        try:
            _start_local()
        except Exception as error:  # Ray raises even the base class
            raise EngineError(f"Ray cannot start on this machine ({first_line(error)}).") from None
        return True
    logger.info("Joining the Ray cluster at %s.", address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise OptionError(
            f"Cannot join the Ray cluster at {address} ({first_line(error)}); check RAY_ADDRESS, "
            "or unset it to start Ray on this machine."
        ) from None
    return False


def _start_local() -> None:
    """Starts Ray on loopback alone. If a patched name has gone, this fails and nothing starts."""
    import ray

    os.environ.update(LOCAL_ENVIRONMENT)
    # Ray read these two variables when it was imported.
    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False).start()
    mock.patch("ray._private.auto_init_hook.enable_auto_connect", False).start()
    # Even with the dashboard and usage statistics off, the API server would ask the metadata
    # addresses of three clouds which one it is on. It has no other job here.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            resources={"TPU": 0},  # a node that has any describes them from its cloud's metadata
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def own_address() -> str:
    """Where the cluster's other nodes reach this one."""
    import ray

    return str(ray.util.get_node_ip_address())


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def check_free_gpus(needed: int, purpose: str) -> None:
    import ray

    free = int(ray.available_resources().get("GPU", 0))
    if free < needed:
        raise OptionError(
            f"{purpose} needs {needed} GPUs, and Ray has {free} free; lower it, or set RAY_ADDRESS "
            "to a cluster that has more."
        )
