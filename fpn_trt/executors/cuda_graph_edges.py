"""Replace the programmatic dependent launch (PDL) edges into an engine's kernels with ordinary ones.

From compute capability 9, a kernel may launch while its predecessor still runs, and must then wait explicitly before it
reads. TensorRT for RTX 1.6 launches its kernels that way, but a convolution with a fused add reads the other operand
without waiting. If the preceding kernel wrote that operand, as with a ResNet's residual, results are wrong at some
shapes and on some calls. TensorRT's API has no setting for it, so the CUDA driver API rewrites the graph's edges.
"""

import ctypes
import os
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

import torch

from fpn_trt.errors import EngineError
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call_driver(function_name: str, *arguments: object) -> None:
    if status := getattr(_load_driver(), function_name)(*arguments):
        raise EngineError(f"{function_name} failed with CUDA error {status}. `fpn-trt doctor` checks the installation.")


def _get_function_handle(kernel_node: int) -> int:
    parameters = (c_uint64 * 9)()  # A CUDA_KERNEL_NODE_PARAMS_v2 has 72 bytes, and starts with the function.
    _call_driver("cuGraphKernelNodeGetParams_v2", c_void_p(kernel_node), parameters)
    return parameters[0]


def remove_pdl_edges(graph: torch.cuda.CUDAGraph) -> None:
    """Make each kernel of `graph` start after its predecessors, except fpn-trt's own, which wait before they read.

    `graph` has `keep_graph=True` and is not instantiated.
    """
    if not hasattr(_load_driver(), "cuGraphGetEdges_v2"):  # Drivers before CUDA 12.3 have only ordinary edges.
        return
    handle, edge_count = c_void_p(graph.raw_cuda_graph()), c_size_t()
    _call_driver("cuGraphGetEdges_v2", handle, None, None, None, byref(edge_count))
    if not edge_count.value:
        return
    from_nodes, to_nodes = (c_void_p * edge_count.value)(), (c_void_p * edge_count.value)()
    edge_data = (c_uint64 * edge_count.value)()  # A CUgraphEdgeData has 8 bytes, all zero for an ordinary edge.
    _call_driver("cuGraphGetEdges_v2", handle, from_nodes, to_nodes, edge_data, byref(edge_count))
    for from_node, to_node, data in zip(from_nodes, to_nodes, edge_data, strict=True):
        if data and not KERNEL_STORE.has_function(_get_function_handle(to_node)):
            endpoints = byref(c_void_p(from_node)), byref(c_void_p(to_node))
            _call_driver("cuGraphRemoveDependencies_v2", handle, *endpoints, byref(c_uint64(data)), c_size_t(1))
            _call_driver("cuGraphAddDependencies_v2", handle, *endpoints, None, c_size_t(1))
