"""An export that fails writes no file."""

import pytest

import fpn_trt
from fpn_trt.heads.ops.onnx.onnx_ops import OnnxOps
from fpn_trt.models import tiny
from tests.support.standalone import SIZE, export_standalone


def assert_export_fails(model, directory, error_class, message, **options):
    with pytest.raises(error_class, match=message):
        export_standalone(model, directory / "a.onnx", **options)
    assert not list(directory.iterdir())


def test_export_rejects_two_shapes(tmp_path):
    message = r"2 sizes.*--shape 192x256"
    assert_export_fails(tiny.detector(), tmp_path, fpn_trt.InputError, message, shapes=[SIZE, (256, 192)])


def test_export_rejects_top_k_above_tensorrt_limit(tmp_path):
    model = tiny.detector()
    model.rpn._pre_nms_top_n["testing"] = 5000
    message = r"keeps 5000 .* at most 3840.* lower rpn_pre_nms_top_n_test"
    assert_export_fails(model, tmp_path, fpn_trt.ModelError, message)


def test_export_rejects_model_with_hook(tmp_path):
    model = tiny.detector()
    model.roi_heads.register_forward_hook(lambda *_: None)
    assert_export_fails(model, tmp_path, fpn_trt.ModelError, "a standalone detector holds no code")


@pytest.mark.slow
def test_export_rejects_graph_that_differs_from_model(tmp_path, monkeypatch):
    batched_nms = OnnxOps.batched_nms

    def run_nms_and_shift_boxes(*arguments):
        detections = batched_nms(*arguments)
        return detections._replace(original_boxes=detections.original_boxes + 30)

    monkeypatch.setattr(OnnxOps, "batched_nms", run_nms_and_shift_boxes)
    assert_export_fails(tiny.detector(), tmp_path, fpn_trt.AccuracyError, "Nothing was written")
