"""Reading `.fpn` bundles: a valid one runs, and any other raises a `BundleError`."""

import onnx
import pytest
import torch
from safetensors.torch import load_file

import fpn_trt
from fpn_trt.bundle import serialization
from fpn_trt.bundle.migrate_v1_manifest import find_node
from fpn_trt.models import tiny
from tests.support.assertions import assert_matches_reference, assert_same_levels
from tests.support.bundle_edits import rewrite_bundle
from tests.support.images import make_images, make_noise
from tests.support.processes import ROOT, start_python, wait_for_process


def test_loaded_bundle_matches_source_model(bundle, model, device):
    detector, images = fpn_trt.load(bundle, device=device, max_batch=2), make_noise(1, 3, 192, 256, device=device)
    assert detector.class_names == tiny.CLASSES
    assert_matches_reference(detector, model, make_images(2, device))
    assert_same_levels(detector.backbone(images), model.backbone(images))


FORMAT_1_DIRECTORY = ROOT / "tests/fixtures/format_1"


@pytest.mark.parametrize("name", sorted(path.stem for path in FORMAT_1_DIRECTORY.glob("*.fpn")))
def test_format_1_bundle_gives_stored_results(name, device):
    """These files never change. The release that wrote format 1 made them, and their results on a CPU."""
    stored, detector = (
        load_file(FORMAT_1_DIRECTORY / "results.safetensors"),
        fpn_trt.load(FORMAT_1_DIRECTORY / f"{name}.fpn", device=device),
    )
    expected = {key.partition("/")[2]: value for key, value in stored.items() if key.startswith(f"{name}/")}
    (actual,) = detector([stored["image"]])
    # FP16 rounds, and INT8 may round the other way on another processor.
    tolerance = 0.3 if name == "int8" else 0.1 if device.type == "cuda" else 1e-3
    order = [result["boxes"][:, 0].argsort().cpu() for result in (actual, expected)]
    actual, expected = (
        {k: v.cpu()[rows].float() for k, v in result.items()}
        for result, rows in zip((actual, expected), order, strict=True)
    )
    if device.type == "cuda":  # A heat map of random weights has peaks that are tied within FP16's rounding.
        actual.pop("keypoints", None)
        expected.pop("keypoints", None)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_format_1_int8_bundle_keeps_its_layers():
    quantization = serialization.read_bundle(FORMAT_1_DIRECTORY / "int8.fpn")[0].quantization
    assert len(quantization.layers) == 19
    assert all(name.startswith("backbone.") for name in quantization.layers)


def test_format_1_int8_bundle_matches_reference_in_fp16():
    assert_matches_reference(
        fpn_trt.load(FORMAT_1_DIRECTORY / "int8.fpn", device="cpu", precision="fp16"), tiny.detector(), make_images(1)
    )


def get_classifier_node(manifest):
    return manifest["heads"]["children"]["roi_heads"]["children"]["box_predictor"]["children"]["cls_score"]


def fill_weight_with_nan(graph):
    weight = max(graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = b"\xff" * len(weight.raw_data)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, g, f: m.update(format=3, new_field=1), "upgrade fpn-trt"),
        (lambda m, g, f: f.update({"../outside": b""}), "outside"),
        (lambda m, g, f: onnx.external_data_helper.set_external_data(g.initializer[0], "weights.bin"), "files outside"),
        (lambda m, g, f: setattr(g.node[0], "domain", "custom"), "standard ONNX"),
        (lambda m, g, f: g.node[0].input.__setitem__(0, g.node[0].output[0]), "cycle"),
        (lambda m, g, f: g.node[0].input.__delitem__(slice(1, None)), "input size 1"),
        (lambda m, g, f: g.node.__delitem__(0), "not output of any previous nodes"),
        (lambda m, g, f: fill_weight_with_nan(g), "holds NaN"),
        (lambda m, g, f: f.update({"boxes.onnx": b""}), "damaged"),
        (lambda m, g, f: f.update({"boxes.onnx": f["levels.onnx"]}), "input of its boxes"),
        (lambda m, g, f: m["spec"]["features"]["levels"][0].update(name="x"), "are pooled"),
        (lambda m, g, f: m["spec"]["features"]["levels"][-1].update(name="x"), "not those of its manifest"),
        (lambda m, g, f: m["spec"].update(num_classes=9, class_names=None), "4 logits; expected 9"),
        (lambda m, g, f: m["spec"].update(class_names=["a"]), "1 class name for 4"),
        (lambda m, g, f: m["spec"]["detections"].update(score_thresh=50), "score_thresh is 50"),
        (lambda m, g, f: m["spec"]["proposals"].update(limit=-1), "limit is -1"),
        (lambda m, g, f: m["spec"]["preprocessing"].update(std=[0, 1, 1]), "std.0 is 0"),
        (lambda m, g, f: m["spec"]["features"]["levels"][0].update(stride=0), "stride is 0"),
        (lambda m, g, f: m["spec"]["boxes"].update(color="red"), "unknown key"),
        (lambda m, g, f: m["spec"]["preprocessing"].update(divisor=16384), "divisor is 16384"),
        (lambda m, g, f: m["spec"]["preprocessing"].update(min_size=16384, max_size=16384), "at most 8192x8192"),
        (lambda m, g, f: m["spec"]["preprocessing"].update(fixed_size=[16384, 16384]), "8192x8192"),
        (lambda m, g, f: m["options"].update(shapes=[[16384, 16384]]), "8192x8192"),
    ],
)
def test_load_refuses_invalid_bundle(bundle, tmp_path, edit, message):
    with pytest.raises(fpn_trt.BundleError, match=message):
        fpn_trt.load(rewrite_bundle(bundle, tmp_path / "bad.fpn", edit))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, g, f: get_classifier_node(m).update(type="os.system"), "not a part"),
        (lambda m, g, f: get_classifier_node(m)["values"].update(in_features=10**6), "size mismatch"),
        (
            lambda m, g, f: find_node(m["heads"], "rpn.head.cls_logits")["values"].update(padding=[1, 1]),
            "one size per level",
        ),
        (lambda m, g, f: m["heads"]["children"].pop("rpn"), "rpn"),
        (lambda m, g, f: find_node(m["heads"], "transform")["values"].update(size_divisible=16384), "divisor is 16384"),
        (lambda m, g, f: f.update({"heads.safetensors": b""}), "damaged"),
    ],
)
def test_load_refuses_invalid_format_1_bundle(tmp_path, edit, message):
    with pytest.raises(fpn_trt.BundleError, match=message):
        fpn_trt.load(rewrite_bundle(FORMAT_1_DIRECTORY / "faster.fpn", tmp_path / "bad.fpn", edit))


@pytest.mark.slow
def test_bundle_readers_defer_slow_imports(bundle):
    code = "import fpn_trt.bundle.archive as a; a.read_manifest(sys.argv[1]); a.read_manifest(sys.argv[2])\n"
    code += (
        "print('torch' in sys.modules); import fpn_trt; fpn_trt.load(sys.argv[1]); print('torchvision' in sys.modules)"
    )
    assert wait_for_process(start_python(code, bundle, FORMAT_1_DIRECTORY / "mask.fpn")).split() == ["False", "False"]


FUZZ_SCRIPT = """
import random, resource, fpn_trt
from pathlib import Path
from fpn_trt.bundle import serialization as bundle
from tests.support.bundle_edits import rewrite_bundle

source, path, rng = Path(sys.argv[1]), Path(sys.argv[2]), random.Random(0)
bundle.read_bundle(source)
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30,) * 2)

def iterate_fields(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_fields(value[key])

def corrupt_field(manifest, *_):
    owner, key = rng.choice(list(iterate_fields(manifest)))
    owner[key] = rng.choice([None, -1, 0, 10**12, 1e308, "", "../x", [], {}, [[10**9]], "Conv2d", True])

refused = 0
for step in range(400):
    if step % 2:
        rewrite_bundle(source, path, corrupt_field)
    else:
        data = bytearray(source.read_bytes())
        offset = rng.choice([rng.randrange(len(data)), rng.randrange(60), len(data) - 1 - rng.randrange(250)])
        data[offset : rng.choice([offset + 4, offset + 4, len(data)])] = rng.randbytes(4)
        path.write_bytes(data)
    try:
        bundle.read_bundle(path)
    except fpn_trt.BundleError as error:
        assert not isinstance(error.__cause__, MemoryError), error
        assert "allocate" not in str(error), error
        refused += 1
print(refused)
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_format_1", [False, True])
def test_read_raises_only_bundle_errors_for_fuzzed_files(bundle, tmp_path, is_format_1):
    assert (
        int(
            wait_for_process(
                start_python(
                    FUZZ_SCRIPT, FORMAT_1_DIRECTORY / "mask.fpn" if is_format_1 else bundle, tmp_path / "fuzzed.fpn"
                )
            )
        )
        > 280
    )
