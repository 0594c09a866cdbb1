import json
import re

import pytest

import fpn_trt
from fpn_trt.models import tiny
from tests.support.annotations import drop_first_class, write_edited_annotations
from tests.support.processes import run_cli


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return tiny.write_scenes(tmp_path_factory.mktemp("scenes"), 8)


@pytest.fixture(scope="module")
def score(bundle, scenes):
    return fpn_trt.evaluate(bundle, *scenes).scores[0]


@pytest.fixture
def run_eval(capsys, bundle, scenes):
    def run_command(*arguments, annotations=scenes[1], expected_code=0):
        code, output, log = run_cli(capsys, "eval", bundle, *arguments, scenes[0], "--annotations", annotations)
        assert code == expected_code, log
        return output, log

    return run_command


def test_eval_prints_difference_with_margin_for_two_bundles(run_eval, bundle):
    assert "+0.00 +/- 0.00" in run_eval(bundle)[0]


def test_eval_prints_class_size_and_threshold_metrics(run_eval, score):
    output, ellipse = run_eval()[0], score.classes[1]
    assert re.search(rf"ellipse +{ellipse.object_count} +{ellipse.ap:.2f}", output)
    assert re.search(rf"{score.ap_by_size['medium']:.2f} +{score.ar:.2f}", output)
    assert re.search(rf"best F1 +{score.best_f1.score_thresh:.6g}", output)


def test_eval_json_has_runtime_info(run_eval, bundle):
    runtimes = json.loads(run_eval("--json")[0])["runtimes"]
    assert runtimes[str(bundle)]["executors"] == list(fpn_trt.load(bundle).get_runtime_info().executors)


@pytest.mark.parametrize("option", ["--max-proposals", "--max-detections"])
def test_eval_applies_count_limit(run_eval, score, option):
    assert json.loads(run_eval(option, 1, "--json")[0])["scores"][0]["ar"] < score.ar / 2


@pytest.mark.parametrize("arguments", [("--labels", "order"), ("--class-names", "none,a,b,c")])
def test_eval_logs_and_uses_requested_label_mapping(run_eval, scenes, score, tmp_path, arguments):
    annotations = write_edited_annotations(scenes[1], tmp_path, drop_first_class)
    output, log = run_eval(*arguments, "--json", annotations=annotations)
    assert "1 -> 0 'a', 2 -> 1 'b'" in log
    assert json.loads(output)["scores"][0]["ap"] == pytest.approx(sum(item.ap for item in score.classes[1:]) / 2)


def test_eval_compares_bundle_with_model(run_eval, bundle, score, default_device):
    scores = json.loads(run_eval("--json", "--model", "fpn_trt.models.tiny:detector")[0])["scores"]
    assert [item["detector"] for item in scores] == ["the PyTorch model", str(bundle)]
    assert [item["ap"] for item in scores] == pytest.approx(
        [score.ap, score.ap], abs=0.5 if default_device.type == "cuda" else 0.05
    )


def test_eval_rejects_weights_without_model(run_eval):
    assert "add --model" in run_eval("--weights", "a.pth", expected_code=2)[1]


def test_eval_accepts_images_option_in_place_of_argument(bundle, scenes, score, capsys):
    output = run_cli(capsys, "eval", bundle, "--images", scenes[0], "--annotations", scenes[1], "--json")[1]
    assert json.loads(output)["scores"][0]["ap"] == pytest.approx(score.ap)


def test_eval_runs_bundle_on_requested_device(run_eval, bundle, device):
    assert json.loads(run_eval("--device", device, "--json")[0])["runtimes"][str(bundle)]["device"] == str(device)
