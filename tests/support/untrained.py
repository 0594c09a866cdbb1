"""Detectors with random weights, scaled so that they produce as many candidates as trained ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision.models import get_model

from fpn_trt.frameworks.torchvision.support import get_thresholds_owner


@torch.no_grad()
def calibrate_norms(module: nn.Module, run: Callable[[], object]) -> None:
    """Set the batch norms' statistics from one call of `run`, and scale residual branches down as training does."""
    norms = [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    resnet_blocks = [block for block in module.modules() if hasattr(block, "downsample") and hasattr(block, "bn2")]
    residual_norms = [getattr(block, "bn3", block.bn2) for block in resnet_blocks]
    residual_norms += [block.block[-1][1] for block in module.modules() if getattr(block, "use_res_connect", False)]
    for norm in residual_norms:  # A deep random network otherwise amplifies every rounding error.
        norm.weight.fill_(min(0.2, 3.2 / len(residual_norms)))
    for norm in norms:
        norm.momentum, norm.training = 1.0, True
    run()
    for norm in norms:
        norm.running_var.clamp_(min=0.1 * norm.running_var.mean())
    module.eval()


@torch.no_grad()
def linearize_silu_layers(module: nn.Module) -> None:
    """Give each batch norm's output a mean of 1 and a standard deviation of 0.5, where SiLU is nearly linear.

    With the default 0 and 1, each SiLU amplifies errors, until rounding dominates the outputs of a deep network.
    """
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.weight.fill_(0.5)
            layer.bias.fill_(1.0)


def _capture_outputs(model: nn.Module, layer: nn.Module, image: Tensor) -> list[Tensor]:
    outputs = []
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        model([image])
    return outputs


def standardize_outputs(model: nn.Module, layer: nn.Module, image: Tensor, std: float) -> Tensor:
    """Give each output channel of `layer` zero mean on `image`, and all together `std`. Return (rows, channels)."""
    rows = torch.cat([output.movedim(1, -1).flatten(0, -2) for output in _capture_outputs(model, layer, image)])
    mean, scale = rows.mean(0), std / (rows - rows.mean(0)).std()
    layer.weight *= scale
    layer.bias.copy_((layer.bias - mean) * scale)
    return (rows - mean) * scale


def _find_threshold(values: Tensor, count: int) -> Tensor:
    """Return a threshold that `count` of `values` exceed. It is midway between two, so rounding cannot matter."""
    return values.flatten().topk(count + 1).values[-2:].mean()


@torch.no_grad()
def calibrate_heads(model: nn.Module, image: Tensor, candidate_count: int = 150) -> nn.Module:
    """Shift the classifier's bias so that `candidate_count` boxes exceed the model's `score_thresh` on `image`."""
    score_thresh = get_thresholds_owner(model).score_thresh
    if hasattr(model, "rpn"):
        standardize_outputs(model, model.rpn.head.cls_logits, image, 1.0)
        standardize_outputs(model, model.rpn.head.bbox_pred, image, 0.2)
        standardize_outputs(model, model.roi_heads.box_predictor.bbox_pred, image, 0.5)
        classifier = model.roi_heads.box_predictor.cls_score
        logits = standardize_outputs(model, classifier, image, 1.5)
        exp_logits = logits[:, 1:].exp()
        # The background bias at which each box's score equals the threshold.
        bias_limits = (exp_logits / score_thresh - exp_logits.sum(1, keepdim=True)).clamp(min=1e-9).log() - logits[
            :, :1
        ]
        classifier.bias[0] += _find_threshold(bias_limits, min(candidate_count, bias_limits.numel() // 2))
    else:
        regression_head, classifier = model.head.regression_head, model.head.classification_head.cls_logits
        standardize_outputs(model, regression_head.bbox_reg, image, 0.2)
        if hasattr(regression_head, "bbox_ctrness"):
            standardize_outputs(model, regression_head.bbox_ctrness, image, 0.1)
            regression_head.bbox_reg.bias += 2
            score_thresh = 2 * score_thresh**2
        logits = standardize_outputs(model, classifier, image, 1.0)
        classifier.bias += torch.tensor(score_thresh).logit().item() - _find_threshold(logits, candidate_count)
    return model


def build_untrained_model(name: str, image: Tensor, **arguments: object) -> nn.Module:
    """Return torchvision's detector `name` on the device of `image`, with about 100 detections on it."""
    torch.manual_seed(0)
    model = get_model(name, weights=None, weights_backbone=None, **arguments).to(image.device).eval()
    calibrate_norms(model, lambda: model([image]))
    return calibrate_heads(model, image)
