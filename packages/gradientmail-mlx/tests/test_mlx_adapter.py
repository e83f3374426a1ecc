import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map

from gradientmail.adapters import adapt
from gradientmail.errors import ConfigurationError
from gradientmail.serialization import Region, TensorBytes
from gradientmail.testing.adapters import AdapterSuite
from gradientmail_mlx import MlxAdapter


class TestMlxAdapter(AdapterSuite):
    @pytest.fixture(autouse=True)
    def _on_the_cpu_which_alone_has_float64(self):
        with mx.stream(mx.cpu):
            yield

    def build(self, arrays):
        model = nn.Module()
        for name, array in arrays.items():
            wide = mx.array(array.astype(np.float64), mx.float64)
            model[name] = wide.astype(getattr(mx, array.dtype.name))
        return model

    def values(self, model):
        return {
            name: np.array(a.astype(mx.float64)).astype(str(a.dtype).removeprefix("mlx.core."))
            for name, a in model.parameters().items()
        }

    def train(self, model):
        gradients = {name: -mx.ones_like(a) for name, a in model.items() if a.dtype != mx.int32}
        optimizers.SGD(1.0).update(model, gradients)


class TestMlxAdapterOnChannelsLast(TestMlxAdapter):
    def build(self, arrays):
        return super().build(self._transposed(arrays, (3, 1, 0, 2)))

    def values(self, model):
        return self._transposed(super().values(model), (2, 1, 3, 0))

    def adapt(self, model):
        return MlxAdapter(model, transpose={"kernel": (2, 1, 3, 0)} if "kernel" in model else {})

    def _transposed(self, arrays, axes):
        return {name: a.transpose(axes) if a.ndim == 4 else a for name, a in arrays.items()}


def roles(model):
    return {spec.name: spec.role for spec in adapt(model).schema().parameters}


def add_one(adapter, name):
    size = adapter.schema().by_name()[name].size
    adapter.write({Region(name): np.ones(size, np.float32)}, keep=1)


def test_the_schema_drops_layers_from_sequential_and_from_nothing_else():
    model = nn.Module()
    model.layers = [nn.PReLU(), {"a": nn.Sequential(nn.Tanh(), nn.Sequential(nn.PReLU()))}]
    model._cache = mx.ones(2)
    assert set(roles(model)) == {"layers.0.weight", "layers.1.a.1.0.weight"}


def test_the_schema_takes_what_is_trainable_from_the_model_at_each_call():
    model = nn.Module()
    model.blocks, model.scales = [nn.Linear(2, 2), nn.Linear(2, 2)], [mx.ones(2)]
    adapter = adapt(model)
    model.freeze()
    model.blocks[1].unfreeze(keys="bias")
    trainable = {name for name, role in roles(adapter).items() if role == "trainable"}
    assert trainable == dict(tree_flatten(model.trainable_parameters())).keys()
    model.unfreeze()
    model.freeze(recurse=False, keys="blocks")
    assert [name for name, role in roles(adapter).items() if role != "frozen"] == ["scales.0"]


@pytest.mark.parametrize("change", [nn.Module.freeze, nn.Module.unfreeze])
def test_the_schema_has_batchnorm_statistics_as_buffers_whatever_is_frozen(change):
    found = roles(change(nn.Sequential(nn.BatchNorm(2))))
    assert (found["0.running_mean"], found["0.running_var"]) == ("buffer", "buffer")


def test_the_schema_has_quantized_weights_as_frozen():
    assert set(roles(nn.QuantizedLinear(64, 2)).values()) == {"frozen"}


def test_the_schema_lets_the_user_name_buffers():
    model = nn.Linear(2, 2).freeze()
    assert roles(MlxAdapter(model, buffers="bias")) == {"bias": "buffer", "weight": "frozen"}


def test_the_schema_finds_embeddings_by_type():
    specs = adapt(nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2))).schema().parameters
    assert [spec.name for spec in specs if spec.embedding] == ["0.weight"]


def test_the_adapter_treats_a_shared_module_as_one_tensor():
    layer = nn.Linear(1, 1, bias=False).update({"weight": mx.array([[2.0]])})
    model = nn.Sequential(layer, layer)
    (spec,) = adapt(model).schema().parameters
    add_one(adapt(model), spec.name)
    assert (spec.aliases, model(mx.ones(1)).item()) == (("1.weight",), 9)


def test_the_adapter_treats_one_array_in_two_places_as_two_as_optimizers_do():
    model = nn.Module()
    model.a = model.b = mx.zeros(1)
    adapter = adapt(model)
    add_one(adapter, "a")
    add_one(adapter, "b")
    assert (model.a.item(), model.b.item()) == (1, 1)


def _loss(model):
    return model(mx.ones(2)).square().sum()


def test_the_adapter_corrects_a_step_that_captures_the_models_state():
    def run(compile):
        model = nn.Linear(2, 1, bias=False).update({"weight": mx.array([[1.0, 2.0]])})
        optimizer, adapter = optimizers.SGD(0.125), adapt(model)
        state = [model.state, optimizer.state]

        @functools.partial(compile, inputs=state, outputs=state)
        def step():
            optimizer.update(model, nn.value_and_grad(model, _loss)(model)[1])

        for _ in range(3):
            step()
            add_one(adapter, "weight")
        return model(mx.ones(2)).item()

    # A step halves the output, and the correction adds 2: 3, 3.5, 3.75, 3.875.
    assert run(mx.compile) == run(lambda step, **_: step) == 3.875


def test_the_adapter_corrects_a_loop_that_passes_the_parameters_itself():
    model = nn.Linear(2, 1, bias=False).update({"weight": mx.array([[1.0, 2.0]])})
    step = mx.compile(lambda parameters: tree_map(lambda a: a / 2, parameters))
    adapter, parameters = adapt(model), model.parameters()
    for _ in range(3):
        parameters = step(parameters)
        model.update(parameters)
        add_one(adapter, "weight")
    assert model(mx.ones(2)).item() == 3.875


def test_the_adapter_says_to_capture_the_state_if_a_step_did_not():
    model = nn.Linear(2, 1)
    adapter = adapt(model)

    @mx.compile
    def step(x):
        model.weight = model.weight + x
        return x

    step(mx.ones(2))
    with pytest.raises(ConfigurationError, match=r"'weight' was changed .* inputs=state"):
        adapter.read({Region("weight"): np.empty(2, np.float32)})


def test_the_adapter_says_to_step_outside_the_compiled_function():
    model = nn.Linear(2, 1)
    adapter = adapt(model)
    step = mx.compile(lambda: add_one(adapter, "weight"), inputs=model.state)
    with pytest.raises(ConfigurationError, match="after the compiled function"):
        step()


def test_the_adapter_leaves_nothing_lazy_for_the_thread_that_trains():
    model = nn.Linear(2, 1)
    add_one(adapt(model), "weight")
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: model(mx.zeros(2)).item()).result() == model.bias.item()


def test_the_adapter_explains_an_array_that_another_thread_left_lazy():
    with ThreadPoolExecutor(1) as other:
        model = other.submit(nn.Linear, 2, 1, bias=False).result()
    with pytest.raises(ConfigurationError, match="'weight' was left unevaluated"):
        adapt(model)


def test_the_adapter_stores_a_complex_array_as_pairs_in_the_stored_layout():
    model = nn.Module()
    model.phase = mx.array([[1j, 2, 3 + 4j]])
    adapter = MlxAdapter(model, transpose={"phase": (1, 0)})
    adapter.write({Region("phase", (1, 3)): np.array([1, 1, 0, -4], np.float32)}, keep=1)
    assert model.phase.tolist() == [[1j, 3 + 1j, 3]]
    assert adapter.snapshot(["phase"])["phase"].to_numpy().tolist() == [
        [[0, 1]],
        [[3, 1]],
        [[3, 0]],
    ]


def test_a_write_spares_a_target_network_that_has_just_taken_the_same_array():
    model = nn.Module()
    model.online, model.target = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False).freeze()
    adapter = MlxAdapter(model, buffers="target.*")
    model.online.weight = model.target.weight = mx.ones((1, 1))
    adapter.write({Region("online.weight"): np.ones(1, np.float32)}, keep=1)
    assert (model.online.weight.item(), model.target.weight.item()) == (2, 1)


def test_the_adapter_does_not_broadcast_a_wrong_shape():
    with pytest.raises(ConfigurationError, match=r"'weight' has the shape \(2, 2\), not"):
        adapt(nn.Linear(2, 2)).apply({"weight": TensorBytes("F32", (2,), bytes(8))})


def test_the_adapter_wants_the_module_and_not_its_parameters():
    with pytest.raises(ConfigurationError, match=r"takes an mlx\.nn\.Module, not a dict"):
        MlxAdapter(nn.Linear(2, 2).parameters())


def test_the_plugin_declines_other_models_without_importing_mlx():
    program = """
import sys
from gradientmail import plugins
assert plugins.factories("adapters")["mlx"](object()) is None
assert "mlx" in plugins.factories("backends") and "mlx" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
