"""Copies between a device and the host."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from gradientmail.serialization import Region
from gradientmail.testing.adapters import AdapterSuite
from gradientmail_torch import TorchAdapter
from support.devices import chosen_device


class TestTheAdapter(AdapterSuite):
    # Metal has no float64.
    float_dtypes = ("BF16", "F16", "F32")

    def build(self, arrays):
        model = nn.Module()
        for name, array in arrays.items():
            if array.dtype.kind == "i":
                model.register_buffer(name, torch.tensor(array))
            else:
                tensor = torch.tensor(array.astype(np.float32))
                setattr(model, name, nn.Parameter(tensor.to(getattr(torch, array.dtype.name))))
        return model.to(chosen_device())

    def values(self, model):
        on_host = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return {
            name: tensor.double().numpy().astype(str(tensor.dtype).removeprefix("torch."))
            for name, tensor in on_host.items()
        }

    def train(self, model):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(1)


def in_the_background(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def keep_busy(device):
    """Queue work that a GPU is still busy with long after this returns."""
    size = 64 if device.type == "cpu" else 4096
    square = torch.eye(size, device=device)
    for _ in range(30):
        square = square @ square


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_keep_their_place_among_the_work_of_a_busy_device(device, dtype):
    layer = nn.Linear(1024, 1024, bias=False, device=device, dtype=dtype)
    adapter = TorchAdapter(layer)
    rows = Region("weight", (256, 768))
    start = (torch.arange(1024) % 100).float()[:, None].expand(1024, 1024)
    with torch.no_grad():
        layer.weight.copy_(start.to(dtype))
    correction = np.empty(512 * 1024, np.float32)
    drafts = []
    for _ in range(5):
        keep_busy(device)
        correction[:] = 2
        adapter.write({rows: correction}, keep=1.0)
        # A node uses the array again at once, and the optimizer goes on at once.
        correction[:] = np.nan
        target = np.empty_like(correction)
        drafts.append((target, adapter.read({rows: target})))
        with torch.no_grad():
            layer.weight.add_(1)

    for turn, (target, complete) in enumerate(drafts):
        if complete:
            in_the_background(complete)
        np.testing.assert_array_equal(target, start[256:768].reshape(-1) + 3 * turn + 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_the_background_gets_a_loss_as_it_was_when_it_was_handed_over(device, dtype):
    keep_busy(device)
    loss = torch.full((), 3, device=device, dtype=dtype)
    deferred = TorchAdapter(nn.Linear(1, 1, device=device)).defer(loss)
    loss.zero_()

    assert in_the_background(deferred) == 3


def test_a_loss_that_can_no_longer_be_read_is_left_out(device):
    """That of a compiled CUDA graph, when a flush comes after the graph has run again."""

    class Overwritten(torch.Tensor):
        def detach(self):
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")

    loss = torch.ones((), device=device).as_subclass(Overwritten)

    assert np.isnan(TorchAdapter(nn.Linear(1, 1, device=device)).defer(loss)())
