"""A model computes the same in both frameworks once they hold the same stored tensors."""

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("mlx.core")

import mlx.core as mx
import mlx.nn
import torch

from gradientmail.adapters import adapt
from gradientmail.serialization import Region

torch.set_num_threads(1)


def copy_weights(source, target):
    source, target = adapt(source), adapt(target)
    shared = source.schema().by_name().keys() & target.schema().by_name().keys()
    target.apply(source.snapshot(list(shared)))


def assert_same_on_channels(torch_model, mlx_model, shape):
    x = torch.randn(shape)
    found = np.array(mlx_model(mx.array(x.movedim(1, -1).numpy())))
    expected = torch_model(x).detach().movedim(1, -1).numpy()
    np.testing.assert_allclose(found, expected, atol=5e-3 if mx.metal.is_available() else 1e-5)


@pytest.fixture(params=["torch to MLX", "MLX to torch"])
def copy(request):
    forward = request.param == "torch to MLX"
    return lambda *models: copy_weights(*(models if forward else reversed(models)))


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("sizes", [(3, 3, 3), (2, 5, 3)], ids=["all axes alike", "all unlike"])
def test_convolutions_agree(copy, kind, rank, sizes):
    pair = [getattr(nn, f"{kind}{rank}d")(*sizes) for nn in (torch.nn, mlx.nn)]
    assert adapt(pair[0]).schema() == adapt(pair[1]).schema()
    copy(*pair)
    assert_same_on_channels(*pair, (2, sizes[0], *(4, 5, 6)[:rank]))


@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
def test_a_correction_to_some_rows_of_a_kernel_does_the_same_to_both(kind):
    pair = [getattr(nn, kind)(3, 3, 3) for nn in (torch.nn, mlx.nn)]
    copy_weights(*pair)
    for model in pair:
        adapt(model).write({Region("weight", (1, 3)): np.linspace(0, 1, 54, dtype="f")}, keep=1)
    assert_same_on_channels(*pair, (2, 3, 4, 5))


def test_bilinear_layers_agree(copy):
    pair = torch.nn.Bilinear(3, 3, 2), mlx.nn.Bilinear(3, 3, 2)
    copy(*pair)
    with mx.stream(mx.cpu):
        a, b = torch.randn(2, 4, 3)
        found = np.array(pair[1](mx.array(a.numpy()), mx.array(b.numpy())))
    np.testing.assert_allclose(found, pair[0](a, b).detach(), atol=1e-5)


def test_a_sequential_with_batchnorm_and_groups_agrees_in_evaluation(copy):
    pair = (
        torch.nn.Sequential(torch.nn.Conv2d(4, 6, 3, groups=2), torch.nn.BatchNorm2d(6)),
        mlx.nn.Sequential(mlx.nn.Conv2d(4, 6, 3, groups=2), mlx.nn.BatchNorm(6)),
    )
    pair[0](torch.randn(8, 4, 5, 5) + 3)
    pair[1](mx.random.normal((8, 5, 5, 4)) - 3)
    copy(*pair)
    for model in pair:
        model.eval()
    assert_same_on_channels(*pair, (2, 4, 5, 5))


@pytest.mark.parametrize("founder", ["torch", "MLX"])
def test_a_cnn_trains_in_both_at_once(run, torch_step, mlx_step, founder):
    torch_model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3), torch.nn.BatchNorm2d(3))
    mlx_model = mlx.nn.Sequential(mlx.nn.Conv2d(3, 3, 3), mlx.nn.BatchNorm(3))
    x = torch.randn(16, 3, 5, 5)
    last = mx.array(x.movedim(1, -1).numpy())

    def torch_loss(model):
        return (model(x) - x[:, :, :3, 2:]).square().mean()

    def mlx_loss(model):
        return (model(last) - last[:, :3, 2:]).square().mean()

    learners = [
        (torch_model, torch_step(torch_model, torch_loss, lr=0.02)),
        (mlx_model, mlx_step(mlx_model, mlx_loss, lr=0.02)),
    ]
    run.train(*(learners if founder == "torch" else reversed(learners)), rounds=12)
    torch_model.eval()
    mlx_model.eval()
    assert_same_on_channels(torch_model, mlx_model, x.shape)
    assert torch_loss(torch_model) < 0.5
