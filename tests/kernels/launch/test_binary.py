"""The layout of a kernel's parameters. `test_architectures` compares it with the PTX of every real kernel."""

import pytest

from fpn_trt.kernels.launch.binary import Argument, KernelBinary

DESCRIPTOR = Argument(["descriptors", 0], "tensordesc<fp16[64]>", {"block_size": [64]})
ARGUMENTS = [DESCRIPTOR, Argument(["flag"], "u1"), Argument(["scale"], "fp32")]
BINARY = KernelBinary("copy", 128, 0, 1, 0, True, False, ARGUMENTS, b"\x7fELF\n\x00")
PTX = """
.visible .entry copy(
    .param .align 64 .b8 copy_param_0[128],
    .param .u32 copy_param_1,
    .param .u64 copy_param_2,
    .param .u8 copy_param_3,
    .param .f32 copy_param_4,
    .param .u64 .ptr .global .align 1 copy_param_5,
    .param .u64 .ptr .global .align 1 copy_param_6
)
{ ld.param.b32 %r1, [copy_param_1]; }
"""


@pytest.mark.parametrize(
    "changed_ptx",
    [PTX.replace(".u32", ".u64"), PTX.replace("[128]", "[64]"), PTX.replace(".param .u8 copy_param_3,", "")],
    ids=["wider", "shorter array", "missing"],
)
def test_parameter_check_accepts_only_ptx_with_the_same_sizes(changed_ptx):
    BINARY.check_parameter_sizes(PTX)
    with pytest.raises(TypeError, match=r"fpn-trt passes \[128, 4, 8, 1, 4, 8, 8\]"):
        BINARY.check_parameter_sizes(changed_ptx)


def test_serialization_round_trips_cubin_with_newline():
    assert KernelBinary.deserialize(BINARY.serialize()) == BINARY
