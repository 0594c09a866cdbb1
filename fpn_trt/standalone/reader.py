"""Read a standalone detector file, without running any of it or opening any file that it refers to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from fpn_trt.bundle.serialization import require_self_contained
from fpn_trt.errors import InputError
from fpn_trt.graph.ir import INPUT_NAME, Graph, get_shape
from fpn_trt.schema.output_paths import ONNX_SUFFIX, is_engine
from fpn_trt.standalone.metadata import METADATA_KEY, ModelMetadata
from fpn_trt.utils.filesystem import require_file


def read_bytes(path: Path) -> bytes:
    try:
        return require_file(path, "the model").read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check its permissions.") from error


def read_metadata(path: Path, data: bytes) -> ModelMetadata:
    """Return the metadata in `data`, the contents of `path`.

    An engine that another tool built has none, so it is read from the ONNX file of the same name.
    """
    if not is_engine(path):
        return _read_onnx_metadata(path, data)
    if metadata := ModelMetadata.from_plan(data, str(path)):
        return metadata
    if not (onnx_path := path.with_suffix(ONNX_SUFFIX)).is_file():
        raise InputError(
            f"{path} does not say which detector it holds; expected an engine from `fpn-trt build --heads`. If another "
            f"tool built it from a standalone detector's .onnx, put that file beside it as {onnx_path.name}."
        )
    return _read_onnx_metadata(onnx_path, read_bytes(onnx_path))


@contextmanager
def _parse_onnx(path: Path, data: bytes) -> Iterator[onnx.ModelProto]:
    """Yield the model in `data`, and convert any error of the parser or of the `with` block to `InputError`."""
    try:
        yield onnx.load_model_from_string(data)
    except Exception as error:  # Protobuf, ONNX and NumPy share no base exception class.
        raise InputError(
            f"{path} is damaged, or is not a self-contained ONNX file ({type(error).__name__}: {error!s:.300}). "
            "Copy it again, or write it with `fpn-trt export --heads`."
        ) from error


def _read_onnx_metadata(path: Path, data: bytes) -> ModelMetadata:
    with _parse_onnx(path, data) as model:
        properties = {entry.key: entry.value for entry in model.metadata_props}
    if METADATA_KEY not in properties:
        raise InputError(
            f"{path} does not say which detector it holds, so it may be only a backbone; expected a file from "
            "`fpn-trt export --heads` or `fpn-trt build --heads`."
        )
    return ModelMetadata.parse(properties[METADATA_KEY], str(path))


def read_graph(path: Path, data: bytes, metadata: ModelMetadata) -> Graph:
    """Return the ONNX graph in `data`, which must be self-contained and match `metadata`."""
    with _parse_onnx(path, data) as model:
        require_self_contained(model, allow_loops=True)
        graph = Graph(model)
    require_interface(path, metadata, {value.name: get_shape(value) for value in graph.inputs}, graph.output_names)
    return graph


def require_interface(
    path: Path, metadata: ModelMetadata, input_shapes: dict[str, list[int]], output_names: list[str]
) -> None:
    """Raise `InputError` unless `input_shapes`, apart from the batch axis, and `output_names` match `metadata`."""
    actual = {name: shape[1:] for name, shape in input_shapes.items()}
    expected = {INPUT_NAME: [metadata.spec.preprocessing.channels, *metadata.size]}
    if actual != expected or sorted(output_names) != sorted(metadata.output_names):
        raise InputError(
            f"{path} has inputs {actual} and outputs {output_names}, but its metadata specifies {expected} and "
            f"{metadata.output_names}; export it again with --heads."
        )
