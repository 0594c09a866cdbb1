"""`ImageValidator`, whose cached checks must behave as the uncached ones do."""

import pytest
import torch

from fpn_trt.errors import InputError
from fpn_trt.modules import input_validation
from fpn_trt.modules.input_validation import ImageValidator
from fpn_trt.schema.preprocessing import Preprocessing

CPU, PREPROCESSING, IMAGE = torch.device("cpu"), Preprocessing(), torch.zeros(3, 20, 300)


@pytest.fixture
def validator():
    """Return a validator that has accepted `IMAGE`."""
    (validator := ImageValidator()).prepare_images([IMAGE], PREPROCESSING, CPU)
    return validator


def test_validator_skips_checks_for_known_signature(validator, monkeypatch):
    monkeypatch.setattr(input_validation, "prepare_images", None)
    assert validator.prepare_images([image := IMAGE + 1], PREPROCESSING, CPU)[0] is image


@pytest.mark.parametrize(
    ("image", "message"), [(IMAGE.int(), "uint8"), (IMAGE.permute(1, 2, 0), "permute"), (None, "NoneType")]
)
def test_validator_refuses_invalid_image_after_known_one_on_each_call(validator, image, message):
    for _ in range(2):
        with pytest.raises(InputError, match=f"image 1.*{message}"):
            validator.prepare_images([IMAGE, image], PREPROCESSING, CPU)


@pytest.mark.parametrize("image", [IMAGE.clone().requires_grad_(), IMAGE[:1], IMAGE.permute(1, 2, 0).numpy()])
def test_validator_converts_image_on_each_call(validator, image):
    for _ in range(2):
        (tensor,) = validator.prepare_images([image], PREPROCESSING, CPU)
        assert (type(tensor), tensor.shape, tensor.requires_grad) == (torch.Tensor, IMAGE.shape, False)


def test_validator_reads_iterator_once(validator):
    assert len(validator.prepare_images(iter([IMAGE, IMAGE]), PREPROCESSING, CPU)) == 2


def test_validator_moves_known_image_after_device_changes(validator, device):
    assert validator.prepare_images([IMAGE], PREPROCESSING, device)[0].device == device


def test_validator_warns_of_known_image_after_min_size_changes(validator, caplog):
    validator.prepare_images([IMAGE], Preprocessing(min_size=16, max_size=32), CPU)
    assert "shrinks image 0 10 times" in caplog.text
