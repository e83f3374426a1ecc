"""The device that ``make check-gpu`` checks."""

import os

import torch


def chosen_device():
    name = os.environ.get("CHECK_DEVICE", "cpu")
    if name != "gpu":
        return torch.device(name)
    if not torch.accelerator.is_available():
        raise RuntimeError(f"torch {torch.__version__} finds neither a CUDA nor an MPS device.")
    return torch.accelerator.current_accelerator()


def synchronize(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
