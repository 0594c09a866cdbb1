"""Time every supported model, and Faster R-CNN at other sizes and on other backbones, beside its PyTorch original.

Weights are random, with the heads shifted so that an image has about 100 detections.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

import fpn_trt
from benchmarks import common, peers
from benchmarks.common import Comparison
from fpn_trt.measure.reference import build_reference
from fpn_trt.utils.aliases import Backend
from tests.support.backbones import BACKBONE_NAMES, build_faster_rcnn
from tests.support.untrained import build_untrained_model


class Case(NamedTuple):
    model: str = "fasterrcnn_resnet50_fpn"  # Or the name of a backbone, for a Faster R-CNN on it.
    size: tuple[int, int] | None = None  # Of the image, which the model then does not resize.
    batch_sizes: tuple[int, ...] = (1,)
    class_count: int | None = None


DETECTOR_NAMES = [name for name in torchvision.models.list_models(torchvision.models.detection) if "fpn" in name]
FAMILIES = [*DETECTOR_NAMES, "resnet18", "resnet101"]
CASES = {name: Case(name) for name in [*FAMILIES, *BACKBONE_NAMES]} | {
    "320x320": Case(size=(320, 320), batch_sizes=(1, 3, 32)),
    "517x901": Case(size=(517, 901), batch_sizes=(1, 3, 32)),
    "2048x2048": Case(size=(2048, 2048), batch_sizes=(1, 3)),
    "2-classes": Case(class_count=2),
    "1204-classes": Case(class_count=1204),
    "training": Case(),
}


def build_model(case: Case, image: Tensor) -> nn.Module:
    size_limits = {"min_size": min(case.size), "max_size": max(case.size)} if case.size else {}
    if case.model in DETECTOR_NAMES:
        return build_untrained_model(case.model, image, num_classes=case.class_count, **size_limits)
    return build_faster_rcnn(case.model, image)


def freeze_norms(backbone: nn.Module) -> nn.Module:
    """Return a copy with frozen norms, which torchvision gives its pretrained v1 models and PyTorch runs slower."""
    replacements: dict[int, Any] = {}
    for norm in (layer for layer in backbone.modules() if isinstance(layer, nn.BatchNorm2d)):
        replacements[id(norm)] = FrozenBatchNorm2d(norm.num_features, norm.eps).to(common.DEVICE)
        replacements[id(norm)].load_state_dict(norm.state_dict())
    return copy.deepcopy(backbone, replacements)


def make_training_step(model: Any, targets: list[dict[str, Tensor]]) -> Callable[[list[Tensor]], None]:
    """Return a function that runs one SGD step of the heads of `model`, with a learning rate of 0."""
    model.train().requires_grad_().backbone.eval().requires_grad_(False)
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0)

    @torch.enable_grad()
    def run_step(images: list[Tensor]) -> None:
        optimizer.zero_grad()
        torch.stack([*model(images, targets).values()]).sum().backward()
        optimizer.step()

    return run_step


def compare_training(model: Any, image: Tensor) -> Comparison:
    """Return a comparison of one step on two images, whose targets are the model's own detections."""
    (result,) = model([image])
    targets = [{key: result[key][:8] for key in ("boxes", "labels")}] * 2
    backbones = {"fpn-trt": fpn_trt.compile_backbone(model), "stock, frozen norms": freeze_norms(model.backbone)}
    models = {name: peers.replace_backbone(model, backbone) for name, backbone in backbones.items()}
    return Comparison({name: make_training_step(item, targets) for name, item in models.items()}, [[image] * 2])


def make_comparisons(
    report: common.Report, name: str, original: Tensor, backends: list[Backend], *, use_torch_compile: bool
) -> dict[str, Comparison]:
    """Return the comparisons of the case `name`, with a detector for each of `backends`, and report its detections."""
    case = CASES[name]
    image = common.resize_image(original, case.size or common.IMAGE_SIZE)
    model = build_reference(build_model(case, image), common.DEVICE)
    if name == "training":
        return {name: compare_training(model, image)}
    batch = model.transform([image])[0].tensors
    accelerate = partial(fpn_trt.accelerate, model, shapes=[batch.shape[2:]], max_batch=min(8, max(case.batch_sizes)))
    detector = accelerate()
    report.add_row("detections", name, {"count": len(detector([image])[0]["boxes"])})
    detectors = {"fpn-trt": detector, "stock": model} | {
        f"fpn-trt, {item}": accelerate(backend=item) for item in backends
    }
    if common.HAS_GPU and name not in FAMILIES:
        detectors["stock, autocast"] = peers.copy_with_autocast(model)
    if use_torch_compile:
        compiled = peers.TorchCompiled(model.backbone, torch.float32)
        detectors["torch.compile backbone"] = peers.replace_backbone(model, compiled)
    comparisons = {f"{name}, batch of {size}": Comparison(detectors, [[image] * size]) for size in case.batch_sizes}
    if name in FAMILIES:
        backbones = {"fpn-trt": detector.backbone, "stock": model.backbone}
        if not name.endswith("_v2"):
            backbones["stock, frozen norms"] = freeze_norms(model.backbone)
        comparisons[f"{name}, backbone"] = Comparison(backbones, [batch])
    return comparisons


@torch.no_grad()
def main() -> None:
    parser = common.create_parser(__doc__, CASES, loads_model=False)
    parser.add_argument("--backends", nargs="+", choices=["native", "tensorrt"], default=[], help="to time beside auto")
    parser.add_argument("--torch-compile", action="store_true", help="also time stock heads on a compiled backbone")
    arguments = parser.parse_args()
    report, (image,) = common.Report(arguments), common.load_images(arguments.images, 1)
    comparisons: dict[str, Comparison] = {}
    for name in arguments.cases:
        comparisons |= make_comparisons(
            report, name, image, arguments.backends, use_torch_compile=arguments.torch_compile
        )
    common.warm_up(comparisons)
    report.add_timings(comparisons)


if __name__ == "__main__":
    main()
