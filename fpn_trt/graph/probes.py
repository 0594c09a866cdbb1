"""Synthetic inputs for checking a graph, its error bounds, and its activation ranges."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fpn_trt.errors import AccuracyError
from fpn_trt.graph.ir import FLOAT32, Graph
from fpn_trt.graph.ort_session import OrtSession
from fpn_trt.metrics import compute_level_errors
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.utils.aliases import Size


class ErrorBound(NamedTuple):
    max_error: float
    advice: str


FP32_GRAPH_BOUND = ErrorBound(1e-3, "Look for randomness or state in `forward`.")
FP16_GRAPH_BOUND = ErrorBound(3e-2, "Use precision='fp32'.")


def make_probe_images(preprocessing: Preprocessing, size: Size) -> Tensor:
    """Return a normalized (3, channels, *size) batch that produces large activations.

    The images are multi-scale noise, saturated blocks and uniform white.
    """
    generator = torch.Generator().manual_seed(0)
    octaves = [
        torch.rand(1, preprocessing.channels, resolution, resolution, generator=generator, dtype=torch.float32)
        for resolution in (4, 12, 36, 108)
    ]
    blocks = interpolate(octaves[1].round(), size)
    noise = sum(interpolate(octave - 0.5, size, mode="bilinear") for octave in octaves) + 0.5
    images = torch.cat([torch.as_tensor(noise).clamp(0, 1), blocks, torch.ones_like(blocks)])
    mean, std = (
        torch.tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (preprocessing.mean, preprocessing.std)
    )
    return (images - mean) / std


def get_probe_size(preprocessing: Preprocessing, default_size: Size) -> Size:
    """Return `default_size`, or the model's padded size if it has only one."""
    return preprocessing.get_max_padded_size() if preprocessing.has_static_shape else default_size


def make_probe_noise(shape: Sequence[int], peak: float = 4.0) -> Tensor:
    """Return deterministic Gaussian noise that imitates feature maps with a magnitude of up to about `peak`."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32) * (peak / 4)


def require_close(
    description: str, actual: Sequence[Tensor], expected: Mapping[str, Tensor], bound: ErrorBound
) -> None:
    """Raise an `AccuracyError` that starts with `description` if an output's relative error exceeds `bound`."""
    errors = compute_level_errors(dict(zip(expected, actual, strict=True)), expected)
    if mismatches := [f"{name!r} by {error:.2g}" for name, error in errors.items() if error > bound.max_error]:
        raise AccuracyError(
            f"{description}: outputs differ, {', '.join(mismatches)}; "
            f"expected a relative error of at most {bound.max_error}. {bound.advice}"
        )


class ActivationRanges(NamedTuple):
    peaks: dict[str, float]  # The largest magnitude of each activation.
    max_elements_per_pixel: float  # The element count of the largest activation, per input pixel.


def measure_ranges(graph: Graph, examples: Tensor) -> ActivationRanges:
    """Return the activation ranges of the FP32 `graph` on `examples`.

    The examples run one at a time, because ONNX Runtime may keep every activation until a run ends.
    """
    names, instrumented = graph.find_activations(), graph.copy()
    peaks = [
        instrumented.add_node("ReduceMax", [instrumented.add_node("Abs", [name], f"{name}/abs")], f"{name}/peak")
        for name in names
    ]
    counts = [
        instrumented.add_node(
            "Cast", [instrumented.add_node("Size", [name], f"{name}/size")], f"{name}/count", to=FLOAT32
        )
        for name in names
    ]
    instrumented.set_outputs([*peaks, *counts])
    session = OrtSession(instrumented)
    measurements = torch.tensor(
        [[value.item() for value in session(example)] for example in examples.split(1)], dtype=torch.float32
    )
    maxima = measurements.nan_to_num(torch.inf).amax(0).tolist()
    return ActivationRanges(dict(zip(names, maxima, strict=False)), max(maxima[len(names) :]) / examples[0, 0].numel())
