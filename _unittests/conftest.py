from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from onnxcustom.autodiff import registry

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


def pytest_configure(config):
    settings.load_profile(config.getoption("--hypothesis-profile") or "quick")


@pytest.fixture(autouse=True)
def only_built_in_rules():
    """Tests and the examples in docstrings register rules, which the next test must not see."""
    for table, original in BUILT_IN:
        table.clear()
        table.update(original)


def pytest_collection_modifyitems(items):
    """Long files go first, so that no worker is left alone with one at the end."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_node_cases.py", -counts[item.path]))
