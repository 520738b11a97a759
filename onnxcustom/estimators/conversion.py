"""The hooks by which ``skl2onnx.to_onnx`` converts our estimators, in a Pipeline or alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxcustom.data.rows import BATCH, Rows, input_key
from onnxcustom.fitting.run import Run
from onnxcustom.graph import Value, op, placeholder
from onnxcustom.graph.export import to_model
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.schemas import OPSET, Operator
from onnxcustom.graph.tensors import cast, reshape
from onnxcustom.graph.types import numpy_dtype
from onnxcustom.passes.modes import for_inference
from onnxcustom.step.network import Network


class ConvertibleMixin:
    """skl2onnx looks for these three methods, so nothing has to be registered with it."""

    def _require_fit(self) -> Run:
        raise NotImplementedError

    def _converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        """The outputs that skl2onnx's own estimators of this kind have."""
        return dict(predictions)

    def onnx_parser(self) -> Any:
        """For skl2onnx: declares the outputs."""

        def parse(scope: Any, inputs: list[Any]) -> list[Any]:
            from skl2onnx.common.data_types import guess_data_type

            _, outputs = self._as_values([np.float32] * len(inputs))
            variables = []
            for name, value in outputs.items():
                sample = np.zeros((1, 1), str if value.dtype == object else value.dtype)
                ((_, guessed),) = guess_data_type(sample)
                shape = [dim if isinstance(dim, int) else None for dim in value.shape]
                variables.append(scope.declare_local_variable(name, type(guessed)(shape)))
            return variables

        return parse

    def onnx_shape_calculator(self) -> Any:
        """For skl2onnx: the parser has given the shapes already."""
        return lambda operator: None

    def onnx_converter(self) -> Any:
        """For skl2onnx: adds the nodes."""

        def convert(scope: Any, operator: Any, container: Any) -> None:
            dtypes = [
                numpy_dtype(v.type.to_onnx_type().tensor_type.elem_type) for v in operator.inputs
            ]
            inputs, outputs = self._as_values(dtypes)
            model = to_model(
                dict(zip((variable.full_name for variable in operator.inputs), inputs)),
                dict(zip((variable.full_name for variable in operator.outputs), outputs.values())),
            )
            _splice(model, scope, container)

        return convert

    def _as_values(self, dtypes: list[Any]) -> tuple[list[Value], dict[str, Value]]:
        """The trained model, on matrices of the types that the step before it gives."""
        run = self._require_fit()
        fields = {key: field for key, field in run.fields.items() if key.startswith(input_key(""))}
        if len(fields) != len(dtypes):
            raise ValueError(f"the model has {len(fields)} input(s), but gets {len(dtypes)}.")
        shapes = {
            key: [d if isinstance(d, int) else 1 for d in f.shape] for key, f in fields.items()
        }
        blank = {key: np.zeros((1, *shapes[key]), field.dtype) for key, field in fields.items()}
        source = replace(run.source, arrays={**run.source.arrays, **run.learned})
        network = Network(source, fields, Rows(blank, fields))
        outputs = self._converted(run.task.predictions(network))
        inputs = [placeholder(dtype, [BATCH, None]) for dtype in dtypes]
        fed = {
            own: cast(reshape(given, -1, *shapes[key]), own.dtype)
            for given, (key, own) in zip(inputs, network.data.items())
        }
        return inputs, dict(zip(outputs, substitute(for_inference(outputs.values()), fed)))


def label_outputs(predictions: Mapping[str, Value], classes: np.ndarray | None) -> dict[str, Value]:
    """A classifier's outputs; with no `classes`, a multilabel one's."""
    z = predictions["logits"]
    if classes is None:
        label = cast(z > 0, np.int64)
    else:
        z = op.Concat(-z, z, axis=-1) if z.shape[-1] == 1 else z
        names = classes.astype(object if classes.dtype.kind in "OU" else np.int64)
        label = op.Gather(names, op.ArgMax(z, axis=-1, keepdims=0))
    return {"label": label, "probabilities": predictions["probabilities"]}


def _splice(model: onnx.ModelProto, scope: Any, container: Any) -> None:
    graph = model.graph
    names = {item.name: item.name for item in (*graph.input, *graph.output)} | {"": ""}
    for tensor in graph.initializer:
        names[tensor.name] = scope.get_unique_variable_name("onnxcustom")
        elements = onnx.numpy_helper.to_array(tensor).ravel()
        container.add_initializer(names[tensor.name], tensor.data_type, list(tensor.dims), elements)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in graph.node:
        schema = Operator(node.op_type, node.domain, opsets[node.domain]).schema
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise ValueError(f"a model with {node.op_type} cannot go into skl2onnx. Use to_onnx().")
        if not node.domain and container.target_opset < opsets[""]:
            raise ValueError(f"convert with target_opset={max(OPSET, opsets[''])} or later.")
        for name in node.output:
            names.setdefault(name, scope.get_unique_variable_name("onnxcustom"))
        container.add_node(
            node.op_type,
            [names[name] for name in node.input],
            [names[name] for name in node.output],
            op_domain=node.domain,
            op_version=schema.since_version if schema else opsets[node.domain],
            name=scope.get_unique_operator_name(node.op_type),
            **{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
        )
