import copy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gradientmail.adapters import adapt
from gradientmail.errors import ConfigurationError
from gradientmail.serialization import DTYPES, Region, TensorBytes
from gradientmail.testing.adapters import AdapterSuite
from gradientmail_torch import TorchAdapter

torch.set_num_threads(1)


class TestTorchAdapter(AdapterSuite):
    def lay_out(self, tensor):
        return tensor

    def build(self, arrays):
        model = nn.Module()
        for name, array in arrays.items():
            if array.dtype.kind == "i":
                model.register_buffer(name, torch.tensor(array))
            else:
                tensor = torch.tensor(array.astype(np.float64)).to(getattr(torch, array.dtype.name))
                model.register_parameter(name, nn.Parameter(self.lay_out(tensor)))
        return model

    def values(self, model):
        return {
            name: t.double().numpy().astype(str(t.dtype).removeprefix("torch."))
            for name, t in model.state_dict().items()
        }

    def train(self, model):
        for parameter in model.parameters():
            parameter.grad = -torch.ones_like(parameter)
        torch.optim.SGD(model.parameters(), lr=1).step()


class TestTorchAdapterOnStridedTensors(TestTorchAdapter):
    def lay_out(self, tensor):
        if tensor.ndim == 4:
            return tensor.to(memory_format=torch.channels_last)
        return torch.stack([tensor, tensor], dim=-1)[..., 1]


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).eval()


def copy_weights(source, target):
    source, target = adapt(source), adapt(target)
    target.apply(source.snapshot(list(target.schema().by_name())))


def roles(model):
    return {spec.name: spec.role for spec in adapt(model).schema().parameters}


def test_the_schema_tells_trainable_frozen_and_buffers_apart_and_leaves_out_caches():
    model = nn.BatchNorm1d(2)
    model.bias.requires_grad_(False)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    assert roles(model) == {
        "weight": "trainable",
        "bias": "frozen",
        "running_mean": "buffer",
        "running_var": "buffer",
        "num_batches_tracked": "buffer",
    }


def test_the_schema_follows_a_model_that_is_frozen_later():
    model = nn.Linear(2, 2, bias=False)
    adapter = TorchAdapter(model)
    model.requires_grad_(False)
    assert roles(adapter) == {"weight": "frozen"}


def test_the_schema_finds_embeddings_by_type_and_not_by_name():
    model = nn.ModuleDict({"wte": nn.Embedding(4, 2), "embed": nn.Linear(2, 2)})
    assert [s.name for s in adapt(model).schema().parameters if s.embedding] == ["wte.weight"]


def test_the_schema_keeps_a_submodule_that_is_merely_called_module():
    assert set(roles(nn.ModuleDict({"module": nn.PReLU()}))) == {"module.weight"}


@pytest.mark.parametrize("tie", [lambda p: p, lambda p: nn.Parameter(p.data)])
def test_tied_weights_are_named_after_the_embedding_and_corrected_once(tie):
    model = nn.ModuleDict({"head": nn.Linear(2, 4, bias=False), "wte": nn.Embedding(4, 2)})
    model.head.weight = tie(model.wte.weight)
    expected = model.wte.weight.detach() + 1
    adapter = TorchAdapter(model)
    (spec,) = adapter.schema().parameters
    adapter.write({Region(spec.name): np.ones(8, np.float32)}, keep=1)
    assert (spec.name, spec.aliases) == ("wte.weight", ("head.weight",))
    assert torch.equal(model.wte(torch.arange(4)), expected)
    assert torch.equal(model.head(torch.eye(2)), expected.T)


def test_a_transposed_tie_is_refused_until_one_side_is_kept_local():
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 3, bias=False))
    model[1].weight = nn.Parameter(model[0].weight.data.T)
    with pytest.raises(ConfigurationError, match=r"'1\.weight' is another view.*'0\.weight'"):
        TorchAdapter(model)
    assert roles(TorchAdapter(model, keep_local="1.weight")) == {"0.weight": "trainable"}


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_the_adapter_sees_through_every_wrapper_at_once(process_group):
    plain, inner, x = mlp(), mlp(), torch.randn(5, 3)
    inner[0] = checkpoint_wrapper(inner[0])
    inner[3] = torch.compile(inner[3], backend="eager")
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner), backend="eager")
    assert adapt(wrapped).schema() == adapt(plain).schema()
    copy_weights(plain, wrapped)
    assert torch.equal(wrapped(x), plain(x))


def test_the_adapter_reaches_a_compiled_graph_and_its_optimizer_without_recompiling():
    model, x, graphs = mlp(), torch.randn(5, 3), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(compiled.parameters(), lr=0.1)
    compiled(x)
    other = mlp()
    copy_weights(other, compiled)
    for each, step in (compiled, optimizer), (other, torch.optim.SGD(other.parameters(), 0.1)):
        each(x).sum().backward()
        step.step()
    assert torch.equal(compiled(x), other(x))
    assert len(graphs) == 1


def test_the_adapter_follows_a_buffer_that_the_model_reassigns():
    model = nn.BatchNorm1d(2)
    adapter = TorchAdapter(model)
    model.running_mean = model.running_mean + 3
    assert adapter.snapshot(["running_mean"])["running_mean"].to_numpy().tolist() == [3, 3]


def test_the_adapter_overwrites_an_expanded_buffer():
    models = [nn.Module(), nn.Module()]
    for start, model in enumerate(models):
        model.register_buffer("positions", torch.arange(start, start + 3).expand(2, -1))
    copy_weights(*models)
    assert models[1].positions.tolist() == [[0, 1, 2]] * 2


def test_the_adapter_corrects_a_large_bf16_tensor_with_one_rounding():
    model = nn.Linear(300, 500, bias=False, dtype=torch.bfloat16)
    correction = torch.randn(500, 300) / 100
    expected = (model.weight.float() + correction).bfloat16()
    TorchAdapter(model).write({Region("weight"): correction.numpy().ravel()}, keep=1)
    assert torch.equal(model.weight, expected)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name[0] in "IU" or name == "BOOL"])
def test_the_adapter_carries_every_integer_dtype(dtype):
    array = np.array([0, 1, 100], DTYPES[dtype])
    model = nn.Module()
    model.register_buffer("table", torch.from_numpy(np.zeros_like(array)))
    adapt(model).apply({"table": TensorBytes.from_numpy(array)})
    assert model.table.tolist() == array.tolist()
    assert adapt(model).snapshot(["table"]) == {"table": TensorBytes.from_numpy(array)}


def test_rules_make_differently_built_models_compute_the_same():
    linear, other = nn.Linear(3, 3), nn.ParameterDict({"w": torch.zeros(3, 3)})
    other["b"], other["mine"] = torch.zeros(3), torch.ones(1)
    adapter = TorchAdapter(
        other, rename={"w": "weight", "b": "bias"}, transpose={"w": (1, 0)}, keep_local="mine"
    )
    assert adapter.schema() == adapt(linear).schema()
    copy_weights(linear, adapter)
    x = torch.randn(5, 3)
    torch.testing.assert_close(x @ other["w"] + other["b"], linear(x))


def test_the_adapter_refuses_a_rename_that_makes_two_names_one():
    with pytest.raises(ConfigurationError, match="Two tensors are named 'weight'"):
        TorchAdapter(nn.Linear(2, 2), rename={"bias": "weight"})


def _holding(tensor):
    return nn.ParameterDict({"weight": nn.Parameter(tensor, requires_grad=False)})


def _offloaded():
    model = nn.PReLU()
    model.weight.untyped_storage().resize_(0)
    return model


def _fake():
    with torch._subclasses.FakeTensorMode():
        return nn.PReLU()


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: nn.PReLU(device="meta"), "is on the meta device"),
        (lambda: nn.LazyLinear(2, bias=False), "belongs to a lazy module"),
        (lambda: _holding(torch.ones(2, dtype=torch.complex64).conj()), "is a lazy conjugate"),
        (lambda: _holding(torch.empty(2, dtype=torch.bits8)), "has the .* torch.bits8"),
        (lambda: _holding(torch.eye(2).to_sparse()), "is sparse"),
        (_offloaded, "has no storage"),
        (_fake, "is a FakeTensor"),
    ],
)
def test_the_adapter_names_a_tensor_that_cannot_be_synced_unless_it_is_kept_local(build, words):
    with pytest.raises(ConfigurationError, match=f"'weight' {words}"):
        TorchAdapter(build())
    assert roles(TorchAdapter(build(), keep_local="weight")) == {}


def test_the_adapter_changes_nothing_if_one_shape_is_wrong():
    model = nn.Linear(2, 2)
    before, ones = copy.deepcopy(model), TensorBytes.from_numpy(np.ones(2, np.float32))
    with pytest.raises(ConfigurationError, match=r"'weight' has the shape \(2, 2\), not"):
        adapt(model).apply({"bias": ones, "weight": ones})
    assert torch.equal(model.bias, before.bias)


def test_the_adapter_wants_the_module_and_not_its_state_dict():
    with pytest.raises(ConfigurationError, match=r"takes a torch\.nn\.Module, not a OrderedD"):
        TorchAdapter(mlp().state_dict())


def test_the_plugin_declines_other_models_without_importing_torch():
    program = """
import sys
from gradientmail import plugins
assert plugins.factories("adapters")["torch"](object()) is None
assert "torch" in plugins.factories("backends") and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_copy_from_cuda_that_began_in_inference_mode_completes_outside_it(monkeypatch):
    """The mode is one thread's, and the background completes the copy."""

    class OnCuda(torch.Tensor):
        is_cuda = True

    event = SimpleNamespace(synchronize=lambda: None)
    stream = SimpleNamespace(record_event=lambda: event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    adapter = TorchAdapter(nn.Linear(1, 1))
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, **_: torch.zeros(shape, dtype=dtype))
    loss = torch.tensor(3.0).as_subclass(OnCuda)
    with torch.inference_mode():
        deferred = adapter.defer(loss)

    assert deferred() == 3
