"""The metadata of a standalone file: its input, its outputs and its detector spec. This is a stored format."""

import base64
import binascii
import json
import logging
import re
import zlib
from typing import Annotated, Literal

from pydantic import Field

from fpn_trt import __version__
from fpn_trt.errors import InputError
from fpn_trt.executors.tensorrt.profiles import COMMON_RATIOS
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.aliases import Precision
from fpn_trt.utils.validation import FrozenModel, InputSize, translate_validation_errors

log = logging.getLogger(__name__)
COUNT_OUTPUT = "num_detections"
BOXES_OUTPUT = "detection_boxes"
SCORES_OUTPUT = "detection_scores"
CLASSES_OUTPUT = "detection_classes"
MASKS_OUTPUT = "detection_masks"
KEYPOINTS_OUTPUT = "detection_keypoints"
METADATA_KEY = "fpn_trt"
# A plan has no metadata section, and other tools reject a plan with a header, so the network's name stores it.
ENGINE_NAME_PREFIX = "fpn-trt detector "
MAX_ENGINE_NAME_LENGTH = 4095
MAX_JSON_BYTES = 1 << 20


class ModelMetadata(FrozenModel):
    format: Literal[1] = 1
    made_by: str
    precision: Precision
    size: InputSize  # The input's height and width.
    max_batch: Annotated[int, Field(gt=0, le=256)]
    spec: DetectorSpec

    @classmethod
    def from_spec(cls, spec: DetectorSpec, options: Options) -> "ModelMetadata":
        """Return the metadata of a new file. Without `options.shapes`, its size is that of the most common images."""
        preprocessing = spec.preprocessing
        if options.shapes:
            size = options.shapes[0]
        elif preprocessing.fixed_size:
            size = preprocessing.get_resized_size(1, 1)
        else:
            size = preprocessing.get_padded_size_for_ratio(*COMMON_RATIOS[0])
        fields = {"precision": options.precision, "max_batch": options.max_batch, "size": size, "spec": spec}
        with translate_validation_errors("bad options"):
            return cls.model_validate({"made_by": f"fpn-trt {__version__}", **fields})

    @classmethod
    def parse(cls, text: str | bytes, file_name: str) -> "ModelMetadata":
        """Validate the JSON `text`. `file_name` is for error messages."""
        with translate_validation_errors(f"{file_name} has metadata that this release does not read"):
            return cls.model_validate_json(text)

    @classmethod
    def from_plan(cls, plan: bytes, file_name: str) -> "ModelMetadata | None":
        """Return the metadata in `plan`, or None. It is not deserialized, so none of its code runs."""
        if not (match := re.search(f"{ENGINE_NAME_PREFIX}([A-Za-z0-9+/=]+)\\.".encode(), plan)):
            return None
        try:
            return cls.parse(zlib.decompressobj().decompress(base64.b64decode(match[1]), MAX_JSON_BYTES), file_name)
        except (zlib.error, binascii.Error) as error:
            raise InputError(f"{file_name} is damaged ({error}); build it again.") from None

    @property
    def options(self) -> Options:
        return Options(precision=self.precision, shapes=(self.size,), max_batch=self.max_batch)

    @property
    def output_names(self) -> list[str]:
        names = [COUNT_OUTPUT, BOXES_OUTPUT, SCORES_OUTPUT, CLASSES_OUTPUT]
        if self.spec.masks:
            names.append(MASKS_OUTPUT)
        if self.spec.keypoints:
            names.append(KEYPOINTS_OUTPUT)
        return names

    @property
    def padding_color(self) -> tuple[float, ...]:
        """The padding that the model was trained with. Without a `square_color`, it normalizes to zero."""
        preprocessing = self.spec.preprocessing
        return (preprocessing.square_color or preprocessing.mean)[:: -1 if preprocessing.bgr else 1]

    def to_onnx_metadata(self) -> dict[str, str]:
        """Return an ONNX file's `metadata_props`. Values are JSON, and all keys but `METADATA_KEY` are for clients."""
        preprocessing = {
            "channels": "RGB" if self.spec.preprocessing.channels == 3 else self.spec.preprocessing.channels,
            "range": [0, 1],
            "height": self.size[0],
            "width": self.size[1],
            "keep_aspect_ratio": not self.spec.preprocessing.fixed_size,
            "padding": self.padding_color,
        }
        fields = {"class_names": self.spec.class_names, "preprocessing": preprocessing, "max_batch": self.max_batch}
        return {key: json.dumps(value) for key, value in fields.items()} | {METADATA_KEY: self.model_dump_json()}

    def to_engine_name(self) -> str:
        """Encode this metadata as a TensorRT network name. Class names are omitted if they make it too long."""
        for spec in self.spec, self.spec.replace_field("class_names", None):
            compressed = zlib.compress(self.model_copy(update={"spec": spec}).model_dump_json().encode(), 9)
            name = f"{ENGINE_NAME_PREFIX}{base64.b64encode(compressed).decode()}."
            if len(name) <= MAX_ENGINE_NAME_LENGTH:
                if spec.class_names != self.spec.class_names:
                    log.warning("The class names are too long to store in an engine; pass --class-names to `eval`.")
                return name
        log.warning("The metadata is too long to store in an engine. To verify it, put the same-named .onnx beside it.")
        return "fpn-trt"
