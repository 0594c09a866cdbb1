"""Error checks and contexts for calls to the CUDA driver through NVIDIA's `cuda-bindings`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver


class DriverError(RuntimeError):
    """A call to the CUDA driver failed. Like torch's own CUDA errors, it is a `RuntimeError` with an `error_code`."""

    error_code: int


def call_driver(function: Any, *arguments: Any) -> Any:
    """Return the result of a `function` of `cuda.bindings.driver`, if it has one. Raises `DriverError` if it fails."""
    status, *results = function(*arguments)
    if status:
        raise make_driver_error(function.__name__, status)
    return results[0] if results else None


def make_driver_error(operation: str, status: Any) -> DriverError:
    description = driver.cuGetErrorString(status)[1] or b"unknown error"
    error = DriverError(f"{operation} failed with {status.name}: {description.decode()}")
    error.error_code = int(status)
    return error


@cache
def get_primary_context(device_index: int) -> Any:
    """Return the context that torch uses for the device."""
    call_driver(driver.cuInit, 0)
    return call_driver(driver.cuDevicePrimaryCtxRetain, call_driver(driver.cuDeviceGet, device_index))


@contextmanager
def use_context(context: Any) -> Iterator[None]:
    call_driver(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
