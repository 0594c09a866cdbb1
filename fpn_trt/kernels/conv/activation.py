"""The activation functions of an epilogue, other than ReLU.

An epilogue does not overlap its own tile's products, so these functions minimize instructions: SiLU and GELU each take
one hardware `tanh`, whose relative error of 2**-11 equals that of rounding to FP16.
"""

import triton
import triton.language as tl

from fpn_trt.kernels.conv.mma_layout import INTERPRETED, downcast_output


@triton.jit
def _approximate_tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = 1 - 2 / (tl.exp(2 * x) + 1)
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def _multiply_by_gate(x: tl.tensor, argument: tl.tensor) -> tl.tensor:
    """Return `x * (1 + tanh(argument)) / 2`."""
    half = 0.5 * x
    return tl.fma(half, _approximate_tanh(argument), half)


@triton.jit
def _clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL), high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def apply_activation(x: tl.tensor, arguments: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return the function named `ACTIVATION`, which may be empty, of the FP32 tile `x`.

    `arguments` are those of `ConvParams.activation_arguments`.
    """
    if ACTIVATION == "silu":
        x = _multiply_by_gate(x, 0.5 * x)
    elif ACTIVATION == "gelu":  # A minimax fit, within 5e-5 of the erf form. Its polynomial decreases beyond the clamp.
        square = tl.minimum(x * x, 50.0)
        x = _multiply_by_gate(x, x * ((square * -3.33507652e-4 + 3.69189898e-2) * square + 0.797573254))
    elif ACTIVATION == "gelu_tanh":
        x = _multiply_by_gate(x, x * (x * x * 3.56774081e-2 + 0.797884561))
    elif ACTIVATION == "mish":  # tanh(softplus(x)) is n / (n + 2), which is 1 in FP32 from x = 20.
        exponential = tl.exp(tl.minimum(x, 20.0))
        n = exponential * (exponential + 2)
        x = x * n / (n + 2)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-1.0 * x))
    elif ACTIVATION == "hard_swish":
        x *= tl.minimum(tl.maximum(x * arguments[0] + arguments[1], 0.0), 1.0)
    elif ACTIVATION == "hard_sigmoid":
        x = _clip(x * arguments[0] + arguments[1], 0.0, 1.0)
    elif ACTIVATION == "clip":
        x = _clip(x, arguments[0], arguments[1])
    elif ACTIVATION == "leaky_relu":
        x = tl.where(x < 0, x * arguments[0], x)
    if ACTIVATION != "":
        if len(arguments) > 2:
            x *= arguments[2]
    return x


@triton.jit
def apply_epilogue(
    x: tl.tensor, arguments: tl.tuple, ACTIVATION: tl.constexpr, APPLY_RELU: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Apply any activation and any ReLU to the FP32 tile `x`, and convert it to `DTYPE`."""
    return downcast_output(apply_activation(x, arguments, ACTIVATION), APPLY_RELU, DTYPE)
