"""The JSON encoding of COCO results."""

import json

import numpy as np
import pytest

from fpn_trt.data import coco, rle
from fpn_trt.data.host_detections import HostDetections


@pytest.mark.parametrize("row_count", [0, 1, 3])
@pytest.mark.parametrize("has_masks", [False, True])
def test_encode_rows_returns_one_json_object_for_each_row(row_count, has_masks):
    generator = np.random.default_rng(0)
    masks = [rle.from_bitmap(generator.random((20, 30)) > 0.5) for _ in range(row_count)] if has_masks else None
    detections = HostDetections(generator.random((row_count, 4)), np.ones(row_count), np.arange(row_count), None, masks)
    rows = coco.make_rows(detections, (20, 30), frame=2)
    encoded_rows = coco.encode_rows(rows, file_name="},{.jpg")
    assert list(map(json.loads, encoded_rows)) == [{"file_name": "},{.jpg"} | row for row in rows]
