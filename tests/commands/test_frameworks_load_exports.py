import pytest

import gradientmail as gm

torch = pytest.importorskip("torch")
load_file = pytest.importorskip("safetensors.torch").load_file


def network(dtype=torch.float32):
    model = torch.nn.ModuleDict(
        {
            "embed": torch.nn.Embedding(11, 6),
            "norm": torch.nn.BatchNorm1d(6),
            "head": torch.nn.Linear(6, 11),
        }
    )
    model.head.weight = model.embed.weight
    model.register_buffer("scratch", torch.ones(3), persistent=False)
    return model.to(dtype)


def exported(cli, model, folder):
    tokens, optimizer = torch.arange(11), torch.optim.SGD(model.parameters(), lr=0.1)
    algorithm = gm.DiLoCo(sync_every=2, fragments=2)
    with gm.Session(model, mailbox=folder / "run", algorithm=algorithm) as session:
        for _ in range(3):
            logits = model.head(model.norm(model.embed(tokens)))
            torch.nn.functional.cross_entropy(logits, tokens).backward()
            optimizer.step()
            session.step(samples=11)
    return cli("export", folder / "run", folder / "model.safetensors").out


def raw(model):
    state = model.state_dict().items()
    return {name: tensor.reshape(-1).view(torch.uint8).tolist() for name, tensor in state}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_loads_an_export_strictly_with_buffers_and_tied_names(cli, tmp_path, dtype):
    exported(cli, network(dtype), tmp_path)
    from_file, from_run = network(dtype), network(dtype)
    from_file.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)
    gm.load(from_run, tmp_path / "run")
    assert raw(from_file) == raw(from_run) and from_file.norm.num_batches_tracked == 3


def test_frozen_tensors_are_left_out_and_it_says_so(cli, tmp_path):
    model = network()
    model.embed.requires_grad_(False)
    assert "lacks the 1 frozen tensor" in exported(cli, model, tmp_path)
    missing = network().load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert sorted(missing.missing_keys) == ["embed.weight", "head.weight"]


def test_mlx_loads_an_export_strictly(cli, tmp_path):
    mx, nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    source = torch.nn.Linear(4, 3, dtype=torch.bfloat16)
    with gm.Session(source, mailbox=tmp_path / "run") as session:
        source.weight.data += 1
        session.step(samples=1)
    cli("export", tmp_path / "run", file := tmp_path / "model.safetensors")

    model = nn.Linear(4, 3).load_weights(str(file), strict=True)
    assert model.weight.dtype == mx.bfloat16
    assert (model.weight.tolist(), model.bias.tolist()) == (
        source.weight.tolist(),
        source.bias.tolist(),
    )
