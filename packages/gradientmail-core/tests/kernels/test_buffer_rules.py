"""The arithmetic of buffers, and where they are placed."""

import numpy as np
import pytest

from gradientmail.algorithms import buffers as rules
from gradientmail.algorithms.partitions import divide
from gradientmail.serialization import ParameterSpec

INF = np.inf


def floats(*rows):
    return [np.array(row, np.float32) for row in rows]


@pytest.mark.parametrize(
    ("base", "local", "new", "in_sequence", "side_by_side"),
    [
        pytest.param(100, 105, 110, 115, 110, id="a sum"),
        pytest.param(100, 105, 90, 95, 95, id="opposite ways"),
        pytest.param(-1, -3, -4, -6, -4, id="negative"),
        pytest.param(4, 1, 0.5, 0.25, 0.5, id="a variance stays positive"),
        pytest.param(INF, INF, 2, 2, 2, id="a minimum that another has found"),
        pytest.param(INF, 3, 2, 3, 3, id="a minimum that both have found"),
        pytest.param(0, -INF, 1, -INF, -INF, id="masked here"),
        pytest.param(0, 0, -INF, -INF, -INF, id="masked there"),
    ],
)
def test_a_learner_keeps_its_change_to_a_float(base, local, new, in_sequence, side_by_side):
    # The second value makes the learner's buffer a changed one.
    versions = floats([base, 7], [local, 8], [new, 7])
    assert rules.rebase(*versions, in_sequence=True).tolist() == [in_sequence, 8]
    assert rules.rebase(*versions, in_sequence=False).tolist() == [side_by_side, 8]


@pytest.mark.parametrize(
    ("base", "local", "new", "expected"),
    [
        pytest.param(5, 7, 9, 9, id="rising"),
        pytest.param(5, 3, 1, 1, id="falling"),
        pytest.param(6, 1, 7, 1, id="wrapped here"),
        pytest.param(6, 6, 0, 0, id="wrapped there"),
        pytest.param([0, 1, 2], [1, 0, 2], [0, 2, 1], [1, 0, 2], id="a permutation"),
        pytest.param([True] * 3, [False, True, True], [True, True, False], [0, 1, 0], id="pruning"),
    ],
)
def test_integers_only_take_values_that_some_learner_had(base, local, new, expected):
    assert rules.rebase(*map(np.array, (base, local, new)), in_sequence=True).tolist() == expected


def test_a_mean_is_exact_where_all_agree_and_passes_infinities_on():
    committed = np.array([0.1, INF, INF, 0, 0, 0])
    light = np.array([0.1, 2, INF, -INF, 1, INF])
    heavy = np.array([0.1, INF, INF, 0, 5, -INF])
    mean = rules.average(committed, [light, heavy], [0, 0.3, 0.9])
    assert mean.tolist() == [0.1, 2, INF, -INF, 4, -INF]


def test_unit_vectors_and_other_shapes_are_not_mixed():
    assert not rules.mixable(*floats([0.6, 0.8], [-0.6, -0.8]))
    assert not rules.mixable(*floats([1, 2], [1, 2, 3]))
    assert rules.mixable(*floats([0.6, 0.8], [1, 1]))


def test_small_buffers_go_with_their_layer_and_large_ones_are_spread():
    layers = [f"net.{index}" for index in range(4)]
    specs = [ParameterSpec(f"{layer}.weight_orig", "F32", (8, 8)) for layer in layers]
    specs += [ParameterSpec(f"{layer}.bias", "F32", (8,)) for layer in layers[::-1]]
    for layer in layers:
        specs += [ParameterSpec(f"{layer}.weight_{end}", "F32", (8,), "buffer") for end in "uv"]
        specs.append(ParameterSpec(f"net.teacher.{layer}", "F32", (1 << 20,), "buffer"))

    for regions in divide(specs, 4, "balanced"):
        names = {region.name for region in regions}
        (stem,) = (name.removesuffix("orig") for name in names if name.endswith("orig"))
        assert {f"{stem}u", f"{stem}v"} <= names
        assert sum("teacher" in name for name in names) == 1
