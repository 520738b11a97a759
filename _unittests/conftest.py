from collections import Counter

import pytest

from onnxcustom.autodiff import registry

BUILT_IN = [(table, table.copy()) for table in (registry.RULES, registry.LOWERINGS, registry.FLAT)]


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
