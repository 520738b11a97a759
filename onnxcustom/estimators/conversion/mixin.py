"""The hooks by which ``skl2onnx.to_onnx`` converts our estimators, alone or inside others."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcustom.data.constants import Constants
from onnxcustom.data.rows import BATCH, Rows, input_key
from onnxcustom.estimators.conversion.registration import register
from onnxcustom.estimators.conversion.splicing import dtype_of, splice, tensor_type
from onnxcustom.frontend.copies import with_weights
from onnxcustom.graph import Value, placeholder
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.tensors import cast, reshape
from onnxcustom.passes.modes import for_inference
from onnxcustom.step.network import Network


class ConvertibleMixin:
    """skl2onnx looks for these three methods."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register(cls)

    def onnx_parser(self) -> Any:
        """Declare the outputs to skl2onnx."""

        def parse(scope: Any, inputs: list[Any]) -> list[Any]:
            _, outputs = self._as_values([np.float32] * len(inputs))
            return [
                scope.declare_local_variable(name, tensor_type(value.dtype, value.shape))
                for name, value in outputs.items()
            ]

        return parse

    def onnx_shape_calculator(self) -> Any:
        """Type the outputs for skl2onnx. A meta-estimator declares them without the parser."""

        def calculate(operator: Any) -> None:
            for variable, value in zip(operator.outputs, self._for(operator)[1]):
                variable.set_type(tensor_type(value.dtype, value.shape))

        return calculate

    def onnx_converter(self) -> Any:
        """Add the nodes for skl2onnx."""

        def convert(scope: Any, operator: Any, container: Any) -> None:
            splice(*self._for(operator), scope, operator, container)

        return convert

    def _for(self, operator: Any) -> tuple[list[Value], list[Value]]:
        """Build an operator's inputs and outputs, with floats of the declared type."""
        inputs, outputs = self._as_values([dtype_of(x) for x in operator.inputs])
        wanted = [dtype_of(variable) for variable in operator.outputs]
        return inputs, [
            cast(value, dtype) if value.type.is_float and dtype.kind == "f" else value
            for value, dtype in zip(outputs.values(), wanted)
        ]

    def _as_values(self: Any, dtypes: list[Any]) -> tuple[list[Value], dict[str, Value]]:
        """Build the trained model, on matrices of the types that the step before it gives."""
        run = self._require_fit()
        fields = {key: field for key, field in run.fields.items() if key.startswith(input_key(""))}
        if len(fields) != len(dtypes):
            raise ValueError(f"the model has {len(fields)} input(s), but gets {len(dtypes)}.")
        shapes = {
            key: [d if isinstance(d, int) else 1 for d in f.shape] for key, f in fields.items()
        }
        blank = {key: np.zeros((1, *shapes[key]), field.dtype) for key, field in fields.items()}
        bundle = with_weights(run.bundle, run.learned)
        constants = self._trainer.processors.inputs.constants(self._params()["constants"])
        network = Network(bundle, fields, Rows(blank, fields, constants=Constants(constants)))
        outputs = run.task.plain.converted(run.task.plain.predictions(network))
        inputs = [placeholder(dtype, [BATCH, None]) for dtype in dtypes]
        fed = {
            own: cast(reshape(given, -1, *shapes[key]), own.dtype)
            for given, (key, own) in zip(inputs, network.data.items())
        }
        return inputs, dict(zip(outputs, substitute(for_inference(outputs.values()), fed)))
