"""Making our estimators known to skl2onnx, whichever of the two packages is imported first.

Its converters of ensembles, searches and calibrators look the inner estimator's class up in a
table. Importing it to fill that in would cost every user a second or two, and would fail beside a
scikit-learn that it does not support yet. So the table is filled once someone else imports it.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_waiting: list[type] = []


def register(kind: type) -> None:
    if "skl2onnx" in sys.modules:
        _add(sys.modules["skl2onnx"], kind)
        return
    _waiting.append(kind)
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def _add(skl2onnx: ModuleType | None, kind: type) -> None:
    def calculate(operator: Any) -> None:
        operator.raw_operator.onnx_shape_calculator()(operator)

    def convert(scope: Any, operator: Any, container: Any) -> None:
        operator.raw_operator.onnx_converter()(scope, operator, container)

    if skl2onnx is not None:  # None is how a program forbids an import
        alias = f"Onnxcustom{kind.__name__}"
        skl2onnx.update_registered_converter(kind, alias, calculate, convert, options="passthrough")


class _Watcher:
    """An import hook that changes nothing but to register what is waiting after skl2onnx loads."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "skl2onnx" else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_register(module: ModuleType) -> None:
            load(module)
            while _waiting:
                _add(module, _waiting.pop())

        spec.loader.exec_module = load_and_register  # type: ignore[method-assign]
        return spec
