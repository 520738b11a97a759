"""A fitted estimator as a model with its configuration, for a server to read."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxcustom.bundle import exporting, folders, ownership, variants
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.classifiers import class_labels
from onnxcustom.bundle.config import SENTENCE_FACTS
from onnxcustom.fitting.run import Run
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.messages import few, warn
from onnxcustom.models.configuring import describe_length
from onnxcustom.models.encoder_decoder import make_served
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
    if bundle.graphs:
        _export_graphs(run, params, path, adapters, interface)
        return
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
        _check_pictures(bundle, "Pass interface='full', for a model that prepares them itself.")
        how = {"gives_features": run.task.plain.gives_features, "folds": adapters != "inputs"}
        bundle, learned = with_source_interface(bundle, run.learned, **how)
        run = replace(run, bundle=bundle, state={Key(name): w for name, w in learned.items()})
    in_full = interface == "full"
    bundle = _in_folder(run, params, in_full)
    folder = None if is_file else path
    if is_file:
        name, beside = folders.read_layout(path)
        found = replace(bundle, path=name, companions=beside)
        if name == bundle.path and beside and bundle.companions:  # it is that folder's own model
            folder = folders.find_companions(path)[0]
        if folder is not None and bundle.config.list_differences(found.config):
            path = folder
        else:
            _check_neighbours(run, params, in_full, found, path)
            bundle = _in_file(run, params, in_full, bundle)
    is_replaced = folder is not None and (folder / bundle.path).is_file()
    exporting.export(replace(run, bundle=bundle).to_onnx(adapters), bundle, path)
    if folder and is_replaced and (others := ownership.list_variants(folder, bundle.path)):
        warn(
            f"Only {bundle.path!r} in '{folder}' has the trained weights. A server that loads one "
            f"of {few(others)} gets the model as it was. Make those again, or remove them."
        )


def _check_pictures(bundle: Bundle, mend: str) -> None:
    if "input" in bundle.source and (why := unserved(bundle)) is not None:
        raise ValueError(
            f"the model's servers would not prepare images as it was trained on them: {why}. {mend}"
        )


def _export_graphs(
    run: Run, params: Mapping[str, Any], folder: Path, adapters: str, interface: str
) -> None:
    """Write an encoder and all its decoders."""
    if interface == "full" or folder.suffix.lower() == ".onnx":
        raise ValueError(
            "an encoder-decoder is several files, which a server runs in a loop. Export it to a "
            "folder, and leave out interface."
        )
    bundle = describe_length(described(run, params).bundle, params["max_length"])
    _check_pictures(bundle, "Fit it without those arguments of Images.")
    models = variants.as_files(make_served(bundle, run.learned, bundle.graphs, adapters))
    if others := variants.list_other_files(folder, models):
        raise FileExistsError(
            f"{few(others)} in '{folder}' would keep the old weights, and a server may load them. "
            "Nothing was written. Choose another folder, or move those files away."
        )
    files = {variants.file_of(k): entry for k, entry in reversed([*bundle.graphs.items()])}
    path, (_, data_path) = files.popitem()
    bundle = replace(bundle, path=path, data_path=data_path, graphs=files)
    exporting.export_folder(models, bundle, folder)


def _in_folder(run: Run, params: Mapping[str, Any], in_full: bool) -> Bundle:
    """Return the model with the configuration that a folder gets."""
    bundle = described(run, params, in_full=in_full).bundle
    config = bundle.config
    is_for_sound = config.get("feature_extractor") and not config.get("image_processor")
    if resizing_of(bundle) is not None and config.states("image_processor") and not is_for_sound:
        bundle = bundle.with_config(image_processor=None)  # the model has taken its steps over
    length = None if run.task.plain.is_generative else params["max_length"]
    if length and bundle.companion("tokenizer.json") is None:
        bundle = bundle.with_config(max_length=int(length))
    return bundle


def _in_file(run: Run, params: Mapping[str, Any], in_full: bool, whole: Bundle) -> Bundle:
    """Return the model alone, with what its folder, `whole`, would say in its metadata."""
    bundle = _in_folder(replace(run, bundle=replace(run.bundle, companions={})), params, in_full)
    config, task = whole.config, run.task.plain
    with suppress(ValueError):  # a damaged file has had no say in training
        if not task.is_generative and config.stated_length:
            bundle = bundle.with_config(max_length=config.stated_length)
    if task.gives_features or config.get("lowers_case"):
        facts = {name: config.get(name) for name in SENTENCE_FACTS}
        bundle = bundle.with_config(sentence_facts=facts)
    return bundle.with_config(normalizes=None if config.normalizes else False)


def _check_neighbours(
    run: Run, params: Mapping[str, Any], in_full: bool, found: Bundle, path: Path
) -> None:
    """Raise if the files that are `found` beside a lone model would have it served wrongly."""
    if not found.companions:
        return
    bundle, facts = run.bundle, []
    if bundle.companion("config.json") is None:  # see what training would change in theirs
        companions = {**found.companions, **bundle.companions}
        run = replace(run, bundle=replace(bundle, companions=companions))
    is_final = in_full and (
        bundle.head or class_labels(bundle.structure(), bundle.arrays) is not None
    )
    if not is_final:
        facts += ["labels", "problem_type"]
    if resizing_of(bundle) is None:
        facts += ["image_processor", "timm_transform"]
    ours, theirs = _in_folder(run, params, in_full).config, found.config
    needs_all = bundle.head and found.companion("config.json") is not None
    for fact in ours.list_differences(theirs):
        if fact in facts and ours.get(fact) and (needs_all or theirs.states(fact)):
            raise FileExistsError(
                f"'{path}' would be served by the configuration in "
                f"'{folders.find_companions(path)[0]}', which gives other values for its "
                f"{fact.replace('_', ' ')}. Nothing was written. Export to a folder, which gets a "
                "configuration of its own, or put the file away from that one."
            )
