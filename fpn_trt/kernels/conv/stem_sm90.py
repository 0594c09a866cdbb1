"""The 64-channel stem for Hopper, in Gluon. `kernels.conv.stem` describes what is fused.

The five input rows that two output rows read stay in registers, as the A operands of one asynchronous series of
`wgmma`. Each warp pools a strip of its own, so the loop needs no barrier and no shared memory but the weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fpn_trt.kernels.conv.stem_pooling import finish_output, get_upper_bound, pool_rows, split_columns
from fpn_trt.kernels.conv.vectors_sm90 import (
    BLOCK,
    convert_to_operand,
    get_vector_layout,
    load_weight,
    make_accumulator,
    scale_accumulator,
)
from fpn_trt.kernels.launch.pdl import pdl_wait_and_trigger

WARP_WIDTH = gl.constexpr(7)  # The pooling windows within a warp's 16 columns.
STRIP_WIDTH = gl.constexpr(4 * WARP_WIDTH)
PIXEL_WORDS = gl.constexpr(8)  # 16 FP16 channels.
_SHUFFLE_FROM_NEXT_ROW = gl.constexpr("shfl.sync.down.b32 $0, $1, 4, 31, -1;")  # Four threads share a row.


@gluon.jit
def _get_columns(start_x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the convolution's column for each row of a tile, in the order that `split_columns` needs."""
    offs_m = gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    return 2 * (start_x + offs_m // 16 * WARP_WIDTH + offs_m % 8) - 1 + offs_m // 8 % 2


@gluon.jit
def _load_row(source: gl.tuple, y: gl.tensor) -> gl.tensor:
    """Return a row as 32-bit words. A loop would carry FP16 values in a register each, and pack them again."""
    word_ptrs, mask, in_h, in_w = source
    return gl.load(word_ptrs + y * in_w * PIXEL_WORDS, mask & (y >= 0) & (y < in_h), 0)


@gluon.jit
def _unpack_row(words: gl.tensor, acc: gl.tensor) -> gl.tensor:
    halves = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.float16, gl.float16), True, 1)
    return convert_to_operand(gl.join(halves[0], halves[1]).reshape(BLOCK, BLOCK), acc)


@gluon.jit
def _multiply_rows(rows: gl.tuple, w_smem: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Start the products of one output row, which reads the first four of `rows`."""
    pending = hopper.warpgroup_mma_init(acc)
    for tap in gl.static_range(4):
        weight = w_smem.index(tap).permute((1, 0))
        pending = hopper.warpgroup_mma(rows[tap], weight, pending, use_acc=tap > 0, is_async=True)
    return pending


@gluon.jit(do_not_specialize=["block_h", "in_h", "in_w"])
def stem_sm90_kernel(
    x_ptr: gl.tensor, w_desc: gl.tensor, bias_ptr: gl.tensor, out_ptr: gl.tensor,
    block_h: gl.int32, in_h: gl.int32, in_w: gl.int32, out_offset: gl.float32, out_multiplier: gl.float32,
    USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    """Compute `block_h` rows of `STRIP_WIDTH` pooled columns. Grid: (strips, row blocks, batch)."""
    weights_loaded = mbarrier.allocate_mbarrier()
    mbarrier.init(weights_loaded, 1)
    w_smem = load_weight(w_desc, weights_loaded, 4, 1)
    LAYOUT: gl.constexpr = get_vector_layout(BLOCK, 16)
    start_x, start_y, image = gl.program_id(0) * STRIP_WIDTH, gl.program_id(1) * block_h, gl.program_id(2).to(gl.int64)
    out_h, out_w = (in_h + 1) // 2, (in_w + 1) // 2
    conv_x, zeros = _get_columns(start_x, LAYOUT), make_accumulator(BLOCK, gl.float16)
    WORD_LAYOUT: gl.constexpr = get_vector_layout(BLOCK // 2, 32)
    offs_word = gl.arange(0, BLOCK // 2, gl.SliceLayout(0, WORD_LAYOUT))[None, :]
    first_x = _get_columns(start_x, WORD_LAYOUT) - 2
    input_x, image_ptr = first_x + offs_word // PIXEL_WORDS, x_ptr + image * in_h * in_w * 16
    word_ptrs = image_ptr.to(gl.pointer_type(gl.int32)) + (first_x * PIXEL_WORDS + offs_word)
    source = word_ptrs, (input_x >= 0) & (input_x < in_w), in_h, in_w
    pdl_wait_and_trigger(USE_PDL)

    # The convolution's row y reads the input rows y - 2 to y + 1. The first iteration only computes `above`.
    rows = [_load_row(source, 2 * start_y + offset) for offset in (-4, -3, -2, -1, 0)]
    above = gl.zeros([BLOCK, BLOCK], gl.float16, LAYOUT)
    mbarrier.wait(weights_loaded, 0)
    for out_y in range(start_y - 1, gl.minimum(start_y + block_h, out_h)):
        y = 2 * out_y
        operands = [_unpack_row(row, zeros) for row in rows]
        pending = [_multiply_rows(operands, w_smem, zeros), _multiply_rows(operands[1:], w_smem, zeros)]
        results = hopper.warpgroup_mma_wait(0, pending + operands)
        rows = [rows[2], rows[3], rows[4], _load_row(source, y + 3), _load_row(source, y + 4)]
        middle = scale_accumulator(results[0], bias_ptr, BLOCK, gl.float16).to(gl.float16)
        below = scale_accumulator(results[1], bias_ptr, BLOCK, gl.float16).to(gl.float16)
        below = gl.minimum(below, get_upper_bound((y >= 0) & (y + 1 < in_h))).to(gl.float16)
        left, center = split_columns(pool_rows(above, middle, below, get_upper_bound((conv_x >= 0) & (conv_x < in_w))))
        above = below
        right = gl.inline_asm_elementwise(_SHUFFLE_FROM_NEXT_ROW, "=r,r", [left], gl.float16, False, 2)
        maximum = gl.maximum(gl.maximum(left, center), right)
        output = finish_output(maximum, out_offset, out_multiplier, out_ptr.dtype.element_ty)
        offs_window = gl.arange(0, BLOCK // 2, gl.SliceLayout(1, output.type.layout))[:, None]
        offs_n = gl.arange(0, BLOCK, gl.SliceLayout(0, output.type.layout))[None, :]
        out_x = start_x + offs_window // 8 * WARP_WIDTH + offs_window % 8
        out_ptrs = out_ptr + (image * out_h + out_y) * out_w * BLOCK + (out_x * BLOCK + offs_n)
        gl.store(out_ptrs, output, (offs_window % 8 < WARP_WIDTH) & (out_x < out_w) & (out_y >= start_y))
