"""The commands reject invalid arguments before their slow steps."""

import re
import subprocess

import pytest

from fpn_trt.bundle import serialization
from fpn_trt.models.config import ExportConfig
from tests.support.processes import run_cli, start_python, wait_for_process

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_deployment_directory")]
TINY = "fpn_trt.models.tiny:detector"
ERRORS_BEFORE_IMPORT = {
    f"export {TINY} -o a.engine": "ends in .fpn or .onnx",
    f"export {TINY} -o best.fpn/a.fpn": "not a writable directory",
    f"export {TINY} -o a.fpn --precision half": "precision is 'half'",
    f"export {TINY} -o a.onnx --heads --shape 64x64 --shape 96x96": "one size",
    "build best.fpn -o a.onnx": "add --heads",
    "build best.fpn -o a.onnx --heads --architecture SM89": "for any device",
    "build best.fpn -o a.engine --max-batch 0": "max_batch is 0",
    "build none.fpn -o a.engine": "not a file",
    "demo -o photos": "it is a directory",
    "verify best.onnx photos": "pass --model",
    f"verify best.fpn none --model {TINY}": "does not exist",
    f"verify best.fpn photos --model {TINY} --limit 0": "--limit is 0",
    "eval best.fpn none.onnx --images photos --annotations annotations.json": "not a file",
    "eval best.fpn --images photos --annotations none.json": "not a file",
    "eval best.fpn --images photos --annotations annotations.json --labels names": "--labels is 'names'",
    "eval best.fpn --images photos --annotations annotations.json --min-size 0": "min_size is 0",
    f"bench best.fpn --model {TINY} --batch 0": "--batch is 0",
}


def test_invalid_arguments_are_rejected_before_torch_is_imported():
    code = """
from fpn_trt.cli import main
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as error:
        assert error.code == 2, command
        assert "torch" not in sys.modules, command
"""
    errors = wait_for_process(start_python(code, *ERRORS_BEFORE_IMPORT, stderr=subprocess.STDOUT)).splitlines()
    pairs = zip(ERRORS_BEFORE_IMPORT.values(), errors, strict=True)
    assert [(expected, error) for expected, error in pairs if expected not in error] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"export {TINY} -o a.fpn --precision int8", "calibration is missing"),
        (f"export {TINY} -o a.fpn --precision int8 --calibration photos", "32"),
        (f"export {TINY} --config coco_int8 -o a.fpn --calibration none", "not a directory"),
        (f"verify best.fpn photos --model {TINY} --backend fast", "backend is 'fast'"),
        (f"verify best.onnx photos --model {TINY} --device cuda", "runs on the CPU"),
        (f"bench best.onnx --model {TINY} --backend native", "leave the backend out"),
        ("build best.fpn -o a.engine --heads --architecture SM1", "(?i)SM1|TensorRT"),
    ],
)
def test_invalid_arguments_are_rejected_before_model_is_loaded(command, message, capsys, monkeypatch):
    for owner, name in (ExportConfig, "load_model"), (serialization, "read_bundle"):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("a model was loaded"))
    exit_code, _, stderr = run_cli(capsys, *command.split())
    assert exit_code == 2
    assert re.search(message, stderr)
