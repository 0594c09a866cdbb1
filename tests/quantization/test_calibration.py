"""INT8 calibration and its accuracy check."""

import pytest

import fpn_trt
from fpn_trt.bundle.serialization import read_bundle
from fpn_trt.graph.ir import Graph
from fpn_trt.metrics import compute_agreement
from fpn_trt.models import tiny
from fpn_trt.quantization import calibration
from tests.support.images import make_images
from tests.support.models import build_detector
from tests.support.processes import run_cli


def measure_match_rate(bundle_path):
    """Return the fraction of the tiny detector's detections on 20 unseen images that the bundle reproduces."""
    images = make_images(20, first=500)
    agreement = compute_agreement(fpn_trt.load(bundle_path, device="cpu")(images), tiny.detector()(images))
    assert agreement.reference_count > 50
    return agreement.get_match_rate(0.5)


@pytest.mark.parametrize("phrase", ["21 of 25 layers", "On 14 held-out images", "detections matched"])
def test_report_states_layer_count_and_accuracy(int8_bundle, phrase):
    assert phrase in read_bundle(int8_bundle)[0].quantization.report


def test_int8_bundle_reproduces_fp32_detections(int8_bundle):
    assert measure_match_rate(int8_bundle) >= 0.98


@pytest.mark.gpu
def test_int8_on_gpu_matches_pytorch_through_each_entry_point(int8_bundle):
    model, images = tiny.detector().cuda(), make_images(20, "cuda", first=500)
    options, expected = {"precision": "int8", "calibration": make_images(70), "backend": "native"}, model(images)
    loaded, accelerated = fpn_trt.load(int8_bundle), fpn_trt.accelerate(model, **options)
    model.backbone = fpn_trt.compile_backbone(model, **options)
    for detector in loaded, accelerated, model:
        assert not compute_agreement(detector(images), expected).find_failures(0.98)
    assert fpn_trt.verify(loaded, images).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "head_layer"),
    [
        ("mask", "mask_head.0.0"),
        ("keypoint", "keypoint_head.0"),
        ("retinanet", "head.classification_head.cls_logits"),
        ("fcos", "head.classification_head.cls_logits"),
    ],
)
def test_calibration_quantizes_head_convolutions_within_tolerance(family, head_layer, device):
    model, images = build_detector(family).to(device), make_images(4, device, first=99)
    backend = "native" if device.type == "cuda" else "auto"
    detector = fpn_trt.accelerate(
        model, precision="int8", calibration=make_images(35), min_agreement=0.6, backend=backend
    )
    quantization = detector._definition.quantization
    assert head_layer in quantization.layers + quantization.kept_in_fp16
    assert not [layer for layer in quantization.layers if "cls_score" in layer]
    assert not compute_agreement(detector(images), model(images)).find_failures(0.6)


@pytest.mark.slow
def test_calibration_fails_when_model_detects_nothing():
    model = tiny.detector()
    model.roi_heads.score_thresh = 1.0
    with pytest.raises(fpn_trt.AccuracyError, match="detects nothing"):
        fpn_trt.accelerate(model, precision="int8", calibration=make_images(32))


def test_int8_is_rejected_when_backbone_has_hook():
    model = tiny.detector()
    model.backbone.body.register_forward_hook(lambda *_: None)
    with pytest.raises(fpn_trt.ModelError, match=r"backbone\.body is hooked"):
        fpn_trt.accelerate(model, precision="int8", calibration=make_images(32))


def assert_verifies_with_int8_error(detector, images):
    report = fpn_trt.verify(detector, images)
    assert report.passed
    assert min(report.level_errors.values()) > 1e-3


@pytest.mark.slow
def test_backbone_runs_in_int8_when_head_has_hook():
    model = tiny.detector()
    model.rpn.register_forward_hook(lambda *_: None)
    detector = fpn_trt.accelerate(model, precision="int8", calibration=make_images(40))
    assert_verifies_with_int8_error(detector, make_images(3, first=99))


@pytest.mark.slow
def test_verify_compares_int8_detector_with_its_fp32_graph(dataset):
    detector = fpn_trt.accelerate(tiny.detector(), precision="int8", calibration=dataset[0])
    assert_verifies_with_int8_error(detector, make_images(2))


def export_with_outlier_channel(path, device, **options):
    """Export an equivalent of the tiny detector in which one channel is 2,000 times as large as the others."""
    model = tiny.detector()
    block = model.backbone.body.layer2
    block.bn1.weight[0] *= 2000
    block.bn1.bias[0] *= 2000
    block.conv2.weight[:, 0] /= 2000
    return fpn_trt.export(model.to(device), path, precision="int8", calibration=make_images(70), **options)


@pytest.mark.slow
def test_outlier_channel_loses_detections_when_check_is_disabled(device, tmp_path):
    assert measure_match_rate(export_with_outlier_channel(tmp_path / "a.fpn", device, min_agreement=0)) < 0.9


@pytest.mark.slow
def test_calibration_keeps_layer_with_outlier_channel_in_fp16(device, tmp_path):
    path = export_with_outlier_channel(tmp_path / "a.fpn", device)
    assert measure_match_rate(path) >= 0.98
    quantization = read_bundle(path)[0].quantization
    assert quantization.kept_in_fp16 == ("backbone.body.layer2.conv2",)
    assert "backbone.body.layer2.conv2" in quantization.report


@pytest.mark.slow
def test_export_writes_nothing_when_accuracy_check_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MAX_INT8_LEVEL_ERROR", 1e-6)
    with pytest.raises(fpn_trt.AccuracyError, match=r"relative error.*fp16"):
        fpn_trt.export(tiny.detector(), tmp_path / "a.fpn", precision="int8", calibration=make_images(32))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("images", "message"),
    [(make_images(31), "31 images"), ([255 * make_images(1)[0]], r"\[0, 1\]"), ([3], "int")],
    ids=["too few", "out of range", "not an image"],
)
def test_invalid_calibration_images_raise_input_error(images, message):
    with pytest.raises(fpn_trt.InputError, match=message):
        fpn_trt.compile_backbone(tiny.detector(), precision="int8", calibration=images)


def run_export_command(capsys, image_directory, output_path):
    options = "--precision", "int8", "--calibration", image_directory, "-o", output_path
    return run_cli(capsys, "export", "fpn_trt.models.tiny:detector", *options)


@pytest.mark.slow
def test_export_command_prints_calibration_report(dataset, tmp_path, capsys):
    exit_code, _, stderr = run_export_command(capsys, dataset[0], tmp_path / "a.fpn")
    assert exit_code == 0
    assert "layers are INT8" in stderr


@pytest.mark.slow
def test_calibration_on_unchanged_directory_is_cached(dataset, tmp_path, capsys, monkeypatch):
    assert run_export_command(capsys, dataset[0], tmp_path / "a.fpn")[0] == 0
    monkeypatch.setattr(calibration.Calibration, "_search_quantization", None)
    assert run_export_command(capsys, dataset[0], tmp_path / "b.fpn")[0] == 0


@pytest.mark.slow
def test_export_command_writes_qdq_nodes_to_onnx_file(dataset, tmp_path, capsys):
    assert run_export_command(capsys, dataset[0], tmp_path / "a.onnx")[0] == 0
    assert list(Graph.parse((tmp_path / "a.onnx").read_bytes()).find_nodes("QuantizeLinear"))
