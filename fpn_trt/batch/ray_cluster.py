"""Start Ray without any connection outside this machine, and size its workers. All of Ray's private names are here."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray._private import node, ray_constants

from fpn_trt.errors import Error

MAX_CPUS_PER_WORKER = 8
_RESOURCE_STEPS = 10_000  # Ray counts resources in multiples of 1 / 10,000.
_LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def open_cluster(**resources: Any) -> Iterator[None]:
    """Use the caller's Ray or the one at RAY_ADDRESS. Otherwise start one on loopback, passing it `resources`."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as cleanup:
        if os.environ.get("RAY_ADDRESS"):
            _initialize_ray()
        else:
            # These stay set, since Ray Data reads them on each run, and would query a local Prometheus for statistics.
            original_values = {name: os.environ[name] for name in _LOCAL_ENVIRONMENT if name in os.environ}
            cleanup.callback(os.environ.update, original_values)
            for name, value in _LOCAL_ENVIRONMENT.items():
                cleanup.callback(os.environ.pop, name, None)
                os.environ[name] = value
            _start_local_cluster(resources)
        cleanup.callback(ray.shutdown)
        yield


def _initialize_ray(address: str | None = None, **options: Any) -> None:
    try:
        ray.init(address, **options)
    except Exception as error:  # Ray raises a plain Exception when its start times out.
        raise Error(f"Ray could not start or connect: {error}") from error


def _start_local_cluster(resources: dict[str, Any]) -> None:
    """Start Ray on loopback. It is patched only during `ray.init`, since the process belongs to the user."""
    patches = [
        # Ray reads the variable that keeps it on loopback when it is imported, which has already happened.
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and statistics off, Ray's API server queries cloud metadata services.
        # No setting stops that, and Ray Data does not need the server.
        (node.Node, "start_api_server", lambda *_, **__: None),
    ]
    with ExitStack() as cleanup:
        for owner, name, value in patches:
            cleanup.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        _initialize_ray("local", include_dashboard=False, log_to_driver=False, **resources)


def get_node_resources() -> list[Mapping[str, float]]:
    """Return the resources of each live node of the current cluster."""
    return [node_info["Resources"] for node_info in ray.nodes() if node_info["Alive"]]


def choose_worker_resources(node_resources: Sequence[Mapping[str, float]], worker_count: int) -> dict[str, Any]:
    """Return the largest `num_gpus` and `num_cpus` with which Ray can schedule `worker_count` actors at once.

    An actor's GPU fraction must fit on one GPU and its CPUs on one node, so dividing the cluster's totals is not
    enough: three actors of 2/3 GPU do not fit on two GPUs. One CPU stays free for the tasks that write the output.
    """
    nodes = [(int(resources.get("GPU", 0)), int(resources.get("CPU", 0))) for resources in node_resources]
    total_gpus, total_cpus = map(sum, zip(*nodes, strict=True))
    workers_per_gpu = math.ceil(worker_count / total_gpus) if total_gpus else 0

    def count_slots(cpus_per_worker: int) -> int:
        return sum(
            min(cpus // cpus_per_worker, gpus * workers_per_gpu if total_gpus else worker_count) for gpus, cpus in nodes
        )

    candidates = range(min(MAX_CPUS_PER_WORKER, (total_cpus - 1) // worker_count), 0, -1)
    return {
        "num_gpus": _RESOURCE_STEPS // workers_per_gpu / _RESOURCE_STEPS if total_gpus else 0,
        # If there are too few CPUs, the actors reserve none, and the operating system shares them.
        "num_cpus": next((count for count in candidates if count_slots(count) >= worker_count), 0),
    }
