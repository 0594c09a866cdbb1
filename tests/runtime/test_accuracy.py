"""The FP32 outputs that `compile` stores for a check on another machine."""

import pytest
import torch

import fpn_trt
from fpn_trt.executors.native.executor import NativeExecutor
from fpn_trt.runtime import accuracy
from fpn_trt.runtime.accuracy import Reference
from tests.support.devices import NATIVE_PLATFORM
from tests.support.tuning import lower_residual_block


@pytest.fixture(scope="module")
def lowered():
    return lower_residual_block()


@pytest.fixture
def stored_inputs(lowered, empty_cache):
    accuracy.store_reference(lowered, inputs := torch.randn(1, 3, 16, 20))
    return inputs


def test_stored_reference_has_its_own_inputs_and_every_third_pixel(lowered, stored_inputs):
    actual = Reference.load_or_compute(lowered, torch.zeros_like(stored_inputs))
    (expected,) = Reference.compute(lowered, stored_inputs).outputs
    torch.testing.assert_close(tuple(actual), (stored_inputs, [expected[..., ::3, ::3]], 3))


def test_reference_is_computed_when_stored_one_has_another_shape(lowered, stored_inputs):
    assert Reference.load_or_compute(lowered, torch.zeros(1, 3, 8, 8)).outputs[0].shape == (1, 128, 4, 4)


@pytest.mark.gpu
def test_stored_reference_accepts_correct_executor_and_rejects_wrong_one(lowered, stored_inputs):
    native = NativeExecutor(lowered, NATIVE_PLATFORM.device, NATIVE_PLATFORM.device_info)
    accuracy.require_accuracy(native, lowered, NATIVE_PLATFORM, stored_inputs, "")
    native.program.steps[-1].convs[0].bias_scale[0] += 1
    with pytest.raises(fpn_trt.AccuracyError, match="outputs differ"):
        accuracy.require_accuracy(native, lowered, NATIVE_PLATFORM, stored_inputs, "")
