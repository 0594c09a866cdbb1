import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("ray")

from fpn_trt.batch.ray_cluster import choose_worker_resources, open_cluster
from fpn_trt.errors import Error
from tests.support.processes import start_python, wait_for_process

# Ray's GPUs are logical resources, so its real scheduler runs here without any.
SCHEDULE_THREE_WORKERS = """
import ray
from fpn_trt.batch.ray_cluster import choose_worker_resources, open_cluster as cluster, get_node_resources

class Worker:
    def get_gpu_index(self):
        return int(ray.get_gpu_ids()[0])

with cluster(num_cpus=2, num_gpus=2, object_store_memory=100_000_000):
    actor_class = ray.remote(**choose_worker_resources(get_node_resources(), 3))(Worker)
    actors = [actor_class.remote() for _ in range(3)]
    print("GPUs:", sorted(set(ray.get([actor.get_gpu_index.remote() for actor in actors], timeout=120))))
"""
NODES = st.lists(st.fixed_dictionaries({"CPU": st.integers(0, 64), "GPU": st.integers(0, 8)}), min_size=1, max_size=4)


@pytest.mark.parametrize(
    ("nodes", "worker_count", "expected_gpus", "expected_cpus"),
    [
        ([{"CPU": 16, "GPU": 2}], 1, 1, 8),
        ([{"CPU": 16, "GPU": 2}], 2, 1, 7),
        ([{"CPU": 16, "GPU": 2}], 3, 0.5, 5),
        ([{"CPU": 16, "GPU": 1}], 6, 0.1666, 2),
        ([{"CPU": 3}], 2, 0, 1),
        ([{"CPU": 2}], 2, 0, 0),
        ([{"CPU": 4}, {"CPU": 4}], 1, 0, 4),
        ([{"CPU": 64}, {"CPU": 4, "GPU": 2}], 2, 1, 2),
    ],
)
def test_choose_worker_resources_returns_largest_request_that_fits(nodes, worker_count, expected_gpus, expected_cpus):
    assert choose_worker_resources(nodes, worker_count) == {"num_gpus": expected_gpus, "num_cpus": expected_cpus}


@given(NODES, st.integers(1, 100))
def test_choose_worker_resources_fits_every_worker_on_one_node_and_gpu(nodes, worker_count):
    request = choose_worker_resources(nodes, worker_count)

    def count_workers_on_node(node):
        cpu_limit = node["CPU"] // request["num_cpus"] if request["num_cpus"] else worker_count
        gpu_limit = node["GPU"] * int(1 / request["num_gpus"] + 1e-9) if request["num_gpus"] else worker_count
        return min(cpu_limit, gpu_limit)

    assert sum(map(count_workers_on_node, nodes)) >= worker_count


@pytest.mark.slow
def test_ray_schedules_three_workers_on_two_gpus():
    assert "GPUs: [0, 1]" in wait_for_process(start_python(SCHEDULE_THREE_WORKERS))


def test_open_cluster_names_cause_when_ray_cannot_start(monkeypatch):
    def time_out(*_, **__):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", time_out)
    with pytest.raises(Error, match=r"Ray could not start.*timed out"), open_cluster():
        pass
