"""Find the image files that annotations name, and open each in the orientation that it was annotated in."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

from fpn_trt.data.coco import Annotations, CocoImage
from fpn_trt.data.photos import ImageFile, find_images
from fpn_trt.errors import InputError
from fpn_trt.utils.filesystem import PathLike
from fpn_trt.utils.text import escape_text, format_count

log = logging.getLogger(__name__)


class AnnotatedImages:
    """The files of `annotations.images`, by index.

    Some tools annotate the stored pixels, and others the image after EXIF rotation. The annotated sizes show which,
    and `upright` decides where they do not.
    """

    def __init__(self, root: PathLike, annotations: Annotations, upright: bool | None = None) -> None:
        self._paths = _resolve_paths(Path(root), [image.file_name for image in annotations.images])
        self._upright_values = list(map(_infer_upright_values, self._paths, annotations.images))
        determined = {values[0] for values in self._upright_values if len(values) == 1}
        self._default_upright = determined.pop() if upright is None and len(determined) == 1 else upright
        ambiguous = [path for path, values in zip(self._paths, self._upright_values, strict=True) if len(values) == 2]
        if ambiguous and self._default_upright is None:
            raise InputError(
                f"{escape_text(ambiguous[0])} has an EXIF orientation, and its annotated size does not show whether it "
                "was annotated as displayed or as stored; pass upright=True or False (--upright or --as-stored)."
            )

    def __len__(self) -> int:
        return len(self._paths)

    def open(self, index: int) -> ImageFile:
        values = self._upright_values[index]
        return ImageFile(self._paths[index], upright=values[0] if len(values) == 1 else bool(self._default_upright))


def _resolve_paths(root: Path, names: list[str]) -> list[Path]:
    """Return the file for each of `names`: relative to `root` if it exists, or else by the longest path suffix."""
    paths = {name: root / name.replace("\\", "/") for name in names}
    if unresolved := [name for name, path in paths.items() if not os.path.isfile(path)]:  # noqa: PTH113 (a name may be too long)
        files_by_suffix = defaultdict[tuple[str, ...], list[str]](list)
        for file in find_images(root):
            for suffix in _get_path_suffixes(file):
                files_by_suffix[suffix].append(file)
        names_by_path, missing = {path: name for name, path in paths.items()}, []
        for name in unresolved:
            suffixes = sorted(_get_path_suffixes(name) + _get_path_suffixes(unquote(name)), key=len, reverse=True)
            matches = next((files_by_suffix[suffix] for suffix in suffixes if suffix in files_by_suffix), [])
            if not matches:
                missing.append(name)
            elif len(matches) > 1:
                raise InputError(
                    f"the annotated image {name!r} could be {matches[0]!r} or {matches[1]!r}; "
                    "pass the directory that contains only this split, or correct its file_name."
                )
            elif (other_name := names_by_path.setdefault(root / matches[0], name)) != name:
                raise InputError(
                    f"the annotated images {other_name!r} and {name!r} both match the file {matches[0]!r}; "
                    "pass a directory that contains both."
                )
            else:
                paths[name] = root / matches[0]
        if missing:
            raise InputError(
                f"{format_count(len(missing), 'annotated image is', 'annotated images are')} not under "
                f"{escape_text(root)}, such as {missing[0]!r}; pass the directory that contains them."
            )
        log.info(
            "Matched %s by a suffix of file_name, such as %r.", format_count(len(unresolved), "image"), unresolved[0]
        )
    return [paths[name] for name in names]


def _get_path_suffixes(name: str) -> list[tuple[str, ...]]:
    """Return each trailing sequence of the components of `name`. Label Studio writes local files as `?d=dir/name`."""
    components = re.split(r"[/\\]|\?d=", unicodedata.normalize("NFC", name))
    return [tuple(components[start:]) for start in range(len(components))]


def _infer_upright_values(path: Path, image: CocoImage) -> list[bool]:
    """Return the values of `upright` that give the size in `image`, or none if the EXIF orientation has no effect.

    This also sets a size that `image` omits, since polygon masks need it.
    """
    file = ImageFile(path)
    orientation, stored_size = file.get_orientation(), file.size
    sizes = {False: stored_size, True: stored_size[::-1] if orientation in range(5, 9) else stored_size}
    values = [upright for upright, size in sizes.items() if not image.width or size == (image.width, image.height)]
    if not values:
        raise InputError(
            f"{file.name} is {stored_size[0]} wide and {stored_size[1]} high, but was annotated at {image.width} by "
            f"{image.height}; pass the images that were annotated."
        )
    image.width, image.height = sizes[values[0]]
    return values if orientation in range(2, 9) else []
