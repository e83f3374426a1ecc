"""Exports in MLX's names and layouts, from runs that either framework founded."""

import copy

import numpy as np
import pytest

pytest.importorskip("mlx_lm")
pytest.importorskip("peft")

import mlx.core as mx
import mlx_lm
import peft
import torch
from mlx import nn
from mlx.utils import tree_map
from mlx_lm.models import llama
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model
from safetensors.torch import load_file

import gradientmail as gm
from gradientmail import inspection
from gradientmail.adapters import adapt
from gradientmail.errors import ConfigurationError, MismatchError
from gradientmail_mlx import MlxAdapter
from support.exports import SIZES, TOKENS, join, language_model, logits, tokenizer, trained

# Three channels and kernels of three: every weight has the same shape in both layouts.
IMAGES = np.random.default_rng(0).standard_normal((2, 6, 6, 3), np.float32)
AS_PEFT = {
    "rename": {
        "*.lora_a": "*.lora_A.default.weight",
        "*.lora_b": "*.lora_B.default.weight",
        "*.linear.*": "*.base_layer.*",
        "*": "base_model.model.*",
    },
    "transpose": {"*.lora_*": (1, 0)},
}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def trained_in_mlx(model, run):
    with join(model, run) as session:
        moved = tree_map(
            lambda a: a + 0.1 * mx.random.normal(a.shape), model.trainable_parameters()
        )
        model.update(moved)
        session.step()
    return model


def cnn(layers):
    norm = layers.BatchNorm(3) if layers is nn else layers.BatchNorm2d(3)
    return layers.Sequential(layers.Conv2d(3, 3, 3), norm, layers.ConvTranspose2d(3, 3, 3))


def features(model):
    model.eval()
    if isinstance(model, nn.Module):
        return np.array(model(mx.array(IMAGES)))
    return model(torch.from_numpy(IMAGES).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach().numpy()


def mlx_llama():
    return llama.Model(llama.ModelArgs("llama", **SIZES, rms_norm_eps=1e-6))


def mlx_logits(model):
    return np.array(model(mx.array(TOKENS.numpy())))


def mlx_lora(base, scale=4.0, layers=2, dora=False, keys=("self_attn.q_proj",)):
    model = copy.deepcopy(base).freeze()
    linear_to_lora_layers(
        model, layers, {"rank": 2, "scale": scale, "dropout": 0, "keys": keys}, dora
    )
    return model


@pytest.mark.parametrize("founder", [nn, torch.nn], ids=["mlx", "torch"])
def test_convolutions_load_in_both_frameworks(cli, run, tmp_path, founder):
    model = (trained_in_mlx if founder is nn else trained)(cnn(founder), run)
    file = tmp_path / "model.safetensors"
    assert "not MLX's" in cli("export", run, file).out
    in_torch = cnn(torch.nn)
    in_torch.load_state_dict(load_file(file))
    np.testing.assert_allclose(features(in_torch), features(model), atol=1e-5)

    assert "not MLX's" not in cli("export", run, file, "--format", "mlx").out
    in_mlx = cnn(nn).load_weights(str(file))
    np.testing.assert_allclose(features(in_mlx), features(model), atol=1e-5)
    assert inspection.verify_file(file, against=run).receipt == inspection.verify(run).receipt


@pytest.mark.parametrize(
    "kind",
    ["Conv1d", "Conv3d", "ConvTranspose1d", "ConvTranspose3d", "Bilinear"],
)
def test_torch_infers_the_layout_that_the_mlx_adapter_uses(run, out, kind):
    trained(getattr(torch.nn, kind)(3, 3, 3), run)
    inspection.export(run, out, folder=True, format="mlx")
    exported = getattr(nn, kind)(3, 3, 3).load_weights(str(out / "model.safetensors"))
    gm.load(loaded := getattr(nn, kind)(3, 3, 3), run)
    assert mx.array_equal(exported.weight, loaded.weight)


def test_an_mlx_learner_that_joins_knows_better_than_torch(run, out):
    def with_a_list():
        module = nn.Module()
        module.net = [nn.Conv2d(3, 3, 3)]
        return module

    trained(torch.nn.ModuleDict({"net": torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3))}), run)
    join(model := with_a_list(), run).close()
    inspection.export(run, out, folder=True, format="mlx")
    loaded = with_a_list().load_weights(str(out / "model.safetensors"))
    np.testing.assert_array_equal(features(loaded.net[0]), features(model.net[0]))


def test_mlx_lm_loads_the_shards_of_a_run_that_it_founded(run, out, tmp_path):
    model = trained_in_mlx(mlx_llama(), run)
    tokenizer("to", "be").save_pretrained(tmp_path / "tokenizer")
    inspection.attach(run, tmp_path / "tokenizer")
    assert inspection.export(run, out, folder=True, shard_size=6000).format == "mlx"
    loaded, words = mlx_lm.load(str(out))
    np.testing.assert_array_equal(mlx_logits(loaded), mlx_logits(model))
    assert words.encode("be to") == [2, 1]


def test_mlx_lm_loads_the_folder_of_a_transformers_model_as_it_is(run, out):
    model = trained(language_model(), run)
    with pytest.raises(ConfigurationError, match="mlx-lm reads its usual folder"):
        inspection.export(run, out, folder=True, format="mlx")
    inspection.export(run, out, folder=True)
    np.testing.assert_allclose(mlx_logits(load_model(out)[0]), logits(model), atol=1e-4)


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_mlx_lm_loads_an_adapter_and_another_scale_is_refused(run, out, dora):
    base = mlx_llama()
    options = {"layers": 1, "dora": dora, "keys": ["mlp.up_proj", "model.embed_tokens"]}
    model = trained_in_mlx(mlx_lora(base, **options), run)
    with pytest.raises(MismatchError, match="scaled by 20 here, and by 4 in the run"):
        join(mlx_lora(base, scale=20.0, **options), run)
    inspection.export(run, out, folder=True)
    assert not np.allclose(mlx_logits(base), mlx_logits(model))
    np.testing.assert_array_equal(mlx_logits(load_adapters(base, out)), mlx_logits(model))


def test_a_run_of_peft_holds_mlx_lm_to_its_scale_and_exports_for_both(run, out):
    base, twin = language_model(tie_word_embeddings=True), mlx_llama()
    adapt(twin).apply(adapt(base).snapshot(list(adapt(base).schema().by_name())))
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj"])
    model = trained(peft.get_peft_model(base, config), run)
    with pytest.raises(MismatchError, match="scaled by 8 here, and by 4 in the run"):
        join(MlxAdapter(mlx_lora(twin, scale=8.0), **AS_PEFT), run)
    join(MlxAdapter(mlx_lora(twin), **AS_PEFT), run).close()

    inspection.export(run, out, folder=True, format="mlx")
    np.testing.assert_allclose(mlx_logits(load_adapters(twin, out)), logits(model), atol=1e-4)
    inspection.export(run, out)
    loaded = peft.PeftModel.from_pretrained(language_model(tie_word_embeddings=True), out)
    assert torch.equal(logits(loaded), logits(model))
