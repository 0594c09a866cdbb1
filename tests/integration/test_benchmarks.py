"""The benchmarks run as commands, and report correct results. No test depends on a duration."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

from fpn_trt.models import tiny
from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")]
TINY_MODEL = ["--model=fpn_trt.models.tiny:detector", "--weights="]
# On a GPU, these would build engines and run `torch.compile` for minutes.
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="too slow with a GPU")


def run_module(name, *arguments):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], cwd=ROOT, check=True, timeout=600)


@pytest.fixture
def run_benchmark(tmp_path):
    """Return a function that runs a benchmark on three drawn images, and returns its figures by case and name."""
    images, annotations = tiny.write_scenes(tmp_path, 3)

    def run(name, *arguments):
        paths = {"images": images, "annotations": annotations, "output": tmp_path / "report.json"}
        run_module(name, *(f"--{key}={path}" for key, path in paths.items()), "--seconds=0", *arguments)
        return json.loads(paths["output"].read_text())["results"]

    return run


@cpu_only
def test_detector_benchmark_saves_report_that_chart_draws(run_benchmark, tmp_path):
    pytest.importorskip("matplotlib")
    results = run_benchmark("detector", *TINY_MODEL, "--cases", "peers", "accuracy", "photographs", "threads", "sizes")
    assert results["accuracy"]["fpn-trt"]["matched_at_0.9"] == 1
    assert results["accuracy"]["fpn-trt"]["ap"] == pytest.approx(results["accuracy"]["FP32 PyTorch"]["ap"], abs=0.01)
    assert list(results["one image"]) == ["fpn-trt", "stock"]
    run_module("charts", tmp_path / "report.json", "--output", tmp_path / "speed.png")
    with Image.open(tmp_path / "speed.png") as chart:
        assert chart.format == "PNG"


@cpu_only
@pytest.mark.parametrize(
    ("name", "options", "accuracy_row", "timed_case"),
    [
        ("backbone", "", "fpn-trt, stock heads", "8x3x192x320"),
        ("one_file", "--cases trained --size 192 256", "fpn-trt", "trained"),
    ],
)
def test_benchmark_matches_reference_and_times_peer(run_benchmark, name, options, accuracy_row, timed_case):
    results = run_benchmark(name, *TINY_MODEL, *options.split())
    assert results["accuracy"][accuracy_row]["matched_at_0.9"] == 1
    assert len(results[timed_case]) == 2


@cpu_only
def test_frames_benchmark_processes_every_frame(run_benchmark):
    pytest.importorskip("av")
    results = run_benchmark("frames", *TINY_MODEL, "--frames=8")
    assert [row["frames"] for case in ("a 1080p stream", "a 1080p H.264 file") for row in results[case].values()] == [
        8
    ] * 5


@cpu_only
def test_detectron2_benchmark_matches_predictor(run_benchmark, tmp_path):
    modeling = pytest.importorskip("detectron2.modeling")
    from tests.support import detectron2 as support

    config = support.make_config(support.MASK_CONFIG)
    torch.manual_seed(0)
    model = support.initialize_weights(modeling.build_model(config))
    (tmp_path / "config.yaml").write_text(config.dump())
    torch.save({"model": model.state_dict()}, tmp_path / "model.pth")
    options = [f"--config={tmp_path / 'config.yaml'}", f"--weights={tmp_path / 'model.pth'}", "--size", "64", "96"]
    results = run_benchmark("detectron2", *options)
    assert results["agreement"]["fpn-trt"]["matched_at_0.9"] == 1
    assert results["accuracy, bbox"]["fpn-trt"] == pytest.approx(results["accuracy, bbox"]["FP32 PyTorch"], abs=0.01)
    assert len(results["DefaultPredictor"]) == 3


@cpu_only
def test_serving_benchmark_loses_no_reply_and_recovers_from_overload(run_benchmark):
    pytest.importorskip("aiohttp")
    results = run_benchmark("serving", *TINY_MODEL, "--requests=40", "--overload-seconds=0.3")
    rows = [row for case, by_name in results.items() if case.startswith("HTTP") for row in by_name.values()]
    assert {(row["lost"], row["wrong"]) for row in rows} == {(0, 0)}
    assert sum(row["refused"] for row in results["HTTP, overload"].values()) > 0
    assert results["HTTP, 32 connections, after the overload"]["fpn-trt"]["identical"] == 8
    assert results["drop_stale"]["fpn-trt"]["results"] > 0


@cpu_only
def test_mmdetection_benchmark_matches_model(run_benchmark, tmp_path):
    pytest.importorskip("mmdet")
    from tests.support.mmdetection import build_detector

    model = build_detector("mask")
    model.cfg.dump(tmp_path / "config.py")
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pth")
    options = [f"--config={tmp_path / 'config.py'}", f"--weights={tmp_path / 'model.pth'}", "--size", "64", "96"]
    results = run_benchmark("mmdetection", *options)
    assert results["agreement"]["fpn-trt"]["matched_at_0.9"] == 1
    assert len(results["arrays"]) == 3
