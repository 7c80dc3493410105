"""ONNX files as other tools write them, for the classifier of `tests.helpers.patterns`."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.helpers.patterns import CLASS_COUNT, SIDE, create_pattern_classifier


def write_pattern_onnx(
    path,
    batch_size="batch",
    dtype="float32",
    is_channels_last=False,
    activation=None,
    side=SIDE,
    output_count=CLASS_COUNT,
    **save_options,
):
    """Write a graph that takes images in [0, 1], or in [0, 255] if `dtype` is uint8."""
    *_, correlation, head = create_pattern_classifier()
    weight = (head.weight @ correlation.weight).detach().numpy().T / (255 if dtype == "uint8" else 1)
    weights = {"weight": weight[:, :output_count], "bias": head.bias.detach().numpy()[:output_count]}
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node(
            "Transpose", ["floats"], ["nchw"], perm=[0, 3, 1, 2] if is_channels_last else [0, 1, 2, 3]
        ),
        helper.make_node("Flatten", ["nchw"], ["rows"]),
        helper.make_node("Gemm", ["rows", "weight", "bias"], ["linear"]),
        helper.make_node(activation or "Identity", ["linear"], ["scores"]),
    ]
    shape = [batch_size, side, side, 3] if is_channels_last else [batch_size, 3, side, side]
    graph = helper.make_graph(
        nodes,
        "patterns",
        [helper.make_tensor_value_info("pixels", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [batch_size, output_count])],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, {"task": "classify", "author": "not JSON"})
    onnx.save(model, path, **save_options)
    return path


def run_onnx_graph(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: inputs})[0]
