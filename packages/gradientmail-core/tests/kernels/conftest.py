import numpy as np
import pytest

from gradientmail import plugins
from gradientmail.backends import Backend


class StrictBackend(Backend):
    def __init__(self, xp):
        self._xp = xp

    @property
    def xp(self):
        return self._xp

    def from_numpy(self, array):
        # Read-only, so that a kernel that writes to its input fails.
        view = array.view()
        view.flags.writeable = False
        return self._xp.asarray(view)

    def to_numpy(self, array):
        return np.from_dlpack(array)


@pytest.fixture(params=["numpy", "array_api_strict", "torch", "mlx", "numba"])
def backend(request):
    module = pytest.importorskip(request.param)
    if request.param == "array_api_strict":
        return StrictBackend(module)
    return plugins.factories("backends")[request.param]()
