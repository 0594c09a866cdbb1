import json
import re

import pytest

import fpn_trt
from fpn_trt.models import tiny
from tests.support.processes import run_cli


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return tiny.write_scenes(tmp_path_factory.mktemp("scenes"), 6)


def test_sweep_prints_held_out_drop_and_saves_selected_point(capsys, bundle, scenes, tmp_path):
    options = "--min-sizes", 96, "--max-proposals", 10, "--max-ap-drop", 100, "-o", tmp_path / "fast.fpn"
    code, output, _ = run_cli(capsys, "sweep", bundle, scenes[0], "--annotations", scenes[1], *options)
    assert code == 0
    assert re.search(r"On held-out images, .* \+/- [\d.]+ \(95%\)", output)
    assert f"max_proposals={fpn_trt.load(tmp_path / 'fast.fpn').max_proposals}:" in output


def test_sweep_json_has_each_point(capsys, bundle, scenes):
    options = "--precisions", "fp32", "--min-sizes", "96, 128", "--max-proposals", 10, "--device", "cpu", "--json"
    points = json.loads(run_cli(capsys, "sweep", bundle, scenes[0], *options)[1])["points"]
    assert [(point["min_size"], point["ap"]) for point in points] == [(128, None), (96, None)]


def test_sweep_rejects_malformed_list(capsys, bundle, scenes):
    code, _, log = run_cli(capsys, "sweep", bundle, scenes[0], "--min-sizes", "800x600")
    assert code == 2
    assert "--min-sizes is '800x600'" in log
