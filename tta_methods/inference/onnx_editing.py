"""Insert a method's corrections into the graph of an ONNX model, whose inputs and outputs stay the same."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from tta_methods.errors import InputError
from tta_methods.models.input_correction import InputCorrection, NormalizedCorrection
from tta_methods.models.loaders.onnx_models import OnnxSignature, find_final_node

NAME_PREFIX = "tta_methods"
MIN_IR_VERSION = 4  # Before it, every initializer had to be a graph input.


class _NodeChain:
    """Appends nodes to `nodes`, each of which takes the previous one's output. It starts at `value_name`."""

    def __init__(self, model: Any, value_name: str) -> None:
        model.ir_version = max(model.ir_version, MIN_IR_VERSION)
        self.graph, self.value_name = model.graph, value_name
        self.nodes: list[Any] = []

    def append_node(
        self, operator: str, operand: Any = None, is_left: bool = False, **attributes: Any
    ) -> None:
        """Apply `operator`, with the constant `operand` as its second input, or as its first if `is_left`."""
        name = f"{NAME_PREFIX}_{len(self.graph.node) + len(self.nodes)}"
        inputs = [self.value_name]
        if operand is not None:
            self.graph.initializer.append(numpy_helper.from_array(np.asarray(operand), f"{name}_operand"))
            inputs.insert(0 if is_left else 1, f"{name}_operand")
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        self.value_name = name


def insert_input_correction(model: Any, signature: OnnxSignature, correction: NormalizedCorrection) -> None:
    """Make the ONNX `model`, which has `signature`, apply `correction` to its input."""
    spectral = correction.correction
    if not isinstance(spectral, InputCorrection):
        raise InputError(
            "An ONNX segmentation model cannot be exported again with Keel's quantile matching. Keep the "
            "method's state, or adapt and export the model that the file came from."
        )
    mean, std = correction.mean, correction.std
    if signature.input_dtype == "uint8":
        std = std / 255
    chain = _NodeChain(model, signature.input_name)
    chain.append_node("Cast", to=onnx.TensorProto.FLOAT)
    if signature.is_channels_last:
        chain.append_node("Transpose", perm=[0, 3, 1, 2])
    chain.append_node("Mul", std)
    chain.append_node("Add", mean)
    chain.append_node("MatMul", spectral.row_dct, is_left=True)
    chain.append_node("MatMul", spectral.column_dct.T)
    chain.append_node("Mul", spectral.gain)
    chain.append_node("MatMul", spectral.row_dct.T, is_left=True)
    chain.append_node("MatMul", spectral.column_dct)
    chain.append_node("Add", spectral.offset)
    chain.append_node("Max", np.float32(0))  # The inputs of Clip depend on the opset.
    chain.append_node("Min", np.float32(1))
    chain.append_node("Sub", mean)
    chain.append_node("Div", std)
    if signature.input_dtype == "uint8":
        chain.append_node("Add", np.float32(0.5))  # Cast truncates.
    if signature.is_channels_last:
        chain.append_node("Transpose", perm=[0, 2, 3, 1])
    chain.append_node("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(signature.input_dtype)))
    _rename_value(model.graph, signature.input_name, chain.value_name)
    for index, node in enumerate(chain.nodes):
        model.graph.node.insert(index, node)


def insert_logit_shift(model: Any, signature: OnnxSignature, shift: Tensor) -> None:
    """Add `shift`, shape `(num_outputs,)`, to the logits of the ONNX `model`, which has `signature`."""
    graph, name = model.graph, signature.output_name
    output_type = next(value for value in graph.output if value.name == name).type.tensor_type
    operand = shift.numpy().astype(helper.tensor_dtype_to_np_dtype(output_type.elem_type))
    if signature.final_operator in ("Softmax", "Sigmoid"):
        activation = find_final_node(graph, name)
        chain = _NodeChain(model, activation.input[0])
        chain.append_node("Add", operand)
        activation.input[0] = chain.value_name
        graph.node.insert(list(graph.node).index(activation), chain.nodes[0])
        return
    chain = _NodeChain(model, f"{NAME_PREFIX}_logits_{len(graph.node)}")
    _rename_value(graph, name, chain.value_name)
    chain.append_node("Add", operand.reshape(-1, *[1] * (len(output_type.shape.dim) - 2)))
    chain.nodes[0].output[0] = name
    graph.node.extend(chain.nodes)


def _rename_value(graph: Any, old_name: str, new_name: str) -> None:
    """Replace `old_name` in the inputs and outputs of the nodes of `graph`."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_name if name == old_name else name for name in names]
