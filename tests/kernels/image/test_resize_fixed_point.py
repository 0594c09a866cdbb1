"""The fixed-point resize and the square's color, in the kernel and in its eager equivalent, against OpenCV."""

import numpy as np
import pytest
import torch

from fpn_trt.executors.interface import InputFormat
from fpn_trt.graph.passes.space_to_depth import pack_images
from fpn_trt.runtime.transfer import create_transfer
from fpn_trt.schema.preprocessing import Preprocessing
from tests.support.devices import KERNEL_DEVICE, make_workspace

cv2 = pytest.importorskip("cv2")
pytest.importorskip("triton")
COLOR, SQUARE_SIZE = (114, 20, 200), 32
PREPROCESSING = Preprocessing(
    mean=[0] * 3, std=[1 / 255] * 3, fixed_point=True, square_size=SQUARE_SIZE, square_color=np.divide(COLOR, 255)
)


@pytest.mark.parametrize("use_triton", [False, True], ids=["eager", "triton"])
@pytest.mark.parametrize(
    ("size", "resized_size", "packed"),
    [((7, 9), (25, 32), True), ((40, 64), (20, 32), False), ((1501, 977), (32, 21), True), ((1, 3), (11, 32), True)],
)
def test_write_images_gives_bytes_of_opencv_in_colored_square(size, resized_size, packed, use_triton):
    array = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    square = np.full((SQUARE_SIZE, SQUARE_SIZE, 3), COLOR, np.float32)
    square[: resized_size[0], : resized_size[1]] = cv2.resize(array, resized_size[::-1])
    workspace, input_format = make_workspace(), InputFormat(3, packed=packed)
    actual, expected = (input_format.allocate(workspace, (1, SQUARE_SIZE, SQUARE_SIZE)).fill_(-1) for _ in range(2))
    image, square = (torch.from_numpy(item).to(KERNEL_DEVICE).permute(2, 0, 1) for item in (array, square))
    pack_images(square[None], expected) if packed else expected.copy_(square)
    image_info = torch.zeros(1, 4, device=KERNEL_DEVICE)
    create_transfer(workspace, input_format, use_triton=use_triton).write_images(
        [image], [resized_size], PREPROCESSING, actual, image_info, image_info.int()[:, :2]
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    assert image_info[0].tolist() == pytest.approx([SQUARE_SIZE, SQUARE_SIZE, *np.divide(size, resized_size)])
