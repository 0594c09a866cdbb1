"""Parameters and launches of the kernels in `kernels.layers`."""

import torch
from torch.nn import functional

from fpn_trt.kernels.conv.params import ConvGeometry
from fpn_trt.kernels.layers.elementwise import run_elementwise
from fpn_trt.kernels.layers.layer_norm import layer_norm
from fpn_trt.kernels.layers.params import WEIGHT_ALIGNMENT, Expression, OperandLayout, SqueezeExciteParams
from fpn_trt.kernels.layers.pooling import pool2d, space_to_depth
from fpn_trt.kernels.layers.squeeze_excite import squeeze_excite

SIGMOID, SILU = Expression("operand 0,sigmoid 0"), Expression("operand 0,sigmoid 0,mul 0 1")
# Every operation but sine and cosine, whose range reduction needs a stack.
ALL_OPERATIONS = Expression(
    "operand 0,operand 1,operand 2,scalar 0,add 0 1,div 4 2,equal 5 3,less 5 3,max 6 7,min 8 0,mul 9 1,sub 10 2,"
    "where 11 0 1,abs 12,ceil 13,erf 14,exp 15,floor 16,log 17,round 18,sigmoid 19,sqrt 20",
    (0.5,),
)


def make_squeeze_excite_params(weight, bias, second_weight=None, second_bias=None):
    """Return the parameters of a SiLU and a sigmoid gate, from (inputs, outputs) weights that are not padded."""
    first, first_bias, second, second_bias = (
        None if x is None else functional.pad(x, [n for size in x.shape[::-1] for n in (0, -size % WEIGHT_ALIGNMENT)])
        for x in (weight, bias, second_weight, second_bias)
    )
    return SqueezeExciteParams(first, first_bias, len(bias), SIGMOID, SILU, second, second_bias)


def launch_layer_kernels(workspace, batch_size=1, size=8):
    """Launch each kernel with its most demanding parameters."""

    def make_map(channels, size=size, dtype=torch.float16):
        return workspace.empty_feature_map((batch_size, channels, size, size), dtype)

    operands = [make_map(64)[:, 32:], make_map(32, 2 * size, torch.int8), make_map(1, dtype=torch.float32)]
    layouts = [OperandLayout(0), OperandLayout(32, is_resized=True), OperandLayout()]
    run_elementwise(workspace, ALL_OPERATIONS, operands, layouts, make_map(64))
    for is_max in True, False:
        geometry = ConvGeometry(13, 13, 1, 1, 6, 6, 6, 6)
        pool2d(workspace, make_map(64), make_map(64), geometry, is_max=is_max, count_padding=False)
    space_to_depth(workspace, make_map(3, 4 * size), make_map(48), 4)
    layer_norm(workspace, make_map(768), torch.zeros(2, 768), make_map(768), epsilon=1e-6)
    layer = torch.zeros(64, 64, dtype=torch.float16), torch.zeros(64)
    for layers, dtype in (layer, torch.float16), (layer * 2, torch.int8):
        squeeze_excite(workspace, make_squeeze_excite_params(*layers), make_map(64), make_map(64, dtype=dtype))
