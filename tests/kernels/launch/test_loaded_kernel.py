"""Packing a launch's arguments, and launching through the CUDA driver."""

import ctypes
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

import triton
import triton.language as tl

from fpn_trt.kernels.launch.binary import Argument, KernelBinary
from fpn_trt.kernels.launch.errors import KernelError
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE
from fpn_trt.kernels.launch.loaded_kernel import LoadedKernel, ParameterBuffer, make_launch_config
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.precompile import Precompiler
from tests.support.devices import KERNEL_DEVICE, KERNEL_DEVICE_INFO, make_workspace

ARGUMENTS = [
    Argument(["flag"], "u1"), Argument(["x_ptrs", 1], "*fp32"), Argument(["sizes", 1, 0], "i32"),
    Argument(["offset"], "i64"), Argument(["scale"], "fp32"),
]  # fmt: skip
BINARY = KernelBinary("kernel", 256, 1024, 1, 0, False, False, ARGUMENTS, b"")
BLOCK_SIZE = 256
needs_hopper = pytest.mark.skipif(KERNEL_DEVICE_INFO.compute_capability < 90, reason="needs clusters and TMA")


@triton.jit
def _affine_kernel(ptrs, terms, scale, BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr):
    offs = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    pdl_wait_and_trigger(USE_PDL)
    tl.store(ptrs[1] + offs, tl.load(ptrs[0] + offs) * scale + terms[0] + terms[1][0] + (terms[1][1] >> 40))


@triton.jit
def _descriptor_copy_kernel(x_ptr, out_ptr, BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr):
    pdl_wait_and_trigger(USE_PDL)
    descriptor = tl.make_tensor_descriptor(x_ptr, [4, BLOCK_SIZE], [BLOCK_SIZE, 1], [1, BLOCK_SIZE])
    row = tl.program_id(0)
    tl.store(out_ptr + row * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :], descriptor.load([row, 0]))


def make_operands():
    x = torch.arange(4.0 * BLOCK_SIZE, device=KERNEL_DEVICE)
    return x, torch.zeros_like(x)


def launch_affine(workspace, x, output, grid=(4,), **options):
    """Write `2 * x + 11`. Triton makes the 1 in `terms` a constant, and the last term a 64-bit integer."""
    workspace.launch(_affine_kernel, grid, (x, output), (1, (7, 3 << 40)), scale=2.0, BLOCK_SIZE=BLOCK_SIZE, **options)


def read_parameters(buffer):
    formats = zip(BINARY.parameter_formats, buffer.pointers, strict=True)
    return [struct.unpack(item, ctypes.string_at(address, struct.calcsize(item)))[0] for item, address in formats]


@pytest.mark.parametrize("positional_count", [0, 2, 5])
def test_pack_writes_each_argument_at_its_pointer(positional_count):
    x = torch.zeros(1)
    values = {"flag": True, "x_ptrs": (None, x), "sizes": (1, (-7,)), "offset": -(1 << 40), "scale": 0.5}
    buffer, items = ParameterBuffer(BINARY, [*values]), [*values.items()]
    buffer.pack(4096, [value for _, value in items[:positional_count]], dict(items[positional_count:]))
    assert read_parameters(buffer) == [1, x.data_ptr(), -7, -(1 << 40), 0.5, 4096, 0]


def test_pack_rounds_float_outside_fp32_range_to_infinity():
    buffer = ParameterBuffer(BINARY, ["flag", "x_ptrs", "sizes", "offset", "scale"])
    buffer.pack(0, [False, (None, torch.zeros(1)), (1, (0,)), 0, -1e39], {})
    assert read_parameters(buffer)[4] == -math.inf


def test_launch_config_has_no_attribute_by_default():
    config = make_launch_config(BINARY)
    assert (config.blockDimX, config.sharedMemBytes, config.numAttrs) == (256, 1024, 0)


def test_launch_config_has_attributes_for_pdl_and_clusters():
    config = make_launch_config(BINARY._replace(use_pdl=True, cluster_size=2))
    values = {item.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): item.value for item in config.attrs}
    cluster = values["CLUSTER_DIMENSION"].clusterDim
    assert values["PROGRAMMATIC_STREAM_SERIALIZATION"].programmaticStreamSerializationAllowed == 1
    assert (cluster.x, cluster.y, cluster.z) == (2, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"key": ()}, pytest.param({"num_ctas": 2}, marks=needs_hopper)], ids=str)
def test_launch_passes_nested_tuples(options):
    workspace = make_workspace()
    for x, output in make_operands(), make_operands():
        launch_affine(workspace, x, output, **options)
        assert torch.equal(output, 2 * x + 11)


@pytest.mark.gpu
@needs_hopper
def test_launch_allocates_scratch_memory_for_descriptor_made_on_device():
    make_workspace().launch(_descriptor_copy_kernel, (4,), *(operands := make_operands()), BLOCK_SIZE=BLOCK_SIZE)
    assert torch.equal(*operands)


@pytest.mark.gpu
def test_concurrent_launches_from_new_threads_keep_their_own_arguments():
    workspace, operands = make_workspace(), [make_operands() for _ in range(200)]
    with ThreadPoolExecutor(4) as thread_pool:
        list(thread_pool.map(lambda pair: launch_affine(workspace, *pair), operands))
    assert all(torch.equal(output, 2 * x + 11) for x, output in operands)


@pytest.mark.gpu
def test_launch_with_empty_grid_does_nothing():
    x, output = make_operands()
    launch_affine(make_workspace(), x, output, grid=(0,))
    assert not output.any()


@pytest.mark.gpu
def test_failed_launch_raises_runtime_error_with_cuda_error_code():
    with pytest.raises(RuntimeError, match="_affine_kernel failed with CUDA_ERROR_INVALID_VALUE") as raised:
        launch_affine(make_workspace(), *make_operands(), grid=(1, 1 << 16))
    assert raised.value.error_code == 1


@pytest.mark.gpu
def test_load_rejects_kernel_that_needs_too_much_shared_memory():
    with pytest.raises(KernelError, match="needs 1048576 bytes of shared memory"):
        LoadedKernel(BINARY._replace(shared_bytes=1 << 20), [], KERNEL_DEVICE.index)


@pytest.mark.gpu
def test_launch_finds_precompiled_kernel(monkeypatch):
    precompiler, (x, output) = Precompiler(KERNEL_DEVICE, KERNEL_DEVICE_INFO), make_operands()
    launch_affine(precompiler.workspace, x, output, num_warps=2)
    precompiler.load()
    monkeypatch.delattr(type(KERNEL_STORE), "compile")
    launch_affine(make_workspace(), x, output, num_warps=2)
    assert torch.equal(output, 2 * x + 11)
