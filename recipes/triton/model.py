"""A model for Triton Inference Server's Python backend, which serves the bundle `model.fpn` in its directory.

A request holds an image file, and its response holds the JSON of `fpn-trt serve`. Both are UINT8 tensors and pass
through DLPack, because a backend that was built for NumPy 1 corrupts BYTES tensors and `as_numpy` under NumPy 2.
"""

import gc
import json
import os
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils
import yaml

import fpn_trt
from fpn_trt.batch.bounded_map import THREAD_COUNT
from fpn_trt.serving import replies
from fpn_trt.serving.decoding import Upload, decode_upload, warm_up_decoder
from fpn_trt.serving.limits import Limits
from fpn_trt.serving.worker import Worker

DEVICE_CHECK_INTERVAL_SECONDS = 2


class TritonPythonModel:
    """`execute` returns before its requests finish, so that the next ones are decoded while the GPU runs."""

    def initialize(self, arguments: dict[str, str]) -> None:
        options = _parse_options(json.loads(arguments["model_config"])["parameters"])
        limits = Limits(max_pixels=int(options.pop("max_pixels", Limits.max_pixels)))
        is_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if is_gpu else "cpu"
        detector = fpn_trt.load(Path(__file__).with_name("model.fpn"), device=device, **options)
        self._worker, self._limits, self._class_names = Worker(detector), limits, detector.class_names
        warm_up_decoder()
        self._worker.warm_up()
        gc.freeze()  # A full collection of torch's and the model's objects would pause every request.
        # Further requests stay in Triton's queue, where an instance on another GPU can take them.
        self._capacity = threading.Semaphore(limits.max_requests)
        self._decoding_pool = ThreadPoolExecutor(THREAD_COUNT)
        self._response_pool = ThreadPoolExecutor(1)  # Sending waits for the server's process.
        self._server_pid, self._stop_event = os.getppid(), threading.Event()
        tasks = self._worker.run, self._watch_device
        self._threads = [threading.Thread(target=self._run_or_stop_server, args=[task]) for task in tasks]
        for thread in self._threads:
            thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._capacity.acquire()
            send_result = partial(self._response_pool.submit, self._send_response, request.get_response_sender())
            image = pb_utils.get_input_tensor_by_name(request, "image")
            if (shape := tuple(image.shape()))[0] == 1:
                self._decoding_pool.submit(self._submit_file, np.from_dlpack(image).tobytes(), send_result)
            else:
                message = f"image has shape {shape}; expected (1, byte count). Send each file in its own request."
                send_result(replies.make_error_reply(HTTPStatus.BAD_REQUEST, message))

    def finalize(self) -> None:
        self._stop_event.set()
        self._worker.stop(replies.SHUTTING_DOWN_REPLY)
        self._decoding_pool.shutdown()
        for thread in self._threads:
            thread.join()
        self._worker.close()
        self._response_pool.shutdown()
        gc.unfreeze()

    def _submit_file(self, data: bytes, send_result: Callable[[replies.ImageResult | replies.Reply], object]) -> None:
        try:
            image = decode_upload(Upload(data), self._limits)
        except Exception as error:
            send_result(replies.make_exception_reply(error))
        else:
            self._worker.submit(image, send_result)

    def _watch_device(self) -> None:
        """Raise once the GPU is lost, which an idle instance would not notice otherwise."""
        while not self._stop_event.wait(DEVICE_CHECK_INTERVAL_SECONDS):
            self._worker.check_device()

    def _run_or_stop_server(self, task: Callable[[], None]) -> None:
        """Shut the server down if `task` raises. Its health checks would keep passing while every request fails."""
        try:
            task()
        except Exception:
            self._worker.stop(replies.FAILED_REPLY)
            pb_utils.Logger.log_error(f"The detector has failed, so the server exits.\n{traceback.format_exc()}")
            if not self._stop_event.is_set():
                self._stop_event.set()
                os.kill(self._server_pid, signal.SIGTERM)

    def _send_response(self, sender: Any, result: replies.ImageResult | replies.Reply) -> None:
        try:
            sender.send(
                _make_response(self._encode_result(result)), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            )
        except Exception:
            pb_utils.Logger.log_error(f"A response was not sent.\n{traceback.format_exc()}")
        finally:
            self._capacity.release()

    def _encode_result(self, result: replies.ImageResult | replies.Reply) -> replies.Reply:
        if isinstance(result, replies.Reply):
            return result
        try:
            return replies.make_detections_reply(result, self._class_names, None)
        except Exception as error:
            return replies.make_exception_reply(error)


def _parse_options(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the config's `parameters` as YAML values. Uppercase ones, such as EXECUTION_ENV_PATH, are Triton's."""
    return {name: yaml.safe_load(value["string_value"]) for name, value in parameters.items() if not name.isupper()}


def _make_response(reply: replies.Reply) -> Any:
    if reply.status == HTTPStatus.OK:
        body = torch.frombuffer(bytearray(reply.body), dtype=torch.uint8)[None]
        return pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("reply", body)])
    is_client_error = HTTPStatus(reply.status).is_client_error
    code = pb_utils.TritonError.INVALID_ARG if is_client_error else pb_utils.TritonError.INTERNAL
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(json.loads(reply.body)["error"], code))
