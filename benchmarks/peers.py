"""The alternatives to fpn-trt. As a script, it runs a PyTorch model on a directory, as torchvision's tutorials do."""

import argparse
import copy
import io
import itertools
import json
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.io import decode_image

import fpn_trt
from fpn_trt.data import coco
from fpn_trt.executors.arena import Arena
from fpn_trt.executors.tensorrt import builder
from fpn_trt.executors.tensorrt.context import Engine, ExecutionContext
from fpn_trt.executors.tensorrt.partition import GraphPartition
from fpn_trt.executors.tensorrt.profiles import Profiles
from fpn_trt.graph.ir import INPUT_NAME
from fpn_trt.graph.lower import LoweringOptions, lower_network
from fpn_trt.graph.passes.fold import replace_frozen_norms
from fpn_trt.kernels.launch.workspace import Workspace
from fpn_trt.utils import cache
from fpn_trt.utils.aliases import Detections

BATCH_SIZE = 8
DYNAMIC_PROFILE = Profiles(((1, 32, 32), (1, 800, 1344), (BATCH_SIZE, 1344, 1344)))


class PlainEngine(nn.Module):
    """An ordinary FP16 ONNX export of a backbone on the same TensorRT, with reused memory and no copies."""

    def __init__(self, backbone: fpn_trt.CompiledBackbone, static_size: tuple[int, int] | None = None) -> None:
        """Build the network of `backbone` for one image of `static_size`, or else for `DYNAMIC_PROFILE`."""
        super().__init__()
        definition, device = backbone.definition, backbone.device
        profiles = Profiles(None, ((1, *static_size),)) if static_size else DYNAMIC_PROFILE

        def build_plan() -> bytes:
            lowered = lower_network(definition.network, LoweringOptions(use_fp16=True), definition.make_examples())
            return builder.build_plan(GraphPartition.from_unpartitioned(lowered), profiles, device)

        key = cache.make_key("plain", definition.network.fingerprint, profiles, builder.get_platform_key(device))
        self._engine, self._level_names = Engine(cache.get_or_create(key, build_plan), key), definition.features.names
        self._contexts: dict[tuple[int, ...], ExecutionContext] = {}
        self._arena = Arena(device)
        self._workspace = Workspace(device, allocator=self._arena)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if (shape := tuple(images.shape)) not in self._contexts:
            self._contexts[shape] = ExecutionContext(self._engine, 0, {INPUT_NAME: shape})
        if self._arena.needs_growth:
            torch.cuda.synchronize()
            self._arena.grow()
        self._arena.release_all()
        (stream := self._engine.stream).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = self._contexts[shape].enqueue([images], self._workspace)
        torch.cuda.current_stream().wait_stream(stream)
        return OrderedDict(zip(self._level_names, outputs, strict=True))


class TorchCompiled(nn.Module):
    """A backbone under `torch.compile` for one shape: FP16, channels-last, frozen weights and CUDA graphs."""

    def __init__(self, backbone: nn.Module, output_dtype: torch.dtype) -> None:
        from torch._inductor import config as inductor_config

        super().__init__()
        module = copy_as_fp16(backbone).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        inductor_config.freezing = True  # Dynamo reads it while tracing, before `options` would apply.

        def run_backbone(images: Tensor) -> dict[str, Tensor]:
            levels = module(images.to(torch.float16, memory_format=torch.channels_last))
            return {name: level.to(output_dtype) for name, level in levels.items()}

        self._run_backbone = torch.compile(run_backbone, dynamic=False, mode="reduce-overhead")

    @torch.no_grad()  # Inductor freezes weights only when gradients are off.
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return self._run_backbone(images)


def copy_as_fp16(backbone: nn.Module) -> nn.Module:
    """Return a copy with ordinary batch norms, which compilers fold into the convolutions."""
    return copy.deepcopy(replace_frozen_norms(backbone)).half()


def export_with_torchvision(model: nn.Module, image: Tensor) -> bytes:
    """Return `model` as ONNX, exported as in torchvision's tests."""
    torch.onnx.export(model, ([image],), file := io.BytesIO(), dynamo=False, opset_version=17)  # type: ignore[arg-type]
    return file.getvalue()


def replace_backbone(model: nn.Module, backbone: nn.Module) -> Any:
    """Return a copy of `model` whose heads run behind `backbone`."""
    return copy.deepcopy(model, {id(model.backbone): backbone})


def copy_with_autocast(model: nn.Module) -> Callable[[Any], Any]:
    """Return a copy of `model` that runs in FP16 on a GPU. A copy, since autocast changes its anchors' dtype."""
    return torch.autocast("cuda", torch.float16, enabled=next(model.parameters()).is_cuda)(copy.deepcopy(model))


class TorchFrameDetector:
    """A torchvision model on host frames, at its fastest: uint8 uploads from pinned memory, autocast and batches."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._device = copy_with_autocast(model), next(model.parameters()).device

    @torch.no_grad()
    def __call__(self, images: list[Tensor]) -> list[Detections]:
        """Return results on the host for uint8 (3, height, width) `images`."""
        results = self._model([image.to(self._device, non_blocking=True) / 255 for image in images])
        return [{key: value.cpu() for key, value in result.items()} for result in results]

    def pin_frame(self, frame: np.ndarray) -> Tensor:
        pixels = torch.from_numpy(frame)
        return (pixels.pin_memory() if self._device.type == "cuda" else pixels).permute(2, 0, 1)

    def stream(self, frames: Iterable[np.ndarray]) -> Iterator[Detections]:
        """Yield each frame's results, while a thread reads and pins the next batch."""
        batches = map(list, itertools.batched(map(self.pin_frame, frames), BATCH_SIZE))
        with ThreadPoolExecutor(1) as executor:
            next_batch: Future[list[Tensor]] = executor.submit(next, batches, [])
            while batch := next_batch.result():
                next_batch = executor.submit(next, batches, [])
                yield from self(batch)


def decode_images(paths: list[str]) -> list[Tensor]:
    return [decode_image(path, "RGB") for path in paths]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--weights")
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model = fpn_trt.load_model(arguments.model, arguments.weights).to(device)
    paths: Any = sorted(map(str, arguments.images.iterdir()))
    loader = DataLoader(
        paths,
        BATCH_SIZE,
        num_workers=min(8, os.cpu_count() or 1),
        collate_fn=decode_images,
        pin_memory=device == "cuda",
        multiprocessing_context="fork",  # Other start methods import torch again.
    )
    results = (item for images in loader for item in model([x.to(device, non_blocking=True) / 255 for x in images]))
    rows = [row | {"image_id": index} for index, result in enumerate(results) for row in coco.rows(result)]
    arguments.output.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
