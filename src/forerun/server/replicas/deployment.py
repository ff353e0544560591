"""Puts the replicas on a cluster, passes on what they log, and takes them off again."""

import dataclasses
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray import serve

from forerun.backends.native.machine import usable_cores
from forerun.checkpoints.chat_template import read_template
from forerun.config.engine import EngineConfig
from forerun.config.lora import as_word, named_adapters
from forerun.config.server import ServerConfig
from forerun.distributed import cluster
from forerun.errors import ModelError, OptionError
from forerun.server.protocols.responses.store import ResponseStore
from forerun.server.replicas.front import Front
from forerun.server.replicas.replica import Entry, Logbook, Replica
from forerun.utils.log import logger

# Serve replaces a replica that has died at its next check, and any other after a few failures.
_CHECK_PERIOD_SECONDS = 1.0
_FAILED_CHECKS = 3
_POLL_SECONDS = 0.2
_PATH_OPTIONS = ("model", "tokenizer", "speculative_model", "datastore", "download_dir")


@contextmanager
def deploy(engine_config: EngineConfig, config: ServerConfig) -> Iterator[Front]:
    """Deploys the replicas on Ray Serve, and yields their front once all have loaded."""
    with ExitStack() as cleanup:
        is_local = cluster.connect()
        cleanup.callback(ray.shutdown)
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        threads, resources = _share(engine_config, is_local)
        names = config.served_model_name or [engine_config.model]
        # Other machines may not have the file.
        template = config.chat_template and read_template(config.chat_template)
        config = dataclasses.replace(
            config, served_model_name=names, chat_template=template, lora_modules=_adapters(config)
        )
        engine_config = dataclasses.replace(engine_config, threads=threads, **_paths(engine_config))

        logbook = ray.remote(num_cpus=0)(Logbook).remote()
        # If its process dies, it comes back empty.
        store = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(ResponseStore)
        responses = store.remote(config.max_stored_response_bytes)
        deployment = serve.deployment(
            Replica,
            num_replicas=engine_config.data_parallel_size,
            ray_actor_options=resources,
            # A replica has its own queue, and answers 429 when that is full.
            max_ongoing_requests=2 * config.max_connections,
            health_check_period_s=_CHECK_PERIOD_SECONDS,
            health_check_timeout_s=engine_config.distributed_timeout_seconds / _FAILED_CHECKS,
            # Requests drain at the front, so a replica that is stopped is idle or broken.
            graceful_shutdown_wait_loop_s=_POLL_SECONDS,
            graceful_shutdown_timeout_s=2.0,
            logging_config={"enable_access_log": False},
        )
        application = deployment.bind(engine_config, config, logbook, logger.level, responses)
        name = f"forerun-{uuid.uuid4().hex[:8]}"
        serve.start(proxy_location="Disabled")
        if not is_local:
            cleanup.callback(serve.delete, name)
        target = serve.RunTarget(application, name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        _await_replicas(name, logbook, engine_config)

        ended = threading.Event()
        reader = threading.Thread(target=_pass_on, args=(logbook, ended), daemon=True)
        reader.start()
        cleanup.callback(reader.join, 5 * _POLL_SECONDS)
        cleanup.callback(ended.set)
        yield Front(handle, config)


def _share(config: EngineConfig, is_local: bool) -> tuple[int, dict[str, float]]:
    """The threads of each rank, and what a replica reserves of the cluster."""
    replicas, ranks = config.data_parallel_size, config.tensor_parallel_size
    # Ranks that are Ray actors reserve their own devices.
    own_ranks = 1 if config.distributed_executor_backend == "ray" else ranks
    may_use_gpus = config.backend != "native" and config.device != "cpu"
    uses_gpus = may_use_gpus and (config.device != "auto" or "GPU" in ray.cluster_resources())
    if uses_gpus:
        cluster.check_free_gpus(replicas * ranks, f"data_parallel_size={replicas}")

    free = largest = usable_cores()
    if not is_local:
        free = int(ray.available_resources().get("CPU", 0))
        largest = max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
    most = min(free // replicas, largest)  # cores for each replica
    threads = config.threads or (1 if uses_gpus else max(1, most // ranks))
    cpus = 0 if is_local else min(threads * own_ranks, most)
    return threads, {"num_cpus": cpus, "num_gpus": own_ranks if uses_gpus else 0}


def _paths(config: EngineConfig) -> dict[str, Any]:
    """The options that are local paths, made absolute for processes in another directory."""
    given = {name: Path(value) for name in _PATH_OPTIONS if (value := getattr(config, name))}
    return {name: str(path.absolute()) for name, path in given.items() if path.exists()}


def _adapters(config: ServerConfig) -> list[str]:
    """The words of lora_modules, likewise with absolute paths."""
    words = []
    for name, own in named_adapters(config.lora_modules).items():
        path = str(Path(own.path).absolute()) if Path(own.path).exists() else own.path
        words.append(as_word({"name": name, "path": path, "base_model_name": own.base_model_name}))
    return words


def _await_replicas(name: str, logbook: Any, config: EngineConfig) -> None:
    """Waits until every replica runs, and passes on their logs.

    Loading may take any time, but getting a place on the cluster may not.
    """
    unstarted = set(range(config.data_parallel_size))
    deadline = time.monotonic() + config.distributed_timeout_seconds
    while True:
        while entry := ray.get(logbook.take.remote(_POLL_SECONDS)):
            if entry.stage == "failed":
                raise ModelError(f"Replica {entry.replica} cannot load. {entry.text}")
            if entry.stage == "started":
                if entry.replica not in unstarted:
                    raise ModelError(
                        f"Replica {entry.replica} died while it loaded; check its machine's memory."
                    )
                unstarted.remove(entry.replica)
            _log(entry)
        status = serve.status().applications[name]
        if status.status == "RUNNING":
            return
        if status.status == "DEPLOY_FAILED":
            reason = "".join(part.message for part in status.deployments.values()) or status.message
            last_line = reason.strip().rpartition("\n")[2]
            raise ModelError(f"Ray cannot start the replicas ({last_line}); check the cluster.")
        if unstarted and time.monotonic() > deadline:
            raise OptionError(
                f"Replica {min(unstarted)} has not started within "
                f"{config.distributed_timeout_seconds:g} s; check that the cluster has room for "
                "it, or raise distributed_timeout_seconds."
            )


def _pass_on(logbook: Any, ended: threading.Event) -> None:
    with suppress(ray.exceptions.RayError):  # the cluster has gone, which /health shows
        while not ended.is_set():
            if entry := ray.get(logbook.take.remote(_POLL_SECONDS)):
                _log(entry)


def _log(entry: Entry) -> None:
    logger.log(entry.level, "Replica %d: %s", entry.replica, entry.text)
