"""In a file of its own, so that other tests run while it waits out a timeout."""

import json

import psutil

from support.processes import leaving_nothing, logged_process
from support.servers import START_PATIENCE, serve_process

# The option also limits the start, which may take far longer on a busy machine.
PATIENT_START = f"""
from dataclasses import replace
from forerun.cli.main import main
from forerun.server.replicas import deployment

wait = deployment._await_replicas
deployment._await_replicas = lambda name, logbook, config: wait(
    name, logbook, replace(config, distributed_timeout_seconds={START_PATIENCE})
)
main()
"""


def test_a_frozen_replica_is_replaced_and_a_local_ray_ends_with_a_killed_command(tiny, tmp_path):
    (tmp_path / "patient.py").write_text(PATIENT_START)
    command = {"module": ("patient", "serve"), "environment": {"PYTHONPATH": str(tmp_path)}}
    flags = ["-dp", 2, "--backend", "native", "--distributed-timeout-seconds", 18]
    with serve_process(tiny, *flags, "--stall-timeout", START_PATIENCE, **command) as server:
        server.http.timeout = START_PATIENCE
        body = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 64, "stream": True}
        replicas = [logged_process(server.log(), f"Replica {number}") for number in "01"]
        assert {replica.nice() for replica in replicas} == {psutil.Process().nice()}
        with (
            leaving_nothing(replicas),
            server.http.stream("POST", "/v1/completions", json=body) as response,
        ):
            lines = filter(None, response.iter_lines())
            next(lines)
            for replica in replicas:
                replica.suspend()
            *_, failure, done = lines
        assert json.loads(failure.removeprefix("data: "))["error"]["code"] == 503
        assert done == "data: [DONE]"
        assert server.complete(prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16

        processes = psutil.Process(server.process.pid).children(recursive=True)
        # These spend a minute trying to tell the dead cluster of its death.
        agents = [process for process in processes if "Agent" in "".join(process.cmdline()[:1])]
        assert len(agents) == 2
        with leaving_nothing(processes):
            server.process.kill()
            for agent in agents:
                agent.kill()
