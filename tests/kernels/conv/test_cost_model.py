import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpn_trt.kernels.conv.configs import make_tma_config
from fpn_trt.kernels.conv.cost_model import LaunchPlan, plan_launches
from fpn_trt.kernels.launch.device_info import DeviceInfo

H100 = DeviceInfo(90, 132)
LARGE, SMALL = CANDIDATES = make_tma_config(128, 256, num_warps=8), make_tma_config(64, 256)


def test_plan_has_one_launch_when_waves_are_full():
    assert plan_launches(H100, CANDIDATES, 256, 4608, (4 * 132 * 128,)) == LaunchPlan(LARGE)


def test_plan_gives_sparse_last_wave_to_smaller_tiles():
    plan = plan_launches(H100, CANDIDATES, 256, 4608, (4 * 132 * 128, 4000))
    assert plan == LaunchPlan(LARGE, SMALL, (1, 0))


def test_plan_takes_small_tiles_when_map_cannot_fill_gpu():
    assert plan_launches(H100, CANDIDATES, 256, 4608, (4000,)) == LaunchPlan(SMALL)


@given(st.lists(st.integers(1, 300_000), min_size=1, max_size=5), st.sampled_from([64, 256, 720, 2048]))
def test_tail_starts_at_tile_boundary_inside_map(row_counts, out_channels):
    index, row = plan_launches(H100, CANDIDATES, out_channels, 4608, tuple(row_counts)).tail_start
    assert row < row_counts[index]
    assert row % LARGE.block_m == 0


@pytest.mark.parametrize(("row_count", "consumer_count"), [(4200, 1), (67200, 2)])
def test_plan_takes_two_consumer_groups_only_when_each_has_a_tile(row_count, consumer_count):
    candidates = make_tma_config(128, 128, consumer_count=2), make_tma_config(128, 128, 8), make_tma_config(64, 128)
    assert plan_launches(H100, candidates, 256, 2304, (row_count,)).config.consumer_count == consumer_count
