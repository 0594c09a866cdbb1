"""The examples of docs/integrations.md give correct results. tests/integration runs Triton Inference Server's."""

import threading

import numpy as np
import pytest
from PIL import Image

import fpn_trt
from fpn_trt.models import tiny
from tests.support.manual import DOCS, find_code_blocks

pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(run_python):
    """Return a function that runs the example whose first import is `package`, and returns its globals."""

    def run(package):
        pytest.importorskip(package, exc_type=ImportError)
        blocks = find_code_blocks(DOCS / "integrations.md")
        (code,) = (code for _, code in blocks if code.startswith((f"import {package}", f"from {package}")))
        return run_python(code)

    return run


def test_sahi_example_matches_direct_call(run_example):
    pytest.importorskip("cv2", exc_type=ImportError)
    namespace = run_example("sahi")
    with Image.open("photo.jpg") as image:
        (result,) = namespace["detector"]([image])
    expected = sorted(tiny.CLASSES[label] for label in result["labels"][result["scores"] > 0.5])
    assert expected
    assert sorted(item.category.name for item in namespace["prediction"].object_prediction_list) == expected


def test_supervision_example_draws_detections(run_example):
    namespace = run_example("supervision")
    assert len(namespace["detections"]) >= 3
    assert (namespace["annotated"] != namespace["frame"]).any()


class SimulatedCamera:
    """Two squares move right across x = 128, and one moves left. Two frames arrive for each call of `capture`."""

    def __init__(self):
        self._offsets, self._frame_count = iter(range(0, 120, 3)), threading.Semaphore(2)

    def capture(self):
        self._frame_count.release(2)

    def read(self):
        assert self._frame_count.acquire(timeout=60)
        if (offset := next(self._offsets, None)) is None:
            return False, None
        frame = np.full((192, 256, 3), 40, np.uint8)
        for top, left in (8, 40 + offset), (74, 170 - offset), (140, 50 + offset):
            frame[top : top + 44, left : left + 44] = 200
        return True, frame

    def get(self, _):
        return 30.0

    def release(self):
        pass


def test_tracking_example_counts_crossings_in_each_direction(run_example, monkeypatch):
    cv2, camera = pytest.importorskip("cv2", exc_type=ImportError), SimulatedCamera()
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: camera)
    monkeypatch.setattr("builtins.print", lambda *_: camera.capture())  # The example prints once for each result.
    line = run_example("trackers")["line"]
    assert (line.in_count, line.out_count) == (2, 1)


def test_torchmetrics_example_matches_ap_of_evaluate(run_example):
    namespace = run_example("torchmetrics")
    expected = fpn_trt.evaluate(namespace["detector"], "photos", "annotations.json").scores[0].ap
    assert expected > 90
    assert 100 * namespace["metric"].compute()["map"] == pytest.approx(expected, abs=0.5)


@pytest.mark.filterwarnings("ignore:::lightning")  # Its own deprecated calls, and its advice on data loaders.
def test_lightning_example_validates_current_weights(run_example):
    namespace = run_example("lightning")
    trainer, module = namespace["trainer"], namespace["module"]
    assert trainer.callback_metrics["map"] > 0.8
    assert set(module.state_dict()) == {f"model.{key}" for key in module.model.state_dict()}
    module.model.roi_heads.box_predictor.cls_score.bias.data[0] += 100  # Everything is background.
    assert trainer.validate(module, namespace["loader"], verbose=False)[0]["map"] == 0
