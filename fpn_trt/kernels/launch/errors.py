"""The exception after which a module falls back from the kernels to torch's operators."""

from fpn_trt.errors import EngineError


class KernelError(EngineError):
    """A kernel cannot be compiled or loaded on this machine."""
