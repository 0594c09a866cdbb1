"""The sampling of a deformable convolution. It writes each output pixel's taps as the input of a 1x1 convolution.

Bilinear samples cannot be copied asynchronously into a GEMM's pipeline, so a fused kernel would stall its tensor cores
on each tap. Stored separately, they mostly stay in L2, and the product runs on the tuned convolution kernels.
"""

import triton
import triton.language as tl
from torch import Tensor

from fpn_trt.kernels.conv.implicit_gemm import unravel_pixel_index
from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils.arithmetic import ceil_div

BLOCK_M, BLOCK_C = 16, 64  # Each of 128 threads takes one vector of one sample.


@triton.jit(do_not_specialize=["pixel_count", "in_h", "in_w", "out_h", "out_w"])
def _deform_sample_kernel(
    x_ptr: tl.tensor, offset_ptr: tl.tensor, mask_ptr: tl.tensor, out_ptr: tl.tensor,
    pixel_count: tl.int32, in_h: tl.int32, in_w: tl.int32, out_h: tl.int32, out_w: tl.int32,
    C: tl.constexpr, GROUP_SIZE: tl.constexpr, OFFSET_GROUP_COUNT: tl.constexpr, GEOMETRY: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `BLOCK_M` samples. They are numbered by output pixel, offset group and tap, as the masks are."""
    TAP_COUNT: tl.constexpr = GEOMETRY.kernel_h * GEOMETRY.kernel_w
    SAMPLES_PER_PIXEL: tl.constexpr = OFFSET_GROUP_COUNT * TAP_COUNT
    OFFSET_GROUP_SIZE: tl.constexpr = C // OFFSET_GROUP_COUNT
    # Surplus threads repeat the last sample.
    sample = tl.minimum(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), pixel_count * SAMPLES_PER_PIXEL - 1)[
        :, None
    ]
    pixel, offset_group, tap = sample // SAMPLES_PER_PIXEL, sample // TAP_COUNT % OFFSET_GROUP_COUNT, sample % TAP_COUNT
    image, out_y, out_x = unravel_pixel_index(pixel, out_h, out_w)
    tap_y = out_y * GEOMETRY.stride - GEOMETRY.pad_top + tap // GEOMETRY.kernel_w * GEOMETRY.dilation
    tap_x = out_x * GEOMETRY.stride - GEOMETRY.pad_left + tap % GEOMETRY.kernel_w * GEOMETRY.dilation
    pdl_wait_and_trigger(USE_PDL)
    offset_ptrs = offset_ptr + 2 * sample.to(tl.int64)
    top, fraction_y = _split_coordinate(tap_y, tl.load(offset_ptrs))
    left, fraction_x = _split_coordinate(tap_x, tl.load(offset_ptrs + 1))
    weight_top, weight_bottom = 1 - fraction_y, fraction_y
    if mask_ptr is not None:
        modulation = tl.load(mask_ptr + sample).to(tl.float32)
        weight_top, weight_bottom = weight_top * modulation, weight_bottom * modulation
    has_top, has_bottom = (top >= 0) & (top < in_h), (top >= -1) & (top + 1 < in_h)
    has_left, has_right = (left >= 0) & (left < in_w), (left >= -1) & (left + 1 < in_w)
    x_ptrs = x_ptr + ((image * in_h + top).to(tl.int64) * in_w + left) * C
    out_ptrs = out_ptr + (pixel.to(tl.int64) * (TAP_COUNT * C) + tap * GROUP_SIZE)
    for start in tl.range(0, OFFSET_GROUP_SIZE, BLOCK_C, num_stages=1, loop_unroll_factor=2):
        offs_c = start + tl.arange(0, BLOCK_C)[None, :]
        channel, mask_c = offset_group * OFFSET_GROUP_SIZE + offs_c, offs_c < OFFSET_GROUP_SIZE
        top_left = tl.load(x_ptrs + channel, mask=mask_c & has_top & has_left, other=0)
        top_right = tl.load(x_ptrs + channel + C, mask=mask_c & has_top & has_right, other=0)
        bottom_left = tl.load(x_ptrs + channel + in_w * C, mask=mask_c & has_bottom & has_left, other=0)
        bottom_right = tl.load(x_ptrs + channel + (in_w + 1) * C, mask=mask_c & has_bottom & has_right, other=0)
        value = top_left.to(tl.float32) * (weight_top * (1 - fraction_x))
        value += top_right.to(tl.float32) * (weight_top * fraction_x)
        value += bottom_left.to(tl.float32) * (weight_bottom * (1 - fraction_x))
        value += bottom_right.to(tl.float32) * (weight_bottom * fraction_x)
        offs_out = channel // GROUP_SIZE * ((TAP_COUNT - 1) * GROUP_SIZE) + channel
        tl.store(out_ptrs + offs_out, value.to(tl.float16), mask=mask_c)


@triton.jit
def _split_coordinate(position: tl.tensor, offset: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the integer part and the fraction of `position + offset`. An infinite offset is outside every map."""
    finite = tl.clamp(offset.to(tl.float32), -65536.0, 65536.0)
    whole = tl.floor(finite)
    return position + whole.to(tl.int32), finite - whole


def sample_deformed(
    workspace: Workspace, x: Tensor, offsets: Tensor, mask: Tensor | None, output: Tensor,
    *, geometry: ConvGeometry, group_count: int,
) -> None:  # fmt: skip
    """Write the samples of `x` to `output`, whose channels are ordered by group, tap, and channel in the group.

    All are channels-last FP16 maps. `offsets` and `mask` are those of ONNX's DeformConv, with the size of `output`.
    """
    batch_size, offset_channels, out_h, out_w = offsets.shape
    workspace.launch(
        _deform_sample_kernel, (ceil_div(offsets.numel() // 2, BLOCK_M),), x, offsets, mask, output,
        pixel_count=batch_size * out_h * out_w, in_h=x.shape[2], in_w=x.shape[3], out_h=out_h, out_w=out_w,
        C=x.shape[1], GROUP_SIZE=x.shape[1] // group_count,
        OFFSET_GROUP_COUNT=offset_channels // (2 * geometry.tap_count), GEOMETRY=geometry,
        BLOCK_M=BLOCK_M, BLOCK_C=BLOCK_C,
    )  # fmt: skip
