import pytest
import torch

import fpn_trt
from fpn_trt.kernels.launch.kernel_store import KERNEL_STORE
from tests.support.assertions import assert_same_levels
from tests.support.images import make_noise
from tests.support.models import build_resnet


@pytest.mark.gpu
@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_engine_reads_residual_only_after_it_is_written(precision):
    """With PDL edges on an H100, TensorRT for RTX 1.6 reads the previous call's residual at this size in FP32."""
    backbone = build_resnet(1, 2, 3, 4).cuda()
    batches = [make_noise(1, 3, 416, 640, device="cuda", seed=seed) for seed in range(2)]
    compiled = fpn_trt.compile_backbone(
        backbone, precision=precision, backend="tensorrt", shapes=[(416, 640)], max_batch=1
    )
    for images in batches * 10:
        assert_same_levels(compiled(images), backbone(images), 5e-3)


@pytest.mark.gpu
@pytest.mark.tensorrt
def test_own_kernels_keep_pdl_edges_and_give_results_of_strict_graph(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("PDL needs compute capability 9")
    backbone, has_function, kept_edges = build_resnet(1, 2, 3, 4).cuda(), KERNEL_STORE.has_function, []
    batches = [make_noise(1, 3, 416, 640, device="cuda", seed=seed) for seed in range(2)]

    def run_batches(keeps_edge):
        monkeypatch.setattr(KERNEL_STORE, "has_function", keeps_edge)
        compiled = fpn_trt.compile_backbone(backbone, backend="tensorrt", shapes=[(416, 640)], max_batch=1)
        return [compiled(images) for images in batches * 20]

    def record_edge(handle):
        kept_edges.append(has_function(handle))
        return kept_edges[-1]

    torch.testing.assert_close(run_batches(record_edge), run_batches(lambda _: False), rtol=0, atol=0)
    assert any(kept_edges)
