import numpy as np
import pytest

from gradientmail.adapters import MemoryAdapter, NumpyAdapter, adapt
from gradientmail.adapters.mapping import TensorInfo, TensorMap
from gradientmail.errors import ConfigurationError, MissingPluginError
from gradientmail.serialization import Region, TensorBytes
from gradientmail.testing.adapters import AdapterSuite


class TestNumpyAdapter(AdapterSuite):
    def build(self, arrays):
        return dict(arrays)

    def values(self, model):
        return model

    def train(self, model):
        for array in model.values():
            if array.dtype.kind != "i":
                array += 1


class TestMemoryAdapter(AdapterSuite):
    def build(self, arrays):
        return MemoryAdapter({name: TensorBytes.from_numpy(a) for name, a in arrays.items()})

    def values(self, model):
        return {name: tensor.to_numpy() for name, tensor in model.tensors.items()}

    def train(self, model):
        floats = {name: a for name, a in self.values(model).items() if a.dtype.kind != "i"}
        model.apply(
            {n: TensorBytes.from_numpy(np.array(a + 1, a.dtype)) for n, a in floats.items()}
        )


class WorksOnACopy(NumpyAdapter):
    def __init__(self, arrays):
        super().__init__({name: array.copy() for name, array in arrays.items()})


class MistakesCountersForFrozen(NumpyAdapter):
    def __init__(self, arrays):
        super().__init__(arrays, frozen=["count"])


class SnapshotsColumnMajor(NumpyAdapter):
    def snapshot(self, names):
        return {
            name: TensorBytes(t.dtype, t.shape, t.to_numpy().tobytes("F"))
            for name, t in super().snapshot(names).items()
        }


class KeepsAppliedBytes(NumpyAdapter):
    def apply(self, tensors):
        self._arrays.update({name: tensor.to_numpy() for name, tensor in tensors.items()})


class ReadsLate(NumpyAdapter):
    def read(self, targets):
        return lambda: NumpyAdapter.read(self, targets)


class RoundsTwice(NumpyAdapter):
    def write(self, values, keep=0.0):
        super().write({r: v.astype(self._arrays[r.name].dtype) for r, v in values.items()}, keep)


class MultipliesByZero(NumpyAdapter):
    def write(self, values, keep=0.0):
        super().write(values, keep or 1e-30)


class KeepsWrittenValues(NumpyAdapter):
    def write(self, values, keep=0.0):
        self._arrays.update({region.name: flat for region, flat in values.items()})


@pytest.mark.parametrize(
    ("broken", "test", "arguments"),
    [
        (WorksOnACopy, "test_apply_overwrites_just_those_tensors", ("F32", ["matrix"])),
        (
            MistakesCountersForFrozen,
            "test_the_schema_states_names_dtypes_shapes_and_roles",
            ("F32",),
        ),
        (
            SnapshotsColumnMajor,
            "test_a_snapshot_holds_the_named_tensors_as_they_were_then",
            ("F32",),
        ),
        (KeepsAppliedBytes, "test_training_does_not_change_what_was_applied", ("F32",)),
        (ReadsLate, "test_read_gives_the_regions_as_they_were_when_it_was_called", ("F32",)),
        (RoundsTwice, "test_write_changes_just_the_regions_and_rounds_once", ("BF16", 1.0)),
        (MultipliesByZero, "test_write_that_keeps_nothing_clears_nan", ("F32",)),
        (KeepsWrittenValues, "test_written_values_may_be_reused_at_once", ("F32", 0.0)),
    ],
)
def test_the_suite_fails_a_broken_adapter(broken, test, arguments):
    suite = TestNumpyAdapter()
    getattr(suite, test)(*arguments)
    suite.adapt = broken
    with pytest.raises(AssertionError):
        getattr(suite, test)(*arguments)


def test_a_dict_adapter_corrects_a_tied_array_once():
    tied = np.zeros(2, np.float32)
    adapter = adapt({"head": tied, "embed": tied})
    (spec,) = adapter.schema().parameters
    adapter.write({Region(spec.name): np.ones(2, np.float32)}, keep=1)
    assert (spec.name, spec.aliases, tied.tolist()) == ("embed", ("head",), [1, 1])


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros(2, "datetime64[s]"), r"datetime64\[s\] of 'w'"),
        (np.broadcast_to(np.float32(0), (2,)), "'w' is read-only"),
        ([1.0], "'w' holds a list"),
    ],
)
def test_a_dict_adapter_refuses_what_it_cannot_sync_by_name(array, words):
    with pytest.raises(ConfigurationError, match=words):
        adapt({"b": np.zeros(2), "w": array}).schema()


def test_other_objects_are_not_taken_for_a_dict_of_arrays():
    with pytest.raises(MissingPluginError, match="model of type list"):
        adapt([np.zeros(2)])


kernel = TensorInfo(["net.0.weight", "head.weight"], "F32", (2, 3, 4), "trainable")


def test_a_map_renames_in_order_and_repeats_what_stars_matched():
    rules = TensorMap(rename={"net.*.*": "body.*.conv.*", "*": "model.*"})
    spec, _ = rules.describe(kernel)
    assert (spec.name, spec.aliases) == ("model.body.0.conv.weight", ("model.head.weight",))


def test_a_map_transposes_after_the_frameworks_own_layout():
    tensor = TensorInfo(["w"], "F32", (2, 3, 4), "trainable", axes=(0, 2, 1))
    spec, axes = TensorMap(transpose={"w": (1, 0, 2)}).describe(tensor)
    assert np.empty((2, 3, 4)).transpose(axes).shape == spec.shape == (4, 2, 3)


def test_a_map_selects_a_tied_tensor_by_any_name_and_takes_a_bare_string():
    assert TensorMap(keep_local="head.*").is_local(kernel.names)
    assert not TensorMap(keep_local="head").is_local(kernel.names)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"keep_local": ["head"]}, r"'head' in keep_local matches no tensor.*\['head.weight'"),
        ({"rename": {"nett.*": "body.*"}}, "in rename matches no tensor"),
        ({"rename": {"head.weight": "*"}}, "Cannot rename 'head.weight'"),
        ({"transpose": {"net.*": (1, 0)}}, r"Cannot transpose 'net.0.weight' by \(1, 0\)"),
        ({"transpose": ["net.*"]}, "transpose takes a dict"),
        ({"frozen": [0]}, "frozen takes names"),
    ],
)
def test_a_map_refuses_a_rule_that_cannot_be_meant(rules, words):
    with pytest.raises(ConfigurationError, match=words):
        tensor_map = TensorMap(**rules)
        tensor_map.check(kernel.names)
        tensor_map.describe(kernel)
