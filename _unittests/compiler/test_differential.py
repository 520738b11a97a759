"""No pass changes a loss, a gradient or a prediction, and the export predicts the same.

By default a slice is run, in which every pass fires. ``make differential`` runs every case.
"""

from functools import cache
from itertools import product

import pytest

from onnxcustom.compiler import pipeline
from onnxcustom.passes.packing import layouts

from support.differential import comparison, families, networks
from support.differential.comparison import EXACT, ROUNDED

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = ("free", "fixed")
EVERY = {
    "family": list(product(families.FAMILIES, families.STORAGES, families.RECIPES, BATCHES)),
    "network": list(product(networks.KINDS, range(150), BATCHES)),
    "adapted": list(product(("encoder", "decoder", "vit"), families.STORAGES, BATCHES)),
}
SLICE = {
    "family": [
        ("encoder", "float", "head", "free"),
        ("encoder", "dynamic", "lora", "free"),
        ("encoder", "qdq", "lora", "free"),
        ("encoder", "fused", "frozen", "fixed"),
        ("decoder", "4-bit", "lora", "free"),
        ("vit", "float16", "whole", "fixed"),
        ("vit", "qoperator", "frozen", "fixed"),
        ("resnet", "float", "whole", "free"),
        ("mobilenet", "float", "head", "fixed"),
        ("efficientnet", "dynamic", "lora", "free"),
        ("unet", "qdq", "whole", "free"),
        ("unet", "float16", "frozen", "free"),  # a second trunk behind a shared one
        ("recurrent", "qoperator", "whole", "fixed"),
        ("recurrent", "qoperator", "lora", "fixed"),
        ("recurrent", "fused", "head", "fixed"),
    ],
    "network": [
        *product(["images"], range(8), ["free"]),
        *product(["tokens"], range(3), ["free"]),
        *product(networks.KINDS, range(1), ["fixed"]),
    ],
    "adapted": [
        ("encoder", "dynamic", "free"),
        ("decoder", "4-bit", "free"),
        ("vit", "qoperator", "fixed"),
    ],
}


def pytest_generate_tests(metafunc):
    for name, cases in (EVERY if metafunc.config.getoption("every_case") else SLICE).items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, cases, ids=lambda case: "-".join(map(str, case)))


@cache
def check_family(family, storage, recipe, batch):
    job, tolerance = (
        families.job(family, storage, recipe, batch == "fixed"),
        families.STORAGES[storage][1],
    )
    comparison.check_steps(comparison.check(*job, tolerance, batch == "fixed"))


@cache
def check_network(kind, seed, batch):
    *job, is_quantized = networks.job(kind, seed, batch == "fixed")
    result = comparison.check(*job, ROUNDED if is_quantized else EXACT, batch == "fixed")
    comparison.check_steps(result, may_be_zero=True)


def test_a_family(family):
    check_family(*family)


def test_a_random_network(network):
    check_network(*network)


def test_integer_products(adapted):
    family, storage, batch = adapted
    job = families.job(family, storage, "lora", batch == "fixed")
    comparison.check_int8(*job, families.STORAGES[storage][1])


def test_every_pass_has_fired():
    for case in SLICE["family"]:
        check_family(*case)
    for case in SLICE["network"]:
        check_network(*case)
    assert comparison.fired >= comparison.expected_to_fire()


def test_a_gradient_that_a_pass_makes_one_percent_too_large_is_caught(monkeypatch):
    unpick = layouts._unpick
    monkeypatch.setattr(layouts, "_unpick", lambda g, *rest: unpick(1.01 * g, *rest))
    with pytest.raises(AssertionError, match="the gradient of"):
        check_family.__wrapped__("vit", "float", "lora", "free")


def test_every_defining_pass_exists():
    assert {entry.name for entry in pipeline.PASSES} >= comparison.DEFINING
