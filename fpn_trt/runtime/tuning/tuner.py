"""Tune a detector on this GPU: search for faster configs and backends, check them, and store those that pass."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from fpn_trt.executors.native.executor import LayerConfigs, NativeExecutor
from fpn_trt.executors.tensorrt.profiles import COMMON_RATIOS
from fpn_trt.graph.definition import DetectorDefinition
from fpn_trt.graph.lower import LoweredNetwork
from fpn_trt.graph.probes import make_probe_images
from fpn_trt.graph.torch_ops import UnsupportedError
from fpn_trt.kernels.launch.errors import KernelError
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.runtime import accuracy, executor_selection
from fpn_trt.runtime.accuracy import Reference
from fpn_trt.runtime.executor_selection import precompile_kernels, run_sample_shapes
from fpn_trt.runtime.pipeline import lower_networks
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.tuning import conv_search, store, timing
from fpn_trt.runtime.tuning.backends import format_shape, list_engine_shapes, measure_backends
from fpn_trt.schema.options import Options
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import Shape, Size
from fpn_trt.utils.progress import make_progress_bar
from fpn_trt.utils.text import format_count

log = logging.getLogger(__name__)
# Another config only reorders sums, so its error must stay near the default's, which is far below the general limit.
MAX_ERROR_RATIO, ERROR_FLOOR = 2.0, 1e-3

type ReferenceSource = Callable[[Size], Reference]  # Returns the reference for a few inputs of a (height, width).


def tune_detector(definition: DetectorDefinition, options: Options, platform: Platform) -> None:
    """Tune each network of `definition` at the shapes of `options`, and store the choices for later starts."""
    spec, networks = definition.spec, lower_networks(definition, options, platform)
    shapes, main = list_tuning_shapes(spec.preprocessing, options), networks.pop("main")
    for name, lowered in networks.items():
        native = executor_selection.create_native_executor(lowered, platform, int8_input=True)
        native.input = native.input._replace(channels_last=True)  # As RoIAlign writes it.
        reference = Reference.compute(lowered, lowered.examples)
        get_reference = {spec.poolings[name].size: reference}.__getitem__
        tune_configs(name, native, lowered, platform, list_box_shapes(spec, name, shapes), get_reference)
    if platform.backend == "tensorrt":
        return
    try:
        native = executor_selection.create_native_executor(main, platform)
    except UnsupportedError as error:
        log.info("The main network is not tuned, since %s.", error)
        return
    get_reference = cache(lambda size: Reference.compute(main, make_probe_images(spec.preprocessing, size)[:1]))
    native = tune_configs("main", native, main, platform, shapes, get_reference)
    if platform.backend == "auto":
        tune_backends(native, main, platform, options, spec.preprocessing, get_reference)


def list_tuning_shapes(preprocessing: Preprocessing, options: Options) -> list[Shape]:
    """Return `options.shapes`, or else the padded sizes of common photos, each at batch 1 and at `max_batch`."""
    sizes = options.shapes or [preprocessing.get_padded_size_for_ratio(*ratio) for ratio in COMMON_RATIOS]
    if preprocessing.has_static_shape:
        sizes = [preprocessing.get_max_padded_size()]
    return list(dict.fromkeys((count, height, width) for height, width in sizes for count in (1, options.max_batch)))


def list_box_shapes(spec: DetectorSpec, name: str, image_shapes: Sequence[Shape]) -> list[Shape]:
    """Return the input shapes of the per-box network `name` for batches of `image_shapes`."""
    selection = spec.detections if name in ("masks", "keypoints") else spec.proposals
    assert selection is not None
    return list(dict.fromkeys((shape[0] * selection.limit, *spec.poolings[name].size) for shape in image_shapes))


def tune_configs(
    name: str,
    native: NativeExecutor,
    lowered: LoweredNetwork,
    platform: Platform,
    shapes: Sequence[Shape],
    get_reference: ReferenceSource,
) -> NativeExecutor:
    """Store the configs that make the network `name` faster at each of `shapes`, and return `native` with them."""
    if platform.conv_device_info is None:
        return native
    tuned = dict(native.tuned_configs)
    for shape in make_progress_bar(f"Tuning the {name} network", shapes):
        try:
            reference = get_reference(shape[1:]).repeat(shape[0])
            baseline = native.replace_configs({shape: tuned.get(shape, {})})
            proposals = search_configs(native, platform, reference.inputs)
            tuned[shape] = select_proposal(name, baseline, proposals, lowered, platform, reference)
        except torch.OutOfMemoryError:
            log.warning("The %s network is not tuned at %s: out of GPU memory.", name, format_shape(shape))
    store.write_configs(lowered, platform, tuned)
    return native.replace_configs(tuned)


def search_configs(native: NativeExecutor, platform: Platform, inputs: Tensor) -> list[LayerConfigs]:
    """Time each layer's candidates on the NCHW `inputs`, and return the proposals of `conv_search`."""
    from fpn_trt.kernels.launch.precompile import Precompiler  # Imports Triton, which is optional.

    assert platform.device_info is not None
    shape = len(inputs), inputs.shape[2], inputs.shape[3]
    dry_workspace = Precompiler(platform.device, platform.device_info).workspace
    passes = conv_search.list_passes(conv_search.list_layer_candidates(native, shape, dry_workspace))

    def launch_passes(selected_passes: Sequence[LayerConfigs], workspace: Workspace) -> None:
        for configs in selected_passes:
            run_sample_shapes(native.replace_configs(dict.fromkeys(native.sample_shapes, configs)), workspace)

    precompile_kernels(platform, partial(launch_passes, [{}]))
    with suppress(KernelError):  # This compiles all passes in parallel. `time_pass` skips those that fail.
        precompile_kernels(platform, partial(launch_passes, passes))

    def time_pass(configs: LayerConfigs) -> conv_search.LayerTimes:
        try:
            precompile_kernels(platform, partial(launch_passes, [configs]))
        except KernelError as error:
            log.debug("The configs %s are skipped: %s", configs, error)
            return defaultdict(lambda: math.inf)
        return conv_search.time_layers(native, platform, inputs, configs)

    return conv_search.propose_configs(passes, time_pass) if passes else []


def select_proposal(
    name: str,
    baseline: NativeExecutor,
    proposals: Sequence[LayerConfigs],
    lowered: LoweredNetwork,
    platform: Platform,
    reference: Reference,
) -> LayerConfigs:
    """Return the configs to keep at the shape of `reference`: those of `baseline`, or of an accurate, faster proposal.

    Each proposal must beat the best so far, in a timing of the whole network.
    """
    shape = len(reference.inputs), reference.inputs.shape[2], reference.inputs.shape[3]
    best, speedup, description = baseline, 1.0, f"The {name} network at {format_shape(shape)}"
    executor_selection.precompile_executors(platform, baseline)
    for configs in proposals:
        candidate = baseline.replace_configs({shape: configs})
        result = timing.compare_executors(best, candidate, platform, reference.inputs)
        if not result.is_faster:
            continue
        default_error = accuracy.measure_error(baseline.replace_configs({}), lowered, platform, reference)
        max_error = min(accuracy.get_max_error(lowered), MAX_ERROR_RATIO * default_error + ERROR_FLOOR)
        if (error := accuracy.measure_error(candidate, lowered, platform, reference)) > max_error:
            message = "%s discards faster configs, whose relative error is %.2g; expected at most %.2g."
            log.warning(message, description, error, max_error)
            continue
        best, speedup = candidate, speedup * result.baseline_ms / result.candidate_ms
    configs = best.tuned_configs[shape]
    if best is baseline:
        log.info("%s keeps its configs, since no others are faster.", description)
    else:
        log.info("%s is %.1f%% faster with %s.", description, 100 * (speedup - 1), format_count(len(configs), "config"))
    return configs


def tune_backends(
    native: NativeExecutor,
    lowered: LoweredNetwork,
    platform: Platform,
    options: Options,
    preprocessing: Preprocessing,
    get_reference: ReferenceSource,
) -> None:
    """Store the faster backend for each shape, if an engine can be built."""
    if (engine := executor_selection.create_auto_engine(lowered, platform, options, preprocessing)) is None:
        return
    backend_store = store.BackendStore(lowered, platform, options, preprocessing)
    previous, prefer_native = backend_store.read(), executor_selection.prefers_native(native, platform)
    shapes = list_engine_shapes(engine.profiles, list_tuning_shapes(preprocessing, options))
    executor_selection.precompile_executors(platform, engine, native)
    engine_wins = dict(
        measure_backends(
            engine, native, platform, preprocessing, shapes, lambda shape: previous.get(shape, not prefer_native)
        )
    )
    for shape in [shape for shape, is_faster in engine_wins.items() if is_faster]:
        error = accuracy.measure_error(engine, lowered, platform, get_reference(shape[1:]).repeat(shape[0]))
        if error > (max_error := accuracy.get_max_error(lowered)):
            message = "The native backend runs %s, where the engine's relative error is %.2g; expected at most %.2g."
            log.warning(message, format_shape(shape), error, max_error)
            engine_wins[shape] = False
    backend_store.write(engine_wins)
