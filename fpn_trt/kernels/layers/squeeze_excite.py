"""Squeeze-excite in two launches, in each of which a program has a chunk of an image's pixels and `BLOCK_C` channels.

The first layer is linear, so the first launch applies it to each program's partial sums. In the second launch every
program adds those rows, in a fixed order so that results are deterministic, computes the gates of its own channels and
applies them. Channel counts are run-time arguments, so all blocks of a network share the same two kernels.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.mma_layout import downcast_output
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.kernels.layers.elementwise import MAX_VEC_SIZE, evaluate_expression
from fpn_trt.kernels.layers.params import MAX_CHANNELS, WEIGHT_ALIGNMENT, SqueezeExciteParams
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_C = tl.constexpr(32)
BLOCK_M = tl.constexpr(512)  # Eight vectors for each thread, so that one program on an SM keeps 32 KiB in flight.
BLOCK_HIDDEN = tl.constexpr(WEIGHT_ALIGNMENT)
MAX_PROGRAMS = tl.constexpr(MAX_CHANNELS // BLOCK_C.value)  # For one image.
MAX_PARTIALS = 32768  # For one image. Each program of the second launch reads them all.
MIN_CHUNK_PIXELS = 64
_SIZES = ["pixel_count", "chunk_pixels", "vectors_per_pixel", "hidden_size"]


@triton.jit
def _get_tile(
    pixel_count: tl.tensor, chunk_pixels: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's image, the programs of an image, and this program's channels, first pixel and pixels."""
    grid_c = (channels + BLOCK_C - 1) // BLOCK_C
    program_count = (pixel_count + chunk_pixels - 1) // chunk_pixels * grid_c
    image, pid = tl.program_id(0) // program_count, tl.program_id(0) % program_count
    start_m = pid // grid_c * chunk_pixels
    offs_c = pid % grid_c * BLOCK_C + tl.arange(0, BLOCK_C)
    first_pixel = image.to(tl.int64) * pixel_count + start_m
    return image, program_count, offs_c, first_pixel, tl.minimum(chunk_pixels, pixel_count - start_m)


@triton.jit(do_not_specialize=_SIZES)
def _squeeze_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, partials_ptr: tl.tensor,
    pixel_count: tl.int32, chunk_pixels: tl.int32, vectors_per_pixel: tl.int32, hidden_size: tl.int32,
    VEC_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write this program's row of `partials_ptr`: its part of the first layer's product."""
    channels, padded_size = (
        vectors_per_pixel * VEC_SIZE,
        (hidden_size + BLOCK_HIDDEN - 1) // BLOCK_HIDDEN * BLOCK_HIDDEN,
    )
    _, _, offs_c, first_pixel, row_count = _get_tile(pixel_count, chunk_pixels, channels)
    offs_m, offs_h = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_HIDDEN)
    w_ptrs = w_ptr + offs_c[:, None] * padded_size + offs_h[None, :]
    weight = tl.load(w_ptrs)  # Each block of weights is loaded one step before its use, which hides the latency.
    x_ptr += first_pixel * channels
    acc = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
    pdl_wait_and_trigger(USE_PDL)
    while row_count > 0:
        mask = (offs_m < row_count) & (offs_c < channels)[None, :]
        acc += tl.load(x_ptr + (offs_m * channels + offs_c[None, :]), mask=mask, other=0).to(tl.float32)
        x_ptr += BLOCK_M * channels
        row_count -= BLOCK_M
    mean = tl.sum(acc, axis=0)[:, None] / pixel_count
    start_h = 0
    while start_h < padded_size:
        next_weight = tl.load(w_ptrs + tl.minimum(start_h + BLOCK_HIDDEN, padded_size - BLOCK_HIDDEN))
        row_ptr = partials_ptr + tl.program_id(0).to(tl.int64) * padded_size
        tl.store(row_ptr + start_h + offs_h, tl.sum(mean * weight.to(tl.float32), axis=0))
        weight = next_weight
        start_h += BLOCK_HIDDEN


@triton.jit(do_not_specialize=_SIZES)
def _excite_kernel(
    x_ptr: tl.tensor, partials_ptr: tl.tensor, bias_ptr: tl.tensor, second_w_ptr: tl.tensor, second_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    activation_scalars: tl.tuple, gate_scalars: tl.tuple, out_multiplier: tl.float32,
    pixel_count: tl.int32, chunk_pixels: tl.int32, vectors_per_pixel: tl.int32, hidden_size: tl.int32,
    ACTIVATION: tl.constexpr, GATE: tl.constexpr, VEC_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    channels, padded_size = (
        vectors_per_pixel * VEC_SIZE,
        (hidden_size + BLOCK_HIDDEN - 1) // BLOCK_HIDDEN * BLOCK_HIDDEN,
    )
    image, program_count, offs_c, first_pixel, row_count = _get_tile(pixel_count, chunk_pixels, channels)
    offs_m, offs_p = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, MAX_PROGRAMS)[:, None]
    offs, mask_c = offs_m * channels + offs_c[None, :], (offs_c < channels)[None, :]
    partials_ptrs = partials_ptr + image.to(tl.int64) * program_count * padded_size + offs_p * padded_size
    x_ptr += first_pixel * channels
    out_ptr += first_pixel * channels
    logits = tl.load((bias_ptr if second_w_ptr is None else second_bias_ptr) + offs_c)
    pdl_wait_and_trigger(USE_PDL)
    value = tl.load(x_ptr + offs, mask=(offs_m < row_count) & mask_c, other=0)  # In flight while the gate is computed.
    if second_w_ptr is None:
        logits += tl.sum(tl.load(partials_ptrs + offs_c[None, :], mask=offs_p < program_count, other=0), axis=0)
    else:
        padded_channels = (channels + BLOCK_HIDDEN - 1) // BLOCK_HIDDEN * BLOCK_HIDDEN
        acc = tl.zeros([BLOCK_HIDDEN, BLOCK_C], tl.float32)
        start_h = 0
        while start_h < hidden_size:
            offs_h = start_h + tl.arange(0, BLOCK_HIDDEN)
            weight = tl.load(second_w_ptr + offs_h[:, None] * padded_channels + offs_c[None, :])
            is_needed = (offs_p < program_count) & (offs_h < (hidden_size + 7) // 8 * 8)[None, :]
            hidden = tl.sum(tl.load(partials_ptrs + offs_h[None, :], mask=is_needed, other=0), axis=0)
            hidden = (hidden + tl.load(bias_ptr + offs_h))[:, None]
            hidden = evaluate_expression((hidden,), activation_scalars, ACTIVATION)
            acc += tl.where((offs_h < hidden_size)[:, None], hidden, 0) * weight.to(tl.float32)
            start_h += BLOCK_HIDDEN
        logits += tl.sum(acc, axis=0)
    gate = evaluate_expression((logits[None, :],), gate_scalars, GATE) * out_multiplier
    while row_count > 0:
        x_ptr += BLOCK_M * channels
        next_value = tl.load(x_ptr + offs, mask=(offs_m < row_count - BLOCK_M) & mask_c, other=0)
        gated = downcast_output(value.to(tl.float32) * gate, False, out_ptr.dtype.element_ty)
        tl.store(out_ptr + offs, gated, mask=(offs_m < row_count) & mask_c)
        value = next_value
        out_ptr += BLOCK_M * channels
        row_count -= BLOCK_M


def squeeze_excite(workspace: Workspace, params: SqueezeExciteParams, x: Tensor, output: Tensor) -> None:
    """Write the gated `x` to `output`, which may alias it. Both are channels-last, with up to `MAX_CHANNELS`."""
    batch_size, channels, height, width = x.shape
    grid_c, padded_size = ceil_div(channels, BLOCK_C.value), params.weight.shape[1]
    read_size = BLOCK_C.value if params.second_weight is None else params.hidden_size
    max_chunks = max(1, min(MAX_PROGRAMS.value, MAX_PARTIALS // read_size) // grid_c)
    chunk_pixels = max(MIN_CHUNK_PIXELS, ceil_div(height * width, max_chunks))
    grid = (batch_size * ceil_div(height * width, chunk_pixels) * grid_c,)
    partials, vec_size = workspace.empty((*grid, padded_size), torch.float32), math.gcd(channels, MAX_VEC_SIZE)
    sizes = dict(zip(_SIZES, (height * width, chunk_pixels, channels // vec_size, params.hidden_size), strict=True))
    workspace.launch(_squeeze_kernel, grid, x, params.weight, partials, **sizes, VEC_SIZE=vec_size, num_warps=8)
    workspace.launch(
        _excite_kernel, grid, x, partials, params.bias, params.second_weight, params.second_bias, output,
        activation_scalars=params.activation.scalars or None, gate_scalars=params.gate.scalars or None,
        out_multiplier=params.out_multiplier, **sizes,
        ACTIVATION=params.activation.instructions, GATE=params.gate.instructions, VEC_SIZE=vec_size, num_warps=8,
    )  # fmt: skip
    workspace.release(partials)
