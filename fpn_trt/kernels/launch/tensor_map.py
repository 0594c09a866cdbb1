"""Encode Triton's TMA descriptors as the `CUtensorMap` parameters of a kernel."""

import ctypes
import operator
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import driver

from fpn_trt.kernels.launch.cuda_driver import call_driver, make_driver_error

TENSOR_MAP_BYTES = 128  # Also its alignment.
_ENCODER_ABI_VERSION = 12000  # The CUDA version that introduced the encoding functions.
_HOST_DATA_TYPES = {8: 10, 9: 8, 10: 9}  # The compiler reports PTX's numbers, of which these differ from the driver's.
# Drivers up to CUDA 13.1 set a bit in every tiled map that is valid only for tensors of at least 128 KiB.
_LAST_FAULTY_DRIVER_VERSION, _MIN_LARGE_TENSOR_BYTES, _LARGE_TENSOR_BIT = 13010, 128 << 10, 64 + 21


class TensorMapEncoder:
    """Encodes the descriptors that one parameter of a kernel receives. `settings` is the compiler's metadata for it.

    It is not thread-safe.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._data_type = _HOST_DATA_TYPES.get(settings["elem_type"], settings["elem_type"])
        self._access_settings = (
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            settings["swizzle"],
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        )
        self._item_size, self._block_shape = settings["elem_size"], settings["block_size"]
        self._is_im2col = settings.get("is_im2col", False)
        # The driver requires an aligned tensor map, which the wrappers in `cuda-bindings` do not allocate.
        buffer = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        self._output = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(
            buffer, -ctypes.addressof(buffer) % TENSOR_MAP_BYTES
        )

    def __call__(self, descriptor: Any) -> tuple[Any, ...]:
        """Return the kernel's parameters for `descriptor`: the tensor map, then its shape and its strides."""
        shape, strides, window = (*descriptor.shape,), (*descriptor.strides,), None
        if self._is_im2col:
            window = (
                (*descriptor.pixel_box_lower_corner,),
                (*descriptor.pixel_box_upper_corner,),
                (*(descriptor.element_strides or [1] * len(shape)),),
            )
        return _encode_cached(self, descriptor.base.data_ptr(), shape, strides, descriptor.padding, window)

    def encode(
        self, address: int, shape: tuple[int, ...], strides: tuple[int, ...], padding: str, window: Any
    ) -> tuple[Any, ...]:
        """`window` has an im2col map's lower corner, upper corner and element strides, and is None for a tiled map."""
        byte_strides = [stride * self._item_size for stride in strides]
        # The driver lists the innermost dimension first. It ignores the last stride, which stands for the whole tensor.
        tensor = (
            self._data_type, len(shape), ctypes.c_void_p(address), _pack_reversed("Q", shape),
            _pack_reversed("Q", [shape[0] * byte_strides[0], *byte_strides[:-1]]),
        )  # fmt: skip
        settings = *self._access_settings, int(padding == "nan")
        if window:
            lower_corner, upper_corner, element_strides = [_pack_reversed("i", item) for item in window]
            pixel_count, channel_count = self._block_shape
            box = lower_corner, upper_corner, channel_count, pixel_count, element_strides
            return self._call_driver("cuTensorMapEncodeIm2col", *tensor, *box, *settings), *shape, *strides
        tile = _pack_reversed("I", self._block_shape), _pack_reversed("I", [1] * len(shape))
        data = self._call_driver("cuTensorMapEncodeTiled", *tensor, *tile, *settings)
        last_offset = sum(map(operator.mul, shape, byte_strides)) - sum(byte_strides)
        is_small = last_offset + 1 < _MIN_LARGE_TENSOR_BYTES
        if is_small and call_driver(driver.cuDriverGetVersion) <= _LAST_FAULTY_DRIVER_VERSION:
            data = (int.from_bytes(data, "little") & ~(1 << _LARGE_TENSOR_BIT)).to_bytes(TENSOR_MAP_BYTES, "little")
        return data, *shape, *strides

    def _call_driver(self, function_name: str, *arguments: Any) -> bytes:
        """Return the tensor map that the driver's `function_name` encodes from the C `arguments`."""
        if status := _get_driver_function(function_name)(self._output, *arguments):
            raise make_driver_error(function_name, driver.CUresult(status))
        return self._output.raw


_encode_cached = lru_cache(4096)(TensorMapEncoder.encode)  # The weights' maps are the same at every image size.


@cache
def _get_driver_function(name: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int)(call_driver(driver.cuGetProcAddress, name.encode(), _ENCODER_ABI_VERSION, 0))


def _pack_reversed(type_code: str, values: Sequence[int]) -> bytes:
    return array(type_code, values[::-1]).tobytes()
