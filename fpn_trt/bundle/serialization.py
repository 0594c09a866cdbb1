"""Serialize a definition as a bundle or as the data of a pickle, and deserialize it."""

import hashlib
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.torch

from fpn_trt import __version__
from fpn_trt.bundle import migrate_v1_manifest
from fpn_trt.bundle.archive import MANIFEST_NAME, Archive, BackboneManifest, Manifest, open_archive
from fpn_trt.bundle.migrate_v1_networks import migrate_networks, migrate_quantization
from fpn_trt.graph.definition import BackboneDefinition, DetectorDefinition
from fpn_trt.graph.ir import INPUT_NAME, Graph, get_shape
from fpn_trt.graph.network import Network, StoredNetwork
from fpn_trt.schema.options import Options
from fpn_trt.schema.spec import DetectorSpec
from fpn_trt.utils.filesystem import PathLike, open_atomic


def write_bundle(path: Path, definition: DetectorDefinition, options: Options) -> None:
    """Write `definition` atomically as a bundle, with `options` as its defaults."""
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST_NAME), _build_manifest(definition, options).model_dump_json(indent=1))
        for name, network in definition.networks.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.onnx"), network.get_graph().serialize())


def read_bundle(path: PathLike) -> tuple[DetectorDefinition, Options]:
    """Return the validated definition in the bundle at `path`, and its default options."""
    with open_archive(path) as archive:
        spec, quantization = archive.manifest.spec, archive.manifest.quantization
        if archive.manifest.format == 1:
            archive.require_members(migrate_v1_manifest.MEMBERS)
            networks = {"backbone": _read_network(archive, "backbone", spec)}
            networks |= migrate_networks(
                archive.fields["heads"],
                safetensors.torch.load(archive.read_member(migrate_v1_manifest.WEIGHTS_MEMBER)),
                spec,
            )
            quantization = quantization and migrate_quantization(quantization, networks["backbone"].get_graph())
        else:
            names = ["backbone", "levels", *spec.poolings]
            archive.require_members(f"{name}.onnx" for name in names)
            networks = {name: _read_network(archive, name, spec) for name in names}
        return DetectorDefinition.create_validated(spec, networks, quantization), archive.manifest.options


def dump_detector(definition: DetectorDefinition, options: Options, *, include_graphs: bool) -> dict[str, Any]:
    """Return a bundle's content as built-in types: the JSON `manifest`, and `graphs`, which may be empty."""
    graphs = _dump_graphs(definition.networks) if include_graphs else {}
    return {"manifest": _build_manifest(definition, options).model_dump_json(), "graphs": graphs}


def dump_backbone(definition: BackboneDefinition, options: Options, *, include_graphs: bool) -> dict[str, Any]:
    """Return the same fields as `dump_detector`, for a backbone."""
    manifest = BackboneManifest(
        options=options,
        preprocessing=definition.preprocessing,
        features=definition.features,
        quantization=definition.quantization,
    )
    graphs = _dump_graphs({"backbone": definition.network}) if include_graphs else {}
    return {"manifest": manifest.model_dump_json(), "graphs": graphs}


def restore_networks(fields: Mapping[str, Any]) -> dict[str, Network]:
    """Return the networks in the result of `dump_detector` or `dump_backbone`."""
    return {
        name: StoredNetwork(Graph.parse(graph["onnx"]), graph["fingerprint"])
        for name, graph in fields["graphs"].items()
    }


def _dump_graphs(networks: Mapping[str, Network]) -> dict[str, dict[str, Any]]:
    """Keep each fingerprint, since cache entries, the digest in checkpoints and `predict`'s journal depend on it."""
    return {
        name: {"onnx": network.get_graph().serialize(), "fingerprint": network.fingerprint}
        for name, network in networks.items()
    }


def _build_manifest(definition: DetectorDefinition, options: Options) -> Manifest:
    return Manifest(
        made_by=f"fpn-trt {__version__}", options=options, spec=definition.spec, quantization=definition.quantization
    )


def _read_network(archive: Archive, name: str, spec: DetectorSpec) -> Network:
    data = archive.read_member(f"{name}.onnx")
    with ThreadPoolExecutor(1) as thread_pool:  # Hashing releases the GIL, and takes as long as parsing.
        digest = thread_pool.submit(hashlib.sha256, data)
        require_self_contained(model := onnx.load_model_from_string(data))
        graph = Graph(model)
    onnx.checker.check_model(graph.to_model(weights=False))  # The passes rely on a well-formed graph.
    for key, value in graph.constants.items():
        if value.dtype == np.float32 and np.isnan(value.max(initial=0)):
            raise ValueError(f"the weight {key} holds NaN")
    _check_interface(graph, name, spec)
    return StoredNetwork(graph, digest.result().hexdigest())


def _check_interface(graph: Graph, name: str, spec: DetectorSpec) -> None:
    """Raise a `ValueError` unless the inputs of the network `name`, and a backbone's outputs, match `spec`."""
    if name == "backbone":
        inputs, outputs = (
            [(value.name, get_shape(value)[1]) for value in values] for values in (graph.inputs, graph.outputs)
        )
        expected_outputs = [(level.name, level.channels) for level in spec.features.levels]
        if inputs != [(INPUT_NAME, spec.preprocessing.channels)] or outputs != expected_outputs:
            raise ValueError("its backbone's input and outputs are not those of its manifest")
    elif name in spec.poolings:
        pooling = spec.poolings[name]
        expected_shape = [spec.features.select_levels(pooling.levels)[0].channels, *pooling.size]
        if [get_shape(value)[1:] for value in graph.inputs] != [expected_shape]:
            raise ValueError(f"the input of its {name} network is not that of its manifest")
    elif len(graph.inputs) not in (1, len(spec.anchors.cells)):
        raise ValueError("the inputs of its levels network are not those of its manifest")


def require_self_contained(model: onnx.ModelProto, allow_loops: bool = False) -> None:
    """Raise a `ValueError` for external tensors and custom operators, which make a runtime open files or load code.

    Subgraphs are allowed only if `allow_loops` is true.
    """
    graphs = [model.graph]
    for graph in graphs:
        attributes = [item for node in graph.node for item in node.attribute]
        tensors = [*graph.initializer, *(tensor for item in attributes for tensor in [item.t, *item.tensors])]
        if any(tensor.external_data or tensor.data_location for tensor in tensors):
            raise ValueError(f"its graph names files outside {'it' if allow_loops else 'the bundle'}")
        graphs += (bodies := [item.g for item in attributes if item.HasField("g")])
        has_unsupported_attribute = any(
            item.graphs or item.HasField("sparse_tensor") or item.sparse_tensors for item in attributes
        )
        has_custom_operator = any(node.domain or not onnx.defs.has(node.op_type) for node in graph.node)
        has_extensions = model.functions or graph.sparse_initializer
        if has_unsupported_attribute or has_custom_operator or has_extensions or (bodies and not allow_loops):
            raise ValueError("its graph holds more than standard ONNX operators")
