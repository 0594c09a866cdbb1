"""Rewrite a stride-2 stem with a space-to-depth input, so that it has enough channels for the tensor cores.

A k x k stride-2 convolution on up to 4 channels equals a stride-1 convolution with half the kernel size on an image
whose 2x2 pixel blocks are folded into channels. The packed input is (batch, 16, height / 2, width / 2), with channel `8
* dy + 4 * dx + color` and zeros for missing colors. An odd height or width is zero-padded by one.
"""

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from fpn_trt.graph.ir import INPUT_NAME, Graph, get_attribute, is_batch_size, make_value_info, set_attributes
from fpn_trt.utils.aliases import Shape
from fpn_trt.utils.arithmetic import ceil_div

PACKED_CHANNELS = 16


def pack_stem(graph: Graph) -> bool:
    """Rewrite `graph` to take the packed input, and return True. Return False if its stem is not supported."""
    graph.sort_and_prune_nodes()
    consumers = [node for node in graph.get_consumers(INPUT_NAME) if not is_batch_size(node)]
    stem = consumers[0] if len(consumers) == 1 else None
    if stem is None or stem.op_type != "Conv" or stem.input[1] not in graph.constants:
        return False
    weight = graph.constants[stem.input[1]]
    out_channels, in_channels, kernel_size = weight.shape[:3]
    geometry = [get_attribute(stem, name, [1, 1]) for name in ("strides", "dilations", "pads")]
    if (
        weight.shape[2:] not in ((3, 3), (7, 7))
        or in_channels > 4
        or geometry != [[2, 2], [1, 1], [kernel_size // 2] * 4]
    ):
        return False
    if get_attribute(stem, "group", 1) != 1:
        return False
    packed_size = (kernel_size + 1) // 2
    blocks = np.pad(weight, [(0, 0), (0, 4 - in_channels), (1, 0), (1, 0)]).reshape(
        out_channels, 4, packed_size, 2, packed_size, 2
    )
    packed = blocks.transpose(0, 3, 5, 1, 2, 4).reshape(out_channels, PACKED_CHANNELS, packed_size, packed_size)
    stem.input[1] = graph.add_constant(f"{stem.name}/packed", packed)
    pad_begin, pad_end = packed_size // 2, packed_size // 2 - 1
    set_attributes(
        stem, strides=[1, 1], kernel_shape=[packed_size, packed_size], pads=[pad_begin, pad_begin, pad_end, pad_end]
    )
    graph.inputs = [make_value_info(INPUT_NAME, ["batch", PACKED_CHANNELS, "rows", "columns"])]
    return True


def get_strided_shape(shape: Shape, channels: int, stride: int) -> tuple[int, int, int, int]:
    """Return the NCHW shape of a map at `stride` for an image batch of `shape`. A packed input has stride 2."""
    batch, height, width = shape
    return batch, channels, ceil_div(height, stride), ceil_div(width, stride)


def pack_images(images: Tensor, target: Tensor) -> None:
    """Copy (batch, channels, height, width) `images` of any strides and dtype into the packed input `target`."""
    (batch, _, packed_h, packed_w), in_channels = target.shape, images.shape[1]
    if (padding := (0, images.shape[3] % 2, 0, images.shape[2] % 2)) != (0, 0, 0, 0):
        images = pad(images, padding)
    blocks = images.view(batch, in_channels, packed_h, 2, packed_w, 2).permute(0, 3, 5, 1, 2, 4)
    target.zero_().view(batch, 2, 2, 4, packed_h, packed_w)[:, :, :, :in_channels].copy_(blocks)
