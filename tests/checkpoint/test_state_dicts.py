"""The selection of one state dict from a checkpoint that holds several."""

import pickle

import numpy as np
import pytest
import torch

import fpn_trt
from fpn_trt.checkpoint.reader import read_weights
from fpn_trt.checkpoint.state_dicts import find_state_dicts
from fpn_trt.models import tiny
from tests.support.checkpoints import TINY_MODEL, add_prefix

# A function of the raw and averaged weights, the `key` that selects the latter, and their full name.
AVERAGED_LAYOUTS = [
    (lambda raw, mean: {"model_ema": mean, "model": raw}, "model_ema", "model_ema"),
    (lambda raw, mean: {"ema": {"module": mean, "updates": 3}, "weights": raw}, "ema", "ema.module"),
    (lambda raw, mean: {"state_dict": add_prefix("ema.", mean) | add_prefix("net.", raw)}, "ema", "state_dict.ema"),
    (lambda raw, mean: raw | add_prefix("swa_model.module.", mean), "swa_model", "swa_model"),
    (lambda raw, mean: {"state_dict": mean, "current_model_state": raw}, "state_dict", "state_dict"),
]


@pytest.fixture(scope="module")
def averaged_weights():
    return tiny.untrained().state_dict()


@pytest.fixture(scope="module", params=AVERAGED_LAYOUTS, ids=lambda layout: layout[2])
def checkpoint(request, averaged_weights, tmp_path_factory):
    wrap, key, full_name = request.param
    path = tmp_path_factory.mktemp("checkpoint") / "a.pth"
    torch.save(wrap(tiny.detector().state_dict(), averaged_weights), path)
    return path, key, full_name


def test_key_selects_averaged_weights_without_warning(checkpoint, averaged_weights, caplog):
    path, key, _ = checkpoint
    torch.testing.assert_close(fpn_trt.load_model(TINY_MODEL, path, key=key).state_dict(), averaged_weights)
    assert not caplog.records


def test_default_selects_raw_weights_and_logs_the_others(checkpoint, caplog):
    path, _, full_name = checkpoint
    torch.testing.assert_close(fpn_trt.load_model(TINY_MODEL, path).state_dict(), tiny.detector().state_dict())
    assert f"--key) to load {full_name!r}" in caplog.text


def test_unknown_key_error_lists_state_dicts(checkpoint):
    path, _, full_name = checkpoint
    with pytest.raises(fpn_trt.InputError, match=f"key is 'best'.*{full_name}"):
        fpn_trt.load_model(TINY_MODEL, path, key="best")


def test_default_rejects_state_dicts_of_equal_rank(tmp_path):
    torch.save({"teacher": {"a": torch.ones(1)}, "student": {"a": torch.ones(1)}}, tmp_path / "a.pth")
    with pytest.raises(fpn_trt.InputError, match="teacher"):
        read_weights(tmp_path / "a.pth")


def test_read_weights_ends_when_one_dict_has_exponentially_many_paths(tmp_path):
    nested = {}
    for _ in range(10):
        nested = {str(key): nested for key in range(200)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": {"backbone.weight": np.ones(2)}, "history": nested}))
    assert list(read_weights(tmp_path / "a.pkl")) == ["backbone.weight"]


def test_find_state_dicts_limits_copies_of_one_dict():
    state_dict = {"weight": torch.ones(1)}
    assert len(find_state_dicts({str(index): state_dict for index in range(1000)})) == 8


def test_find_state_dicts_rejects_thousands_of_backbones():
    tensor = torch.ones(1)
    with pytest.raises(fpn_trt.InputError, match="4000 backbones"):
        find_state_dicts({f"p{index}.backbone.weight": tensor for index in range(4000)})


@pytest.mark.parametrize("value", [{"backbone.weight": torch.ones(1)}, None], ids=["state dicts", "no state dict"])
def test_read_weights_error_abbreviates_many_long_keys(value, tmp_path):
    torch.save({f"{index:k>999}": value and dict(value) for index in range(100)}, tmp_path / "a.pth")
    with pytest.raises(fpn_trt.InputError, match=r"and \d+ more") as error_info:
        read_weights(tmp_path / "a.pth")
    assert len(str(error_info.value)) < 3000
