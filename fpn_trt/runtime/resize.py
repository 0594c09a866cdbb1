"""Resize an image with torch or Pillow, without the Triton kernels."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Size

STRIP_PIXELS = 1 << 22  # A larger plane is resized horizontally in strips, so that it is never wholly in FP32.


def resize_planes(planes: Sequence[Tensor], size: Size, preprocessing: Preprocessing) -> Iterator[Tensor]:
    """Resize the (height, width) `planes` of one image to `size`, and yield each as FP32 in which white is 1."""
    # Premultiplication is lossy, and Pillow skips it for an image that already has the size.
    if not (preprocessing.premultiply_alpha and planes[0].dtype == torch.uint8 and planes[0].shape != size):
        return (resize_plane(plane, size, preprocessing) for plane in planes)
    mode, premultiplied_mode = ("LA", "La") if len(planes) == 2 else ("RGBA", "RGBa")
    pil_image = Image.merge(mode, [_to_pil_image(plane) for plane in planes]).convert(premultiplied_mode)
    bands = _resize_pil_image(pil_image, size).convert(mode).split()
    return (_to_float_plane(band, planes[0].device) for band in bands)


def resize_plane(plane: Tensor, size: Size, preprocessing: Preprocessing) -> Tensor:
    """Resize a uint8 or float (height, width) `plane` to `size`, and return FP32 in which white is 1."""
    height, width = size
    if plane.dtype == torch.uint8 and preprocessing.antialias:  # Torch's filter rounds differently from Pillow's.
        return _to_float_plane(_resize_pil_image(_to_pil_image(plane), size), plane.device)
    if plane.dtype == torch.uint8 and preprocessing.fixed_point:
        return _resize_fixed_point(plane, size).float() / 255

    def resize_rows(rows: Tensor, row_count: int) -> Tensor:
        batch = rows[None, None].float()
        return interpolate(batch, (row_count, width), mode="bilinear", antialias=preprocessing.antialias)[0, 0]

    rows, strip_height = plane, max(1, STRIP_PIXELS // plane.shape[1])
    if len(plane) > strip_height:  # Separately allocated results would stop the allocator from reusing strip memory.
        rows = plane.new_empty(len(plane), width, dtype=torch.float32)
        for strip, output in zip(plane.split(strip_height), rows.split(strip_height), strict=True):
            output.copy_(resize_rows(strip, len(strip)))
    return resize_rows(rows, height) / (255 if plane.dtype == torch.uint8 else preprocessing.white)


def _compute_fixed_point_taps(
    in_size: int, out_size: int, device: torch.device, *, clamp_coordinates: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the input indices and the 11-bit weights of both taps of each of `out_size` pixels, as OpenCV does."""
    centers = torch.arange(out_size, dtype=torch.float64, device=device) + 0.5
    coordinates = (centers * (1 / (out_size / in_size)) - 0.5).float()
    coordinates = coordinates.clamp(0, in_size - 1) if clamp_coordinates else coordinates
    low = coordinates.floor()
    taps = (low, 1 - (coordinates - low)), (low + 1, coordinates - low)
    return [(index.long().clamp(0, in_size - 1), (2048 * weight).round().int()) for index, weight in taps]


def _resize_fixed_point(plane: Tensor, size: Size) -> Tensor:
    """Return the bytes of OpenCV's `INTER_LINEAR` resize of a uint8 (height, width) `plane`, as int32."""
    column_taps = _compute_fixed_point_taps(plane.shape[1], size[1], plane.device, clamp_coordinates=True)
    output = plane.new_full(size, 2, dtype=torch.int32)
    row_taps = _compute_fixed_point_taps(len(plane), size[0], plane.device, clamp_coordinates=False)
    for row_indices, row_weights in row_taps:
        rows = plane[row_indices]
        left, right = (rows[:, indices] * weights for indices, weights in column_taps)
        output += ((left + right) >> 4) * row_weights[:, None] >> 16
    return output >> 2


def _to_pil_image(plane: Tensor) -> Image.Image:
    return Image.fromarray(plane.contiguous().cpu().numpy())


def _to_float_plane(pil_image: Image.Image, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(pil_image)).to(device).float() / 255


def _resize_pil_image(pil_image: Image.Image, size: Size) -> Image.Image:
    """Resize horizontally first, as the kernel does. Pillow 13 resizes a tall image vertically first."""
    for row_count in pil_image.height, size[0]:
        pil_image = pil_image.resize((size[1], row_count), Image.Resampling.BILINEAR)
    return pil_image
