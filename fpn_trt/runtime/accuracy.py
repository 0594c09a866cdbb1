"""Compare an executor's outputs with those of its FP32 graph on ONNX Runtime."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from fpn_trt.executors.interface import Executor
from fpn_trt.executors.native.nchw_outputs import NchwOutputLayers
from fpn_trt.executors.runner import GpuRunner
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.graph.probes import ErrorBound, make_probe_images, require_close
from fpn_trt.metrics import compute_relative_error
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.transfer import TorchTransfer
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils import cache

# FP16 rounding gives relative errors of up to 0.013, and a difference of one INT8 step propagates as far as INT8's own
# error. A miscompiled graph has an error above 0.5.
MAX_RELATIVE_ERROR, MAX_INT8_RELATIVE_ERROR = 0.05, 0.3
STORED_STRIDE = 3  # Coprime with every tile size, so that the stored pixels cover each position within a tile.


class Reference(NamedTuple):
    """NCHW inputs, and the FP32 graph's outputs for them at every `stride`-th row and column."""

    inputs: Tensor
    outputs: list[Tensor]
    stride: int = 1

    @classmethod
    def compute(cls, lowered: LoweredNetwork, inputs: Tensor) -> Self:
        return cls(inputs, OrtSession(lowered.reference)(inputs))

    @classmethod
    def load_or_compute(cls, lowered: LoweredNetwork, inputs: Tensor) -> Self:
        """Return the reference that `store_reference` cached for the shape of `inputs`, or else compute one."""
        if lowered.network.is_transient or (data := cache.read_entry(_make_key(lowered, inputs))) is None:
            return cls.compute(lowered, inputs)
        tensors = safetensors.torch.load(data)
        inputs, *outputs = (tensors[str(index)] for index in range(len(tensors)))
        return cls(inputs, outputs, STORED_STRIDE)

    def repeat(self, batch_size: int) -> Self:
        """Return the reference for a batch of `batch_size` that cycles through the inputs."""
        indices = torch.arange(batch_size) % len(self.inputs)
        inputs, *outputs = (tensor[indices] for tensor in [self.inputs, *self.outputs])
        return self._replace(inputs=inputs, outputs=outputs)


def store_reference(lowered: LoweredNetwork, inputs: Tensor) -> None:
    """Cache the reference for `inputs`, which takes seconds to compute, for a check that another machine makes.

    The entry holds `inputs` too, since another CPU may round them differently.
    """

    def serialize() -> bytes:
        outputs = [_subsample(output, STORED_STRIDE) for output in Reference.compute(lowered, inputs).outputs]
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in [inputs, *outputs]]
        return safetensors.torch.save({str(index): tensor for index, tensor in enumerate(copies)})

    cache.get_or_create(_make_key(lowered, inputs), serialize)


def _make_key(lowered: LoweredNetwork, inputs: Tensor) -> str:
    return cache.make_key("reference", lowered.network.fingerprint, lowered.lowering_options, tuple(inputs.shape))


def _subsample(tensor: Tensor, stride: int) -> Tensor:
    return tensor[:, :, ::stride, ::stride] if tensor.ndim == 4 else tensor


def make_native_check_inputs(lowered: LoweredNetwork, preprocessing: Preprocessing | None) -> Tensor:
    """Return an image of a typical size if `preprocessing` is given, and `lowered.examples` otherwise."""
    if preprocessing is None:
        return lowered.examples
    return make_probe_images(preprocessing, preprocessing.get_padded_size_for_ratio(3, 4))[:1]


def get_max_error(lowered: LoweredNetwork) -> float:
    """Return the largest relative error that a correct executor of `lowered` can have."""
    return MAX_INT8_RELATIVE_ERROR if lowered.lowering_options.quantization else MAX_RELATIVE_ERROR


def require_accuracy(
    executor: Executor,
    lowered: LoweredNetwork,
    platform: Platform,
    inputs: Tensor,
    advice: str,
    output_layers: NchwOutputLayers | None = None,
    *,
    compile_kernels: Callable[[], object] = lambda: None,
) -> None:
    """Raise an `AccuracyError` that ends with `advice` if `executor` and ONNX Runtime disagree on NCHW `inputs`.

    `compile_kernels` is called while ONNX Runtime runs, since each can take seconds.
    """
    with ThreadPoolExecutor(1) as thread_pool:
        future = thread_pool.submit(Reference.load_or_compute, lowered, inputs)
        compile_kernels()
    reference = future.result()
    actual = _run_executor(executor, lowered, platform, reference, output_layers)
    expected = dict(zip(lowered.reference.output_names, reference.outputs, strict=True))
    bound = ErrorBound(get_max_error(lowered), advice)
    require_close(f"{executor.name} against its graph on ONNX Runtime", actual, expected, bound)


def measure_error(executor: Executor, lowered: LoweredNetwork, platform: Platform, reference: Reference) -> float:
    """Return the largest relative error among the outputs of `executor`, in any of up to eight parts of the batch."""
    pairs = zip(_run_executor(executor, lowered, platform, reference), reference.outputs, strict=True)
    return max(
        compute_relative_error(actual, expected.to(actual.device))
        for outputs in pairs
        for actual, expected in zip(*(output.chunk(8) for output in outputs), strict=True)
    )


def _run_executor(
    executor: Executor,
    lowered: LoweredNetwork,
    platform: Platform,
    reference: Reference,
    output_layers: NchwOutputLayers | None = None,
) -> list[Tensor]:
    """Return the FP32 outputs of `executor` on a GPU, for the inputs and at the stride of `reference`."""
    inputs = executor.input.quantize(reference.inputs.to(platform.device))
    runner = GpuRunner(executor, platform.device, platform.device_info, len(inputs))
    with runner:
        write_input = partial(TorchTransfer(runner.workspace, executor.input).write_batch, inputs)
        outputs = runner.run((len(inputs), inputs.shape[2], inputs.shape[3]), write_input, list)
        outputs = output_layers(runner.workspace, outputs, torch.float32) if output_layers else outputs
        return [
            lowered.dequantize_output(index, _subsample(output, reference.stride))
            for index, output in enumerate(outputs)
        ]
