"""These run on the device that ``CHECK_DEVICE`` names: ``cpu`` if unset, or ``gpu`` for any GPU."""

import pytest

pytest.importorskip("torch")

from support.devices import chosen_device


@pytest.fixture(scope="session")
def device():
    return chosen_device()
