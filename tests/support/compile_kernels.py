"""Compile real models' kernels for the compute capabilities in `sys.argv`, and print their resource usage as JSON.

Each kernel is compiled for each of them. `--all-variants` adds the variants that `ALL_VARIANTS_PATTERNS` leaves out.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import triton
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

from fpn_trt.data.video.yuv import Yuv420Format
from fpn_trt.executors.interface import InputFormat
from fpn_trt.frameworks.import_model import import_detector
from fpn_trt.graph.lower import build_merged_graph
from fpn_trt.heads.dense import run_dense_head
from fpn_trt.heads.extras import as_proposals
from fpn_trt.heads.ops.interface import FeatureLevel, FeatureMaps
from fpn_trt.kernels.conv import configs
from fpn_trt.kernels.detection.box_clip import clip_detections
from fpn_trt.kernels.image.yuv_to_rgb import convert_yuv_to_rgb
from fpn_trt.kernels.launch.binary import KernelBinary
from fpn_trt.kernels.launch.device_info import DeviceInfo
from fpn_trt.kernels.launch.precompile import Precompiler
from fpn_trt.quantization.layer_selection import find_int8_candidates, find_observed_tensors
from fpn_trt.runtime.backbone import BackboneRuntime
from fpn_trt.runtime.heads import create_head_ops
from fpn_trt.runtime.pipeline import open_pipeline
from fpn_trt.runtime.platform import Platform
from fpn_trt.runtime.transfer import create_transfer
from fpn_trt.schema.options import Options, Quantization
from fpn_trt.schema.preprocessing import Preprocessing
from fpn_trt.schema.spec import BoxCoding, DetectorSpec, PoolingSpec
from tests.support.conv_variants import launch_conv_variants
from tests.support.layer_kernels import launch_layer_kernels

CPU, UNTRAINED = torch.device("cpu"), {"weights": None, "weights_backbone": None}
# By compute capability, the kernel names of which every variant is compiled. Other kernels get one variant. 7.5 has the
# least shared memory, and 8.6 has the configs of 8.0, 8.9 and 12.0. The interpreter cannot run Hopper's kernels.
ALL_VARIANTS_PATTERNS = {75: "", 86: "", 90: "sm90|group_conv", 100: "stem", 120: "stem"}


def add_synthetic_scales(definition):
    networks = {"main": definition.build_main_network(), "boxes": definition.networks["boxes"]}
    graphs = {
        name: build_merged_graph(network, definition.get_prediction_range(name))[0]
        for name, network in networks.items()
    }
    layers = [layer for name, graph in graphs.items() for layer in find_int8_candidates(name, graph)]
    scales = {tensor: 0.1 for graph in graphs.values() for tensor in find_observed_tensors(graph, layers)}
    return replace(definition, quantization=Quantization(scales=scales, layers=layers))


def build_definitions():
    two_stage = detection.maskrcnn_resnet50_fpn(**UNTRAINED)
    heads = two_stage.roi_heads
    heads.keypoint_roi_pool = MultiScaleRoIAlign(heads.box_roi_pool.featmap_names, 14, 2)
    heads.keypoint_head = detection.keypoint_rcnn.KeypointRCNNHeads(256, [16])
    heads.keypoint_predictor = detection.keypoint_rcnn.KeypointRCNNPredictor(16, 17)
    shallow = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    masks, dense, basic = (
        import_detector(m.eval(), "").definition
        for m in (two_stage, detection.fcos_resnet50_fpn(**UNTRAINED), detection.FasterRCNN(shallow, 91))
    )
    return [(masks, "fp16"), (add_synthetic_scales(masks), "int8"), (dense, "fp16"), (basic, "fp16")]


def launch_detectron2_kernels(workspace):
    """Launch the kernels that only Detectron2's conventions need. Its layers are those of the models above."""
    ops, image_info, input_format = (
        create_head_ops(workspace, True),
        torch.ones(1, 4),
        InputFormat(3, torch.float16, packed=True),
    )
    color, alpha = Preprocessing(antialias=True), Preprocessing(mean=[0] * 4, std=[1] * 4, premultiply_alpha=True)
    for dtype, preprocessing in (torch.uint8, color), (torch.float32, color), (torch.uint8, alpha):
        arguments = [torch.zeros(preprocessing.channels, 9, 9, dtype=dtype)], [(8, 8)], preprocessing
        create_transfer(workspace, input_format, use_triton=True).write_images(
            *arguments, input_format.allocate(workspace, (1, 8, 8)), image_info, image_info.int(), reverse_channels=True
        )
    pooling, deltas = PoolingSpec(levels=["0"], size=(7, 7), samples=0, aligned=True), torch.zeros(16, 4).half()
    detections = ops.refine_boxes(
        deltas, as_proposals([torch.zeros(1, 4)], image_info), BoxCoding(strict=True), image_info
    )
    ops.roi_align(
        [FeatureLevel(torch.zeros(1, 256, 8, 8).half(), 4)], pooling, detections, InputFormat(256, torch.float16)
    )
    clip_detections(workspace, detections, image_info)
    ops.paste_sampled(torch.zeros(1, 1, 28, 28), image_info, (9, 9), 0.5)


def launch_mmdetection_kernels(workspace):
    """Launch the kernels that only MMDetection's conventions need, in one head that has all of them."""
    image_info, input_format = torch.ones(1, 4), InputFormat(3, torch.float16, packed=True)
    preprocessing = Preprocessing(fixed_point=True, square_size=32, square_color=[0.5] * 3)
    create_transfer(workspace, input_format, use_triton=True).write_images(
        [torch.zeros(3, 9, 9, dtype=torch.uint8)], [(8, 8)], preprocessing,
        input_format.allocate(workspace, (1, 32, 32)), image_info, image_info.int(),
    )  # fmt: skip
    anchors = {"cells": [[(0, 0, 1, 1)]], "coding": {"kind": "log distances"}, "top_k": 30000, "bins": 17}
    spec = DetectorSpec(
        architecture="", preprocessing=preprocessing, num_classes=80,
        features={"levels": [{"name": "0", "channels": 8, "stride": 4}]},
        anchors=anchors | {"delta_scales": [2], "centerness": True, "late_centerness": True},
        detections={"score_thresh": 0.001, "nms_thresh": 0.65, "limit": 300},
    )  # fmt: skip
    predictions = {key: [torch.zeros(1, count, 8, 8).half()] for key, count in spec.get_prediction_channels().items()}
    run_dense_head(create_head_ops(workspace, True), FeatureMaps({}, predictions, (32, 32), image_info), spec)


def get_all_configs(device_info, problem):
    """Return the configs of both convolution kernels, whichever is the default."""
    tma_configs = configs.get_tma_configs(problem) if device_info.supports_tma_kernel else ()
    return configs.get_portable_configs(device_info, problem) + tma_configs


def get_resource_class(launch):
    """Return a key that is equal for launches that need the same shared memory and about the same registers.

    For a convolution those depend on its config, its types and what is fused, but not on its channel counts.
    """
    if launch.kernel_name != "_conv2d_kernel":
        return id(launch)
    keywords = launch.keywords
    constants = {name: value for name, value in keywords.items() if name.isupper() or name.startswith("num_")}
    for name in "C_IN", "C_OUT", "APPLY_RELU":
        del constants[name]
    constants["GEOMETRY"] = keywords["GEOMETRY"].kernel_h
    constants["DOWNSAMPLE_C_IN"] = keywords["DOWNSAMPLE_C_IN"] in (64, 128)  # Its K may be a single tile.
    constants["DOWNSAMPLE_GEOMETRY"] = keywords["DOWNSAMPLE_GEOMETRY"] is None
    is_grouped, has_residual = len(keywords["x_ptrs"]) > 1, keywords["residual_ptr"] is not None
    return repr(
        (launch.kernel_name, keywords["x_ptrs"][0], keywords["out_ptrs"][0], is_grouped, has_residual, constants)
    )


def select_variants(launches, compute_capability):
    pattern = ALL_VARIANTS_PATTERNS.get(compute_capability, "^$")
    return {id(item) if re.search(pattern, item.kernel_name) else item.kernel_name: item for item in launches}.values()


def measure_resources(launch):
    kernel = launch.compile()
    KernelBinary.from_triton(kernel)  # Compares the parameters that a launch passes with those in the PTX.
    cubin_path = kernel.metadata_group[f"{kernel.name}.cubin"]
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin_path], text=True)
    constants = {name: value for name, value in launch.keywords.items() if name.isupper() or name.startswith("num_")}
    return {
        "name": launch.kernel_name,
        "is_convolution": ".conv." in launch.module,
        "shared_bytes": kernel.metadata.shared,
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "constants": repr(constants),
    }


@torch.no_grad()
def main(compute_capabilities, all_variants):
    definitions, resources, runtimes = build_definitions(), {}, {}
    for compute_capability in compute_capabilities:
        precompiler = Precompiler(CPU, device_info := DeviceInfo(compute_capability, 100))
        workspace = precompiler.workspace
        family = device_info.is_hopper, configs.uses_mma_sync(device_info)  # It determines what is fused.
        if family not in runtimes:
            runtimes[family] = open_runtimes(definitions, device_info)
        for launch_kernels in runtimes[family]:
            with mock.patch.object(configs, "get_conv_configs", get_all_configs):
                launch_kernels(workspace)
        launch_detectron2_kernels(workspace)
        launch_mmdetection_kernels(workspace)
        with mock.patch.object(configs, "get_conv_configs", get_all_configs):
            launch_conv_variants(workspace)
        launch_layer_kernels(workspace)
        convert_yuv_to_rgb(workspace, torch.zeros(1, 6, dtype=torch.uint8), Yuv420Format((2, 2), (0, 0), True))
        launches = {get_resource_class(launch): launch for launch in precompiler.launches.values()}.values()
        launches = [item for item in launches if device_info.supports_tensor_cores or ".conv." not in item.module]
        launches = launches if all_variants else select_variants(launches, compute_capability)
        with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
            resources[compute_capability] = list(pool.map(measure_resources, launches))
    print(json.dumps(resources))


def open_runtimes(definitions, device_info):
    """Return a function for each detector, and for each ResNet-50 backbone, that launches all of its kernels."""
    platform, functions = Platform(CPU, "native", device_info, use_conv_kernels=True), []
    for index, (definition, precision) in enumerate(definitions):
        options = Options(precision=precision)
        functions.append(open_pipeline(definition, options, platform).launch_all_kernels)
        if index < 2:
            functions.append(
                partial(BackboneRuntime(definition.backbone, options, platform).launch_all_kernels, torch.float32)
            )
    return functions


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:] if word.isdigit()], "--all-variants" in sys.argv)
