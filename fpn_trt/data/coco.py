"""Write detections as COCO results, and read COCO annotations."""

import json
import math
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, model_validator
from pydantic_core import to_json

from fpn_trt.data import rle
from fpn_trt.data.host_detections import HostDetections
from fpn_trt.errors import InputError
from fpn_trt.utils.aliases import Detections, Size
from fpn_trt.utils.filesystem import PathLike, require_file
from fpn_trt.utils.validation import translate_validation_errors

# pycocotools visits every pixel of a polygon's edges, and crashes on long ones. The unit is the image's longer side.
MAX_POLYGON_EXTENT = 10
Row = dict[str, Any]
Id = Annotated[
    int | str, BeforeValidator(lambda value: int(value) if isinstance(value, str) and value.isdecimal() else value)
]


def rows(result: Detections) -> list[Row]:
    """Return a detector's `result` for one image as COCO results, without `image_id`."""
    height, width = result["masks"].shape[-2:] if "masks" in result else (0, 0)
    return make_rows(HostDetections.from_result(result), (height, width))


def make_rows(detections: HostDetections, size: Size, **leading_fields: Any) -> list[Row]:
    """Return `detections` as COCO results that start with `leading_fields`. Masks are encoded at `size`."""
    boxes = detections.boxes.copy()
    boxes[:, 2:] -= boxes[:, :2]
    columns = detections.labels.tolist(), boxes.round(2).tolist(), detections.scores.round(5).tolist()
    result_rows = [
        {**leading_fields, "category_id": label, "bbox": box, "score": score}
        for label, box, score in zip(*columns, strict=True)
    ]
    for row, mask in zip(result_rows, detections.masks or [], strict=False):
        row["segmentation"] = rle.to_coco(mask, size)
    for row, points in zip(
        result_rows, [] if detections.keypoints is None else detections.keypoints.round(2), strict=False
    ):
        row["keypoints"] = points[:, :3].ravel().tolist()
    return result_rows


def encode_rows(result_rows: list[Row], **leading_fields: Any) -> list[bytes]:
    """Return each row as a JSON object that starts with `leading_fields`.

    Pydantic writes numbers several times faster than `json`, but refuses a file name that is not valid Unicode.
    """
    prefix = encode_compact_json(leading_fields)[:-1] + b","
    # One call for all rows. Only rows are separated by these bytes: none has a list of objects, or a brace in a string.
    return [prefix + fields + b"}" for fields in to_json(result_rows)[2:-2].split(b"},{")] if result_rows else []


def encode_compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()


class _LenientModel(BaseModel):
    """A model that ignores unknown keys, because annotation tools add their own."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True, str_strip_whitespace=True)


class CocoImage(_LenientModel):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _resolve_file_name(cls, fields: Any) -> Any:
        """Accept a URL or a path in place of `file_name`, as LVIS and some annotation tools write."""
        keys = [key for key in ("file_name", "coco_url", "path", "url") if isinstance(fields, dict) and fields.get(key)]
        return fields | {"file_name": fields[keys[0]]} if keys else fields


class Category(_LenientModel):
    id: int
    name: Annotated[str, BeforeValidator(lambda value: "" if value is None else value)] = ""
    supercategory: Any = None


class Annotation(_LenientModel):
    image_id: Id
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    area: Annotated[FiniteFloat, Field(ge=0)] | None = None
    iscrowd: bool | None = False
    segmentation: list[list[float]] | list[float] | dict[str, Any] | None = None
    keypoints: list[float] | None = None

    def get_mask(self, image: CocoImage) -> list[list[float]] | dict[str, Any] | None:
        """Return the polygons or run lengths that pycocotools can use, or None if there are none."""
        segmentation: Any = self.segmentation
        height, width = size = image.height or 0, image.width or 0
        if isinstance(segmentation, dict):
            is_valid = segmentation.get("size") == [height, width] and rle.is_valid_rle(
                segmentation.get("counts"), size
            )
            return {"size": [height, width], "counts": segmentation["counts"]} if is_valid else None
        polygons = [segmentation] if segmentation and not isinstance(segmentation[0], list) else segmentation or []
        max_coordinate = MAX_POLYGON_EXTENT * max(size) or math.inf
        return [polygon for polygon in polygons if len(polygon) >= 6 and np.abs(polygon).max() < max_coordinate] or None

    def get_box_polygon(self, image: CocoImage) -> list[float]:
        """Return the part of the box that is inside `image`, as a polygon."""
        x, y, width, height = self.bbox
        corners = [[x, y], [x + width, y], [x + width, y + height], [x, y + height]]
        return np.clip(corners, 0, [image.width or 0, image.height or 0]).ravel().tolist()


class Annotations(_LenientModel):
    images: list[CocoImage]
    categories: list[Category]
    annotations: list[Annotation]

    def get_masks(self) -> list[list[list[float]] | dict[str, Any] | None]:
        """Return each annotation's usable mask, or None."""
        images_by_id = {image.id: image for image in self.images}
        return [annotation.get_mask(images_by_id[annotation.image_id]) for annotation in self.annotations]


def read_annotations(path: PathLike) -> Annotations:
    path = require_file(path, "the annotations")
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); expected a COCO annotations file in UTF-8.") from error
    with translate_validation_errors(f"{path} is not a COCO annotations file"):
        dataset = Annotations.model_validate(fields)
    image_ids, category_ids = ({item.id for item in items} for items in (dataset.images, dataset.categories))
    if len(image_ids) < len(dataset.images) or len(category_ids) < len(dataset.categories):
        section = "images" if len(image_ids) < len(dataset.images) else "categories"
        raise InputError(f"{path} gives two {section} the same id; give each its own.")
    for index, annotation in enumerate(dataset.annotations):
        if annotation.image_id not in image_ids or annotation.category_id not in category_ids:
            raise InputError(
                f"{path} annotates image {annotation.image_id!r} with category {annotation.category_id}, "
                "but does not list them both; add what is missing to its images or categories."
            )
        if min(annotation.bbox[2:]) < 0:
            raise InputError(
                f"{path}: annotations.{index}.bbox, in image {annotation.image_id!r}, is {list(annotation.bbox)}, "
                "which has a negative size; expected [left, top, width, height]. Correct or remove it."
            )
    if not dataset.annotations:
        raise InputError(f"{path} contains no annotations, so there is nothing to evaluate against.")
    return dataset
