"""The tests that every adapter must pass."""

import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradientmail import adapters
from gradientmail.serialization import DTYPES, FLOAT_DTYPES, Floats, Region, TensorBytes

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

_SHAPES = {
    "empty": (0, 3),
    "kernel": (4, 3, 3, 3),
    "matrix": (5, 3),
    "scalar": (),
    "vector": (7,),
}
_REGIONS = (
    *map(Region, ("empty", "matrix", "scalar")),
    Region("kernel", (0, 1)),
    Region("kernel", (2, 4)),
    Region("vector", (3, 6)),
)


class AdapterSuite:
    """Subclass this under a name that starts with ``Test``, and say how your models work.

    Implement ``build``, ``values`` and ``train`` with the framework alone: they are what the
    adapter is checked against. Override ``adapt`` if no installed plugin knows the model, and
    ``float_dtypes`` if the framework lacks some.
    """

    float_dtypes: ClassVar[tuple[str, ...]] = tuple(sorted(FLOAT_DTYPES))

    def build(self, arrays: Arrays) -> Any:
        """A model of these tensors: floats are trainable, and integers are buffers."""
        raise NotImplementedError

    def values(self, model: Any) -> Arrays:
        """The tensors that ``model`` computes with, in their own dtypes."""
        raise NotImplementedError

    def train(self, model: Any) -> None:
        """Add 1 to every trainable tensor, in the way that an optimizer would."""
        raise NotImplementedError

    def adapt(self, model: Any) -> adapters.Adapter:
        """The adapter under test."""
        return adapters.adapt(model)

    def pytest_generate_tests(self, metafunc: Any) -> None:
        # A hook rather than marks, so that importing gradientmail.testing needs no pytest.
        cases = {
            "dtype": self.float_dtypes,
            "keep": (0.0, 0.5, 1.0),
            "names": (("matrix",), ("count", *_SHAPES)),
        }
        for argument, values in cases.items():
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, values)

    def _start(self, arrays: Arrays) -> tuple[Any, adapters.Adapter]:
        model = self.build({name: array.copy() for name, array in arrays.items()})
        return model, self.adapt(model)

    def test_the_schema_states_names_dtypes_shapes_and_roles(self, dtype: str) -> None:
        _, adapter = self._start(_arrays(dtype))
        found = {s.name: (s.dtype, s.shape, s.role) for s in adapter.schema().parameters}
        expected = {name: (dtype, shape, "trainable") for name, shape in _SHAPES.items()}
        assert found == {**expected, "count": ("I32", (), "buffer")}

    def test_training_leaves_the_schema_as_it_was(self, dtype: str) -> None:
        model, adapter = self._start(_arrays(dtype))
        before = adapter.schema()
        self.train(model)
        assert adapter.schema() == before

    def test_a_snapshot_holds_the_named_tensors_as_they_were_then(self, dtype: str) -> None:
        arrays = _arrays(dtype)
        model, adapter = self._start(arrays)
        assert set(adapter.snapshot(["vector"])) == {"vector"}
        before = adapter.snapshot(list(arrays))
        self.train(model)
        after = adapter.snapshot(list(arrays))
        _assert_same({name: before[name].to_numpy() for name in before}, arrays)
        _assert_same({name: after[name].to_numpy() for name in after}, _trained(arrays))

    def test_apply_overwrites_just_those_tensors(self, dtype: str, names: tuple[str, ...]) -> None:
        arrays, others = _arrays(dtype), _arrays(dtype, seed=1)
        model, adapter = self._start(arrays)
        self.train(model)
        adapter.apply({name: TensorBytes.from_numpy(others[name]) for name in names})
        _assert_same(self.values(model), {**_trained(arrays), **{n: others[n] for n in names}})

    def test_training_does_not_change_what_was_applied(self, dtype: str) -> None:
        model, adapter = self._start(_arrays(dtype))
        vector = _arrays(dtype, seed=1)["vector"]
        data = bytearray(vector.tobytes())
        adapter.apply({"vector": TensorBytes(dtype, vector.shape, data)})
        self.train(model)
        assert data == vector.tobytes()

    def test_read_gives_the_regions_as_they_were_when_it_was_called(self, dtype: str) -> None:
        arrays = _arrays(dtype)
        model, adapter = self._start(arrays)
        self.train(model)
        targets = _flats(arrays)
        complete = adapter.read(targets)
        self.train(model)
        if complete is not None:
            with ThreadPoolExecutor(1) as background:
                background.submit(complete).result()
        trained = _trained(arrays)
        _assert_same(
            {str(region): target for region, target in targets.items()},
            {str(r): trained[r.name][r.index].astype(np.float32).ravel() for r in targets},
        )

    def test_write_changes_just_the_regions_and_rounds_once(self, dtype: str, keep: float) -> None:
        arrays = _arrays(dtype)
        model, adapter = self._start(arrays)
        self.train(model)
        values = _flats(arrays)
        for flat in values.values():
            flat.flags.writeable = False
        with warnings.catch_warnings(action="error"):
            adapter.write(values, keep)
        expected = _trained(arrays)
        for region, flat in values.items():
            part = expected[region.name][region.index]
            wide = part.astype(np.float64 if dtype == "F64" else np.float32)
            part[...] = keep * wide + flat.reshape(part.shape)
        _assert_same(self.values(model), expected)

    def test_write_that_keeps_nothing_clears_nan(self, dtype: str) -> None:
        arrays = {"vector": np.full(4, np.nan, DTYPES[dtype])}
        model, adapter = self._start(arrays)
        adapter.write({Region("vector"): np.ones(4, np.float32)})
        _assert_same(self.values(model), {"vector": np.ones(4, DTYPES[dtype])})

    def test_written_values_may_be_reused_at_once(self, dtype: str, keep: float) -> None:
        model, adapter = self._start({"vector": np.zeros(4, DTYPES[dtype])})
        flat = np.ones(4, np.float32)
        adapter.write({Region("vector"): flat}, keep)
        flat[:] = 9
        _assert_same(self.values(model), {"vector": np.ones(4, DTYPES[dtype])})


def _arrays(dtype: str, seed: int = 0) -> dict[str, NDArray[Any]]:
    generator = np.random.default_rng(seed)
    arrays: dict[str, NDArray[Any]] = {
        name: np.asarray(generator.normal(size=shape), DTYPES[dtype])
        for name, shape in _SHAPES.items()
    }
    # float32 cannot hold this, so an adapter that takes integers through floats is caught.
    return {**arrays, "count": np.array(2**30 + 1 + 2 * seed, np.int32)}


def _trained(arrays: Arrays) -> dict[str, NDArray[Any]]:
    return {name: np.array(a + (name != "count"), a.dtype) for name, a in arrays.items()}


def _flats(arrays: Arrays) -> dict[Region, Floats]:
    generator = np.random.default_rng(2)
    return {r: generator.standard_normal(arrays[r.name][r.index].size, "f") for r in _REGIONS}


def _assert_same(found: Arrays, expected: Arrays) -> None:
    assert set(found) == set(expected), f"Found {sorted(found)}, not {sorted(expected)}."
    for name, array in expected.items():
        same = TensorBytes.from_numpy(found[name]) == TensorBytes.from_numpy(array)
        assert same, f"{name} is\n{found[name]!r}\nand should be\n{array!r}"
