"""MMDetection is not a dependency. `.ci/mmdetection` creates an environment for it and runs this directory."""

import importlib.util
import shutil

import pytest
import torch
from PIL import Image

import fpn_trt
from fpn_trt.models import tiny

collect_ignore_glob = [] if importlib.util.find_spec("mmdet") else ["test_*.py"]


@pytest.fixture(scope="session")
def training_directory(tmp_path_factory):
    """Return a directory with a training run's config and checkpoint, annotated images, and the exported bundle."""
    from mmengine import MessageHub

    from tests.support.mmdetection import build_detector

    directory, model, message_hub = tmp_path_factory.mktemp("run"), build_detector("mask"), MessageHub("run")
    model.cfg.test_dataloader.dataset.metainfo = {"palette": "random"}
    model.cfg.dump(directory / "config.py")
    message_hub.update_scalar("train/loss", 0.5)
    meta = {"cfg": model.cfg.pretty_text, "dataset_meta": model.dataset_meta, "epoch": 12}
    checkpoint = {"meta": meta, "state_dict": model.state_dict(), "message_hub": message_hub.state_dict()}
    torch.save(checkpoint, directory / "epoch_12.pth")
    image_directory, annotations_path = tiny.write_scenes(tmp_path_factory.mktemp("images"), 3)
    shutil.copytree(image_directory, directory / "photos")
    shutil.copy(annotations_path, directory / "truth.json")
    with Image.open(image_directory / "0000.png") as image:
        image.save(directory / "photo.jpg")
    fpn_trt.export(fpn_trt.load_model(directory / "epoch_12.pth"), directory / "run.fpn")
    return directory


@pytest.fixture
def working_directory(training_directory, monkeypatch):
    """Make `training_directory` the current directory, and return it."""
    monkeypatch.chdir(training_directory)
    return training_directory
