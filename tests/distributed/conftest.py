import os
import secrets
from unittest import mock

import psutil
import pytest

from forerun.distributed import cluster
from support.processes import sockets_of


@pytest.fixture(scope="package", autouse=True)
def own_ray_settings():
    """Keeps the tests off any cluster of the user's, and Ray's token out of their home."""
    with mock.patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex(16)):
        os.environ.pop("RAY_ADDRESS", None)
        yield


@pytest.fixture(scope="module", autouse=True)
def earlier_sockets():
    """Only connections to other machines, so that whatever listens is still checked."""
    return {ends for ends in sockets_of(psutil.Process()) if ends[1]}


@pytest.fixture(scope="package")
def local_ray(own_ray_settings):
    """One cluster, started as the product starts it. Gives its address."""
    assert cluster.connect()
    import ray

    yield ray.get_runtime_context().gcs_address
    ray.shutdown()
