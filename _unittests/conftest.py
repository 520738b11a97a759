import gc
import os
import sys
from collections import Counter
from functools import cache, partial
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

from onnxcustom import cache as cache_module
from onnxcustom.autodiff import registry

from support import untraced

# A property sizes itself as a share of `settings().max_examples`, so that "long" scales it.
settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=10_000, derandomize=False, print_blob=True
)

BUILT_IN = [(table, table.copy()) for table in (registry.RULES, registry.LOWERINGS)]


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="the whole differential harness")


def pytest_configure(config):
    settings.load_profile(config.getoption("--hypothesis-profile") or "quick")


@pytest.fixture(autouse=True)
def only_built_in_rules():
    """Tests and the examples in docstrings register rules, which the next test must not see."""
    for table, original in BUILT_IN:
        table.clear()
        table.update(original)


@pytest.fixture(autouse=True)
def empty_cache():
    """Tests patch the passes, and what was compiled with those must not serve the next test."""
    with patch.dict(os.environ, {cache_module.LIMIT: "0"}):
        cache_module.CACHE.get(None)


@pytest.fixture(autouse=True, scope="module")
def imports_set_aside():
    """Imports leave a million objects, which each full collection would otherwise visit."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    if (torch := sys.modules.get("torch")) is not None:
        torch.onnx.export = partial(quick_export, torch.onnx.export)


def quick_export(export, *arguments, **options):
    """PyTorch lists its operators anew for each export, which takes longer than a small one."""
    with untraced():
        if options.get("dynamo") is False:
            return export(*arguments, **options)
        with one_list_of_operators():
            return export(*arguments, **options)


@cache
def one_list_of_operators():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    listing = staticmethod(cache(ONNXRegistry.from_torchlib))
    return patch.object(ONNXRegistry, "from_torchlib", listing)


def pytest_collection_modifyitems(items):
    """Long files go first, so that no worker is left alone with one at the end."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_node_cases.py", -counts[item.path]))
