"""What a preflight admits and refuses, among real models in real runs."""

import importlib
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch

import gradientmail as gm
import gradientmail_mlx
import gradientmail_torch
from gradientmail.preflight import Preflight, PreflightError

WIDTH, WORDS = 40, 11
TOKENS = np.random.default_rng(0).integers(WORDS, size=(4, 9))
BATCH = {"x": TOKENS[:, :-1], "y": TOKENS[:, 1:]}


def network(nn, activation="GELU"):
    layers = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(*layers, getattr(nn, activation)(), nn.Linear(WIDTH, WORDS))


def torch_loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["x"]).float().mT, batch["y"])


def mlx_loss(model, batch):
    return mlx.nn.losses.cross_entropy(model(batch["x"]).astype(mx.float32), batch["y"]).mean()


def in_torch(dtype="float32", activation="GELU", **rules):
    model = network(torch.nn, activation).to(getattr(torch, dtype))
    return gradientmail_torch.TorchAdapter(model, **rules), gradientmail_torch.gradients(torch_loss)


def in_mlx(dtype="float32", activation="GELU", **rules):
    model = network(mlx.nn, activation)
    model.set_dtype(getattr(mx, dtype))
    return gradientmail_mlx.MlxAdapter(model, **rules), gradientmail_mlx.gradients(mlx_loss)


def join(mailbox, model, evaluate, batch=None):
    gm.Session(model, mailbox=mailbox, preflight=Preflight(evaluate, batch)).close()


@pytest.fixture(scope="module", params=[(in_torch, "float32"), (in_mlx, "bfloat16")])
def run(request, tmp_path_factory):
    torch.manual_seed(0)
    mx.random.seed(0)
    build, dtype = request.param
    join(mailbox := tmp_path_factory.mktemp("run"), *build(dtype), BATCH)
    return mailbox


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("build", [in_torch, in_mlx])
def test_honest_nodes_of_either_framework_and_any_precision_are_admitted(run, build, dtype):
    join(run, *build(dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("build", [in_torch, in_mlx])
@pytest.mark.parametrize(
    "flaw", [{"activation": "ReLU"}, {"transpose": {"2.weight": (1, 0)}}], ids=["ReLU", "square"]
)
def test_a_changed_activation_and_a_transposed_square_weight_are_refused(run, build, dtype, flaw):
    with pytest.raises(PreflightError, match=r"the gradient of '2\.weight'"):
        join(run, *build(dtype, **flaw))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_changed_lora_alpha_is_refused_although_a_fresh_lora_changes_no_output(dtype, tmp_path):
    import peft

    def lora(alpha, dtype):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, lora_alpha=alpha, lora_dropout=0.5, target_modules=["2"])
        model = peft.get_peft_model(network(torch.nn).to(dtype), config)
        return model, gradientmail_torch.gradients(torch_loss)

    join(tmp_path, *lora(16, torch.float32), BATCH)
    join(tmp_path, *lora(16, dtype))
    with pytest.raises(PreflightError, match=r"(?s)(?=.*lora_A)(?=.*lora_B)"):
        join(tmp_path, *lora(32, dtype))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "preflight")
    return importlib.import_module("rl_losses")


def test_the_rl_losses_agree_across_frameworks_and_across_packing(example):
    report = example.port()
    assert report.passed and len(report.cases) == 12
    for name, case in report.cases.items():
        assert case.gradients["weight"].relative < 1e-5
        assert (case.loss == 0) is name.startswith("zero advantage")
        unpacked = report.cases[name.replace(", packed", ", unpacked")]
        assert case.loss == pytest.approx(unpacked.loss, abs=1e-6)
        assert (case.input == unpacked.input) is name.endswith("unpacked")


def test_reverse_kl_has_another_loss_always_and_another_gradient_when_stale(example):
    report = example.reverse_kl()
    errors = {name: case.gradients["weight"].relative for name, case in report.cases.items()}
    assert not report.passed
    assert all(case.loss_error.relative > 0.1 for case in report.cases.values())
    assert max(errors["on-policy, plain"], errors["on-policy, clipped"]) < 1e-5
    assert errors["stale, plain"] > errors["stale, clipped"] > 0.1


def test_the_rl_example_prints_both_tables_and_saves_both_reports(
    example, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("sys.argv", ["rl_losses.py", "--reports", str(tmp_path)])
    example.main()
    assert {path.name for path in tmp_path.iterdir()} == {"port.json", "kl.json"}
    printed = capsys.readouterr().out
    assert "torch: agrees" in printed and "sampling: differs" in printed
