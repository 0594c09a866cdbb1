import json

import pytest

import fpn_trt
from fpn_trt.cli.inspection import format_summary_rows
from fpn_trt.executors.tensorrt import bindings, builder
from fpn_trt.executors.tensorrt.partition import GraphPartition
from fpn_trt.models import tiny
from fpn_trt.standalone.backbone_metadata import BackboneMetadata
from tests.support.engines import SMALL_PROFILES
from tests.support.models import get_definition, lower_backbone
from tests.support.processes import run_cli, start_python, wait_for_process
from tests.support.swaps import LEVEL_NAMES, export_backbone

UNSAFE_CLASS_NAMES = ["none", "[bold]a[/red]", "\x1b[2J", "c"]
needs_tensorrt_rtx = pytest.mark.skipif(
    not (bindings.is_installed() and bindings.is_rtx()), reason="needs TensorRT for RTX, which builds without a GPU"
)


@pytest.fixture
def inspect_file(capsys):
    return lambda path: json.loads(run_cli(capsys, "inspect", path, "--json")[1])


@pytest.fixture(scope="module")
def backbone_metadata():
    return BackboneMetadata.from_definition(get_definition(tiny.detector()).backbone, "fp16")


@pytest.fixture(scope="module")
def unsafe_bundle(tmp_path_factory):
    return fpn_trt.export(tiny.detector(), tmp_path_factory.mktemp("names") / "a.fpn", class_names=UNSAFE_CLASS_NAMES)


def test_inspect_table_escapes_class_names(unsafe_bundle, capsys):
    exit_code, table, _ = run_cli(capsys, "inspect", unsafe_bundle)
    assert exit_code == 0
    assert UNSAFE_CLASS_NAMES[1] in table
    assert "\x1b" not in table


def test_inspect_json_keeps_class_names(unsafe_bundle, inspect_file):
    assert inspect_file(unsafe_bundle)["class_names"] == UNSAFE_CLASS_NAMES


def test_export_rejects_wrong_class_name_count(tmp_path):
    with pytest.raises(fpn_trt.InputError, match="3 class names for 4"):
        fpn_trt.export(tiny.detector(), tmp_path / "a.fpn", class_names=UNSAFE_CLASS_NAMES[1:])


def test_inspect_shows_limits_and_anchors_of_bundle(bundle, inspect_file):
    summary, model = inspect_file(bundle), tiny.detector()
    assert summary["max_proposals"] == model.rpn.post_nms_top_n()
    assert summary["detections_per_img"] == model.roi_heads.detections_per_img
    expected_sizes = [(cell[:, 2:] - cell[:, :2]).tolist() for cell in model.rpn.anchor_generator.cell_anchors]
    assert summary["anchors"] == dict(zip(LEVEL_NAMES, expected_sizes, strict=True))


@pytest.mark.slow
def test_inspect_does_not_import_torch_for_bundle(bundle):
    code = "from fpn_trt.cli import app\napp(sys.argv[1:], standalone_mode=False)\nassert 'torch' not in sys.modules"
    assert "max_proposals" in wait_for_process(start_python(code, "inspect", bundle))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.onnx", {}), pytest.param("a.engine", {"architecture": "SM89", "max_batch": 1}, marks=needs_tensorrt_rtx)],
)
def test_inspect_shows_settings_of_standalone_detector(bundle, inspect_file, tmp_path, name, options):
    summary = inspect_file(fpn_trt.build(bundle, tmp_path / name, heads=True, shapes=[(96, 128)], **options))
    expected = inspect_file(bundle)
    assert summary["size"] == [96, 128]
    for key in "contents", "precision", "max_proposals", "detections_per_img", "anchors", "class_names":
        assert summary[key] == expected[key]


def test_inspect_shows_metadata_of_backbone_onnx(bundle, backbone_metadata, inspect_file, tmp_path):
    summary, expected = inspect_file(export_backbone(tmp_path / "a.onnx", backbone_metadata)), inspect_file(bundle)
    assert summary["contents"] == "backbone"
    for key in "precision", "levels", "mean", "min_size":
        assert summary[key] == expected[key]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_inspect_shows_graph_of_backbone_onnx_without_metadata(inspect_file, tmp_path, precision):
    assert inspect_file(export_backbone(tmp_path / "a.onnx", precision=precision)) == {
        "contents": "backbone",
        "precision": precision,
        "input_shape": [None, 3, None, None],
        "outputs": LEVEL_NAMES,
    }


@needs_tensorrt_rtx
@pytest.mark.slow
class TestBackboneEngine:
    @staticmethod
    def write_engine(path, name=None):
        partition = GraphPartition.from_unpartitioned(lower_backbone(tiny.detector(), use_fp16=True))
        path.write_bytes(builder.build_plan(partition, SMALL_PROFILES, "SM89", name=name))
        return path

    @pytest.fixture(scope="class")
    @classmethod
    def unnamed_plan(cls, tmp_path_factory):
        return cls.write_engine(tmp_path_factory.mktemp("engine") / "a.engine").read_bytes()

    def test_inspect_shows_metadata_in_network_name(self, bundle, backbone_metadata, inspect_file, tmp_path):
        summary = inspect_file(self.write_engine(tmp_path / "a.engine", backbone_metadata.to_engine_name()))
        assert summary["contents"] == "backbone"
        assert summary["levels"] == inspect_file(bundle)["levels"]

    def test_inspect_reports_missing_metadata(self, unnamed_plan, inspect_file, tmp_path):
        (path := tmp_path / "a.engine").write_bytes(unnamed_plan)
        assert inspect_file(path)["contents"].startswith("unknown")

    def test_inspect_falls_back_to_onnx_of_same_name(self, unnamed_plan, inspect_file, tmp_path):
        (path := tmp_path / "a.engine").write_bytes(unnamed_plan)
        assert inspect_file(export_backbone(tmp_path / "a.onnx")) == inspect_file(path)


@pytest.mark.parametrize("contents", [b"", b"not a model"])
def test_inspect_rejects_invalid_onnx_file(tmp_path, capsys, contents):
    (path := tmp_path / "a.onnx").write_bytes(contents)
    exit_code, _, stderr = run_cli(capsys, "inspect", path)
    assert exit_code == 2
    assert "is damaged" in stderr


def test_export_records_metadata_in_backbone_onnx(bundle, inspect_file, tmp_path):
    assert (
        inspect_file(fpn_trt.export(tiny.detector(), tmp_path / "a.onnx"))["levels"] == inspect_file(bundle)["levels"]
    )


@needs_tensorrt_rtx
@pytest.mark.slow
def test_build_records_metadata_in_backbone_engine(bundle, inspect_file, tmp_path):
    summary = inspect_file(fpn_trt.build(bundle, tmp_path / "a.engine", architecture="SM89", max_batch=1))
    assert summary["contents"] == "backbone"
    assert summary["precision"] == "fp16"


def test_format_summary_rows_numbers_class_names_over_several_rows():
    rows = list(format_summary_rows({"class_names": ("none", "a", "b", "c"), "int8": None}))
    assert rows == [("class_names", "0: none, 1: a, 2: b"), ("", "3: c")]
