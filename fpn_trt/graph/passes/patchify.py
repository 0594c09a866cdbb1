"""Rewrite a stem that embeds an image's non-overlapping patches, to give the tensor cores enough channels."""

from fpn_trt.graph.ir import Graph, get_attribute, replace_node


def split_patch_embeddings(graph: Graph, min_channels: int) -> None:
    """Replace each such Conv on fewer than `min_channels` channels with a SpaceToDepth and a 1x1 Conv.

    The executor's SpaceToDepth must discard incomplete patches, as the convolution does. ONNX's rejects them.
    """
    for conv in graph.find_nodes("Conv"):
        weight = graph.constants.get(conv.input[1])
        if weight is None or weight.ndim != 4 or weight.dtype != "float16" or get_attribute(conv, "group", 1) > 1:
            continue
        out_channels, in_channels, patch_size, _ = weight.shape
        geometry = [list(weight.shape[2:]), *(get_attribute(conv, key, [1, 1]) for key in ("strides", "dilations"))]
        is_padded = any(get_attribute(conv, "pads", [])) or get_attribute(conv, "auto_pad", b"NOTSET") != b"NOTSET"
        if geometry != [[patch_size] * 2, [patch_size] * 2, [1, 1]] or is_padded:
            continue
        if in_channels < min_channels <= weight[0].size:
            name = f"{conv.output[0]}/patches"
            flattened = graph.add_constant(
                f"{name}/weight", weight.transpose(0, 2, 3, 1).reshape(out_channels, -1, 1, 1)
            )
            graph.add_node("SpaceToDepth", conv.input[:1], name, blocksize=patch_size)
            replace_node(conv, "Conv", [name, flattened, *conv.input[2:]])
    graph.sort_and_prune_nodes()
