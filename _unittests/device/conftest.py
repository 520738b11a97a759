"""These tests compute on a device, and fail without one. `.ci/device` installs one and runs them.

``ONNXCUSTOM_TEST_DEVICE=cuda pytest _unittests/device`` runs them on another.
"""

import pytest

from onnxcustom.runtime import resolve_device

from support.devices import DEVICE


@pytest.fixture(autouse=True, scope="session")
def device_starts():
    assert not resolve_device(DEVICE).is_host
