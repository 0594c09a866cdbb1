import pytest

from tests.support.processes import run_cli


@pytest.fixture(autouse=True)
def in_project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name in "best.fpn", "best.onnx", "best.pth", "annotations.json":
        (tmp_path / name).write_text("content")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench best.fpn best.onnx", "best.onnx is a model; expected images"),
        ("verify best.onnx best.fpn", "best.fpn is a model; expected images"),
        ("predict best.fpn best.pth -o a.json", "best.pth is a model; expected images"),
        ("demo best.fpn", "best.fpn is a model; expected images"),
        ("sweep best.fpn annotations.json", "annotations.json is a text file"),
        ("predict photos best.fpn -o a.json", "photos is a directory; expected an exported model"),
        ("predict best.pth photos -o a.json", "run: fpn-trt export MODEL --weights best.pth"),
        ("inspect best.pth", "best.pth is a checkpoint"),
        ("eval best.pth photos --annotations annotations.json", "best.pth is a checkpoint"),
        ("eval best.fpn best.onnx --annotations annotations.json", "IMAGES is 'best.onnx', which is not a directory"),
        ("eval best.fpn --annotations annotations.json", "FILE or IMAGES is missing"),
        ("export best.pth -o a.fpn", "pass --weights best.pth"),
        ("verify best.fpn photos --model best.pth", "pass --weights best.pth"),
        ("export --config best.pth", "A checkpoint goes with --weights"),
    ],
)
def test_command_names_misplaced_path(command, message, capsys):
    exit_code, _, stderr = run_cli(capsys, *command.split())
    assert exit_code == 2
    assert message in stderr
