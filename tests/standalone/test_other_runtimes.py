"""A standalone detector's `.onnx` gives ONNX Runtime's results in OpenVINO and in OpenCV's DNN module."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch

from fpn_trt.models import tiny
from tests.support.images import make_images
from tests.support.models import build_detector
from tests.support.standalone import export_standalone

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def openvino():
    """Import OpenVINO without its telemetry package, which would report the import. It then uses a stub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openvino_telemetry", None)
        yield pytest.importorskip("openvino", reason="needs OpenVINO; see .ci/run")


@pytest.fixture(scope="module", params=["tiny", "mask", "keypoint", "retinanet"])
def exported_path(request, tmp_path_factory):
    """The trained tiny detector in FP16, or an untrained family in FP32, where rounding cannot reorder close scores."""
    model, precision = (tiny.detector(), "fp16") if request.param == "tiny" else (build_detector(request.param), "fp32")
    return str(export_standalone(model, tmp_path_factory.mktemp("onnx") / "a.onnx", precision=precision))


def assert_matches_onnx_runtime(path, run_batch):
    """Compare several calls of `run_batch(images, output_names)`, since a runtime may keep state between them."""
    session, images = onnxruntime.InferenceSession(path), torch.stack(make_images(3)).numpy()
    output_names = [output.name for output in session.get_outputs()]
    for batch in images[:1], images[1:2], images[1:]:
        expected = session.run(output_names, {"images": batch})
        assert expected[0].min() > 0
        for name, actual_output, expected_output in zip(
            output_names, run_batch(batch, output_names), expected, strict=True
        ):
            tolerance = 0.1 if name == "detection_boxes" else 0.01
            np.testing.assert_allclose(actual_output, expected_output, atol=tolerance, err_msg=name)


def test_openvino_is_imported_without_telemetry(openvino):
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__ == "openvino.tools.ovc.telemetry_stub"


def test_openvino_matches_onnx_runtime(openvino, exported_path):
    # OpenVINO's default is BF16 on CPUs that support it, which is too coarse for box arithmetic.
    model = openvino.Core().compile_model(exported_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_matches_onnx_runtime(exported_path, lambda batch, names: map(model(batch).__getitem__, names))


def test_opencv_matches_onnx_runtime_on_every_call(exported_path):
    network = pytest.importorskip("cv2", minversion="5.1", exc_type=ImportError).dnn.readNetFromONNX(exported_path)

    def run_batch(batch, output_names):
        network.setInput(batch)
        return network.forward(output_names)

    assert_matches_onnx_runtime(exported_path, run_batch)
