"""Basic operations on ONNX graphs. Each rewrite returns a new model and does not modify its argument."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

OPSET = 18  # TensorRT 10.3 supports up to 20.
CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's contrib operators.
_IR_VERSION = 9  # The newest that JetPack 6's parsers support.
_MAX_STACK_ENTRIES_PER_TENSOR = 10  # A deeper stack in the topological sort indicates a cycle.


class GraphEditor:
    """An editable copy of a model's nodes and constants.

    `nodes` and `consumers` cover only the original nodes, whereas `producers` includes the added ones.
    """

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self.nodes: list[NodeProto] = [_copy_node(node) for node in model.graph.node]
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def add_constant(self, name: str, value: np.ndarray) -> str:
        """Define the tensor `name` as the constant `value`, and return `name`."""
        self.constants[name] = value
        return name

    def add_node(self, op_type: str, inputs: Iterable[str], *outputs: str, **attributes: Any) -> str:
        """Add an `op_type` node on `inputs`, replacing any producer of `outputs`. Return the first output's name."""
        node = helper.make_node(op_type, list(inputs), outputs, name=outputs[0], **attributes)
        self.producers |= dict.fromkeys(outputs, node)
        return outputs[0]

    def match_backward(self, name: str, *op_types: str) -> NodeProto | None:
        """Match `op_types` upstream of the tensor `name`, along first inputs. Return the last node, or None."""
        node = None
        for op_type in op_types:
            node = self.producers.get(name)
            if node is None or node.op_type != op_type:
                return None
            name = node.input[0]
        return node

    def match_forward(self, name: str, *op_types: str) -> NodeProto | None:
        """Match `op_types` downstream of the tensor `name`, each as sole consumer. Return the last node, or None."""
        node = None
        for op_type in op_types:
            if [consumer.op_type for consumer in self.consumers[name]] != [op_type]:
                return None
            node = self.consumers[name][0]
            name = node.output[0]
        return node

    def build_model(self, min_opset: int = 0) -> ModelProto:
        """Return the edited model without unused nodes, constants and inputs, at an opset of at least `min_opset`."""
        graph = self._model.graph
        output_names = [output.name for output in graph.output]
        nodes = self._sort_topologically(output_names)
        used_names = {name for node in nodes for name in node.input} | set(output_names)
        opset_version = max(min_opset, *(opset.version for opset in self._model.opset_import if not opset.domain))
        opsets = [helper.make_opsetid("", opset_version)]
        if any(node.domain == CONTRIB_DOMAIN for node in nodes):
            opsets.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))
        inputs = [tensor for tensor in graph.input if tensor.name in used_names - self.constants.keys()]
        model = helper.make_model(
            helper.make_graph(nodes, graph.name, inputs, graph.output), opset_imports=opsets, ir_version=_IR_VERSION
        )
        for name in sorted(used_names & self.constants.keys()):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(self.constants[name]), name))
        return model

    def _sort_topologically(self, output_names: list[str]) -> list[NodeProto]:
        """Return the nodes that `output_names` depend on, in execution order."""
        sorted_nodes: list[NodeProto] = []
        available = set(self.constants)
        stack = output_names[::-1]
        while stack:
            node = None if stack[-1] in available else self.producers.get(stack[-1])
            missing_inputs = [name for name in node.input if name not in available] if node else []
            stack += missing_inputs[::-1]
            if len(stack) > _MAX_STACK_ENTRIES_PER_TENSOR * len(self.producers):
                raise ValueError(f"the graph has a cycle: two tensors may share the name {stack[-1]}")
            if not missing_inputs:
                available.add(stack.pop())
                if node:
                    sorted_nodes.append(node)
                    available.update(node.output)
        return sorted_nodes


class GraphBuilder(GraphEditor):
    """An editor that generates the names of new tensors: `prefix`/0, `prefix`/1 and so on."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        super().__init__(model)
        self._names = (f"{prefix}/{index}" for index in itertools.count())

    def add_op(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add an `op_type` node and return its output's name. Each of `inputs` is a tensor name or a constant value."""
        return self.add_node(op_type, map(self.as_tensor, inputs), next(self._names), **attributes)

    def as_tensor(self, value: Any) -> str:
        """Return `value` if it is a tensor name. Otherwise add it as a constant and return the constant's name."""
        return value if isinstance(value, str) else self.add_constant(next(self._names), np.asarray(value))


def _copy_node(node: NodeProto) -> NodeProto:
    """Return a copy of `node` without the exporter's metadata, which contains paths of the exporting machine."""
    copy = helper.make_node(node.op_type, node.input, node.output, name=node.output[0], domain=node.domain or None)
    copy.attribute.extend(node.attribute)
    return copy


def bind_weights(model: ModelProto, weights: Mapping[str, np.ndarray]) -> ModelProto:
    """Return `model` with the inputs named in `weights` replaced by constants, after constant folding."""
    from onnx.reference import ReferenceEvaluator

    editor = GraphEditor(model)
    editor.constants |= {tensor.name: weights[tensor.name] for tensor in model.graph.input if tensor.name in weights}
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    for node in editor.nodes:
        if all(name in editor.constants for name in node.input if name):
            inputs = {name: editor.constants[name] for name in node.input if name}
            outputs = ReferenceEvaluator(node, opsets=opsets).run(None, inputs)
            editor.constants |= dict(zip(node.output, outputs, strict=True))
    return editor.build_model()


def with_batch_size(model: ModelProto, batch_size: int) -> ModelProto:
    """Return `model` with axis 0 of its first input and its outputs set to `batch_size`.

    No constant of `model` may depend on the batch size.
    """
    resized = onnx.ModelProto()
    resized.CopyFrom(model)
    del resized.graph.value_info[:]
    for tensor in (resized.graph.input[0], *resized.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = batch_size
    return resized
