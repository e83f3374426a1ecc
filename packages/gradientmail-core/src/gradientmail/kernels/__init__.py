"""The passes over a fragment's values, one segment at a time.

``reference`` builds them from the codecs, merges and optimizers, on any backend. ``fused`` has
compiled versions of the commonest, for the backend ``numba``.
"""

from gradientmail.kernels.encoded import Encoded
from gradientmail.kernels.reference import Kernels, kernels_for

__all__ = ["Encoded", "Kernels", "kernels_for"]
