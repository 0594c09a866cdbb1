"""Write images into an executor's input and copy results from its memory, with Triton kernels or with torch."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fpn_trt.executors.interface import InputFormat
from fpn_trt.graph.passes.space_to_depth import pack_images
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.resize import resize_planes
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Size


def get_max_pixel_value(preprocessing: Preprocessing) -> float:
    """Return the float pixel value above which an image is far outside the model's normalization statistics."""
    statistics = zip(preprocessing.mean, preprocessing.std, strict=True)
    return preprocessing.white * max(2.0, *(2 * (abs(mean) + 3 * std) for mean, std in statistics))


def compute_pixel_flags(image: Tensor, preprocessing: Preprocessing) -> tuple[bool, bool]:
    """Return whether any pixel of `image` exceeds `get_max_pixel_value`, and whether any is not finite."""
    peak = torch.stack(torch.aminmax(image)).abs().max().item() if image.is_floating_point() else 0
    return peak > get_max_pixel_value(preprocessing), not peak < torch.inf


def _fill_padding(batch: Tensor, preprocessing: Preprocessing) -> None:
    """Fill the (N, channels, height, width) `batch` with the normalized padding color."""
    batch.zero_()
    for channel, value in enumerate(preprocessing.normalized_padding or ()):
        batch[:, channel] = value


def _write_normalized(image: Tensor, preprocessing: Preprocessing, output: Tensor, *, reverse_channels: bool) -> None:
    """Resize and normalize `image` into `output` by channel, so that a large image is never wholly in FP32."""
    planes = image.unbind()[:: -1 if reverse_channels else 1]
    resized_planes = resize_planes(planes, (output.shape[1], output.shape[2]), preprocessing)
    for channel, (mean, std) in enumerate(zip(preprocessing.mean, preprocessing.std, strict=True)):
        output[channel] = (next(resized_planes) - mean) / std


def make_normalized_batch(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return the backbone's (1, channels, height, width) FP32 input for one RGB `image`."""
    height, width = preprocessing.get_resized_size(*image.shape[1:])
    batch = torch.empty(
        1,
        preprocessing.channels,
        *preprocessing.get_padded_size([(height, width)]),
        dtype=torch.float32,
        device=image.device,
    )
    _fill_padding(batch, preprocessing)
    _write_normalized(image, preprocessing, batch[0, :, :height, :width], reverse_channels=preprocessing.bgr)
    return batch


class TorchTransfer:
    def __init__(self, workspace: Workspace, input_format: InputFormat) -> None:
        self._workspace, self._input_format = workspace, input_format

    def write_images(
        self, images: Sequence[Tensor], sizes: Sequence[Size], preprocessing: Preprocessing, batch: Tensor,
        image_info: Tensor, error_flags: Tensor, original_sizes: Sequence[Size] = (), *, reverse_channels: bool = False,
    ) -> None:  # fmt: skip
        """Resize (channels, height, width) `images` to `sizes`, normalize and pad them into `batch`.

        Each image gets a row of `image_info` and of `error_flags`. The latter is zeroed int32 on the host: column 0 is
        set for a pixel above `get_max_pixel_value`, and column 1 for one that is not finite. `original_sizes` are the
        sizes that results are scaled to, if not the images' own.
        """
        scale = 2 if self._input_format.packed else 1
        unpacked = (
            batch.new_empty(len(images), preprocessing.channels, scale * batch.shape[2], scale * batch.shape[3])
            if scale > 1
            else batch
        )
        _fill_padding(unpacked, preprocessing)
        for index, (image, (height, width)) in enumerate(zip(images, sizes, strict=True)):
            _write_normalized(
                image, preprocessing, unpacked[index, :, :height, :width], reverse_channels=reverse_channels
            )
            error_flags[index] = torch.tensor(compute_pixel_flags(image, preprocessing))
            original = original_sizes[index] if original_sizes else image.shape[1:]
            numerators = [*preprocessing.get_clipping_size((height, width)), *original]
            image_info[index] = torch.tensor(numerators, dtype=torch.float32) / torch.tensor([1, 1, height, width])
        if scale > 1:
            pack_images(unpacked, batch)

    def write_batch(self, images: Tensor, batch: Tensor) -> None:
        """Copy normalized `images` of any strides and float dtype into `batch`."""
        if self._input_format.packed:
            pack_images(images, batch)
        else:
            batch.copy_(images)

    def copy_maps(self, maps: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Return contiguous copies of `maps` in `dtype`, which the caller owns."""
        must_copy = maps[0].is_cuda or len({feature_map.data_ptr() for feature_map in maps}) < len(maps)
        return [feature_map.to(dtype, copy=must_copy, memory_format=torch.contiguous_format) for feature_map in maps]

    def copy_all(self, sources: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        for source, output in zip(sources, outputs, strict=True):
            output.copy_(source, non_blocking=True)


class TritonTransfer(TorchTransfer):
    _preprocessing: Preprocessing | None = None

    def __init__(self, workspace: Workspace, input_format: InputFormat) -> None:
        from fpn_trt.kernels.image import preprocess  # Imports Triton, which is optional.

        super().__init__(workspace, input_format)
        self._image_kernels = preprocess

    def write_images(
        self, images: Sequence[Tensor], sizes: Sequence[Size], preprocessing: Preprocessing, batch: Tensor,
        image_info: Tensor, error_flags: Tensor, original_sizes: Sequence[Size] = (), *, reverse_channels: bool = False,
    ) -> None:  # fmt: skip
        if preprocessing is not self._preprocessing:
            self._preprocess = self._image_kernels.Preprocessor(
                preprocessing.mean,
                preprocessing.std,
                get_max_pixel_value(preprocessing),
                packed=self._input_format.packed,
                white_level=preprocessing.white,
                antialias=preprocessing.antialias,
                premultiply_alpha=preprocessing.premultiply_alpha,
                fixed_point=preprocessing.fixed_point,
                padding=preprocessing.normalized_padding,
            )
            self._preprocessing = preprocessing
        for index, image in enumerate(images):
            original = original_sizes[index] if original_sizes else None
            self._preprocess(
                self._workspace,
                image,
                sizes[index],
                batch,
                image_info,
                error_flags,
                index,
                flip_channels=reverse_channels,
                original_size=original,
            )

    def write_batch(self, images: Tensor, batch: Tensor) -> None:
        if self._input_format.packed:
            self._image_kernels.pack_images(self._workspace, images, batch)
        else:
            batch.copy_(images)

    def copy_maps(self, maps: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        from fpn_trt.kernels.copy import copy_to_nchw
        from fpn_trt.kernels.launch.pyramid import is_channels_last

        outputs = [feature_map.new_empty(feature_map.shape, dtype=dtype) for feature_map in maps]
        groups = defaultdict[object, list[int]](list)
        for index, feature_map in enumerate(maps):
            if is_channels_last(feature_map, feature_map.stride(3)):
                groups[feature_map.shape[:2], feature_map.stride(3), feature_map.dtype].append(index)
            else:
                outputs[index].copy_(feature_map)
        for group in groups.values():
            copy_to_nchw(self._workspace, [maps[index] for index in group], [outputs[index] for index in group])
        return outputs

    def copy_all(self, sources: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        from fpn_trt.kernels.copy import copy_tensors

        copy_tensors(self._workspace, sources, outputs)


def create_transfer(workspace: Workspace, input_format: InputFormat, *, use_triton: bool) -> TorchTransfer:
    return (TritonTransfer if use_triton else TorchTransfer)(workspace, input_format)
