"""Resize an image on its device, for a model whose own code then normalizes and pads it."""

from functools import lru_cache

import torch
from torch import Tensor

from fpn_trt.executors.interface import InputFormat
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.transfer import TorchTransfer, create_transfer
from fpn_trt.schema.preprocessing import Preprocessing


def resize_image(image: Tensor, preprocessing: Preprocessing, platform: Platform, *, reverse_channels: bool) -> Tensor:
    """Return the (channels, height, width) `image` at the size that `preprocessing` gives, as FP32 from 0 to 255."""
    transfer, unnormalized = _create_transfer(preprocessing, platform)
    size = preprocessing.get_resized_size(*image.shape[1:])
    batch = image.new_empty(1, preprocessing.channels, *size, dtype=torch.float32)
    image_info, pixel_flags = batch.new_empty(1, 4), batch.new_empty(1, 2, dtype=torch.int32)
    transfer.write_images(
        [image], [size], unnormalized, batch, image_info, pixel_flags, reverse_channels=reverse_channels
    )
    return batch[0]


@lru_cache(maxsize=16)
def _create_transfer(preprocessing: Preprocessing, platform: Platform) -> tuple[TorchTransfer, Preprocessing]:
    channels, workspace = preprocessing.channels, Workspace(platform.device, platform.device_info)
    unnormalized = preprocessing.model_copy(update={"mean": (0.0,) * channels, "std": (1 / 255,) * channels})
    return create_transfer(workspace, InputFormat(channels), use_triton=platform.device_info is not None), unnormalized
