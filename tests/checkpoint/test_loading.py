import torch
from torch import nn

from fpn_trt.checkpoint.loading import load_and_describe_mismatch


def test_load_and_describe_mismatch_names_tensor_with_unconvertible_dtype():
    state_dict = {"weight": torch.zeros(1, 1, dtype=torch.uint8).view(torch.bits8), "bias": torch.zeros(1)}
    assert load_and_describe_mismatch(nn.Linear(1, 1), state_dict) == "the dtypes cannot be converted for weight"
