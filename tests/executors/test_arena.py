import pytest
import torch

from fpn_trt.executors.arena import Arena


def test_arena_reuses_only_released_memory(device):
    arena = Arena(device)
    for _ in range(2):
        first, second = (arena.empty((1000,), torch.float32) for _ in range(2))
        arena.release(first)
        third, fourth = (arena.empty((600,), torch.float32) for _ in range(2))
        if arena.needs_growth:
            arena.grow()
    assert third.data_ptr() == first.data_ptr()
    assert fourth.data_ptr() == second.data_ptr() + 4096


@pytest.mark.parametrize("shape", [(), (0, 4), (7,), (2, 1, 3, 5)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int64])
def test_arena_returns_contiguous_tensor_from_block_after_growth(device, shape, dtype):
    arena = Arena(device)
    for _ in range(2):
        arena.empty((5000,), dtype)
        arena.grow()
    first, tensor = arena.empty((3,), torch.uint8), arena.empty(shape, dtype)
    assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == (shape, dtype, True)
    assert tensor.untyped_storage().data_ptr() == first.data_ptr()
