import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from gradientmail.errors import ConfigurationError
from gradientmail.preflight import Preflight, record
from gradientmail_mlx import MlxAdapter, gradients

BATCH = {"x": np.linspace(-1, 1, 24).reshape(2, 4, 3)}


def loss(model, batch):
    return model(batch["x"]).square().mean()


def test_gradients_come_under_stored_names_and_in_stored_layouts():
    model = nn.Sequential(nn.Conv1d(3, 5, 2))
    model.freeze(keys="bias")
    value, found = gradients(loss)(MlxAdapter(model, rename={"0.*": "conv.*"}), BATCH)
    expected, tree = nn.value_and_grad(model, loss)(model, {"x": mx.array(BATCH["x"])})
    assert value == pytest.approx(expected.item())
    assert list(found) == ["conv.weight"]
    np.testing.assert_allclose(found["conv.weight"], tree["layers"][0]["weight"].swapaxes(1, 2))


def test_a_module_that_is_used_twice_gets_the_sum_of_its_gradients():
    shared, other = nn.Linear(3, 3), nn.Linear(3, 3)
    other.update(shared.parameters())
    tied = gradients(loss)(MlxAdapter(nn.Sequential(shared, shared)), BATCH)[1]
    apart = gradients(loss)(MlxAdapter(nn.Sequential(shared, other)), BATCH)[1]
    np.testing.assert_allclose(tied["0.weight"], apart["0.weight"] + apart["1.weight"], atol=1e-6)


def test_weights_buffers_modes_and_random_state_stay_as_they_were():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm(3), nn.Dropout(), nn.Linear(3, 1).eval())

    def meddling(model, batch):
        model.layers[1].train()
        return loss(model, batch) + 0 * mx.random.uniform()

    def state():
        arrays = [array.tolist() for _, array in tree_flatten(model.parameters())]
        return arrays, [module.training for module in model.modules()], mx.random.state[0].tolist()

    before = state()
    record(MlxAdapter(model, keep_local="1.running_var"), Preflight(gradients(meddling), BATCH))
    assert state() == before


def test_a_loss_of_many_numbers_and_a_model_of_another_framework_are_explained():
    with pytest.raises(ConfigurationError, match="Return the mean"):
        record(nn.Linear(3, 1), Preflight(gradients(lambda m, batch: m(batch["x"])), BATCH))
    with pytest.raises(ConfigurationError, match="needs an MLX module"):
        record(BATCH, Preflight(gradients(loss), BATCH))
