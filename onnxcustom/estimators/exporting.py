"""A fitted estimator as a model with its configuration, for a server to read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxcustom.bundle import exporting
from onnxcustom.fitting.run import Run
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.models.configuring import describe_length
from onnxcustom.models.images import unserved
from onnxcustom.models.interface import UNKNOWN, with_source_interface
from onnxcustom.step.state import Key

_INTERFACES = ("auto", "source", "full")
_CONFIGURATIONS = (
    "config.json", "genai_config.json", "modules.json", "preprocessor_config.json",
    "processor_config.json",
)  # fmt: skip


def described(run: Run, params: Mapping[str, Any], *, in_full: bool = True) -> Run:
    """Return the run with a configuration that says all that training has changed."""
    bundle = (task := run.task.plain).described_in(run.bundle)
    bundle = describe_length(bundle, None if task.is_generative else params["max_length"])
    return replace(run, bundle=task.in_full(bundle, params) if in_full else bundle)


def export(run: Run, params: Mapping[str, Any], path: Path, adapters: str, interface: str) -> None:
    if not isinstance(interface, str) or interface not in _INTERFACES:
        raise ValueError(f"interface must be in {list(_INTERFACES)}, not {interface!r}.")
    bundle, is_file = run.bundle, path.suffix.lower() == ".onnx"
    is_known = bundle.source != UNKNOWN
    if interface == "auto":
        is_served = not is_file and any(map(bundle.companion, _CONFIGURATIONS))
        interface = "source" if is_served and is_known else "full"
    if interface == "source" and not is_known:
        raise ValueError(
            "this run has no record of the inputs and outputs that its recipes replaced. Pass "
            "interface='full', or fit it again."
        )
    if interface == "source":
        if "input" in bundle.source and (why := unserved(bundle)) is not None:
            raise ValueError(
                f"the model's servers would not prepare images as it was trained on them: {why}. "
                "Pass interface='full', for a model that prepares them itself."
            )
        how = {"gives_features": run.task.plain.gives_features, "folds": adapters != "inputs"}
        bundle, learned = with_source_interface(bundle, run.learned, **how)
        run = replace(run, bundle=bundle, state={Key(name): w for name, w in learned.items()})
    if is_file:  # so that the facts go into the model's metadata, where there is a place for them
        run = replace(run, bundle=replace(run.bundle, companions={}))
    bundle = (run := described(run, params, in_full=interface == "full")).bundle
    if resizing_of(bundle) is not None and bundle.config.states("image_processor"):
        bundle = bundle.with_config(image_processor=None)  # the model has taken its steps over
    exporting.export(run.to_onnx(adapters), bundle, path)
