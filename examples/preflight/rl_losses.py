"""Check an MLX port of two RL losses against torch, and then a loss that only looks equivalent."""

import argparse
import functools
import itertools
from pathlib import Path

import policy_mlx
import policy_torch
from rollouts import rollouts

import gradientmail_mlx
import gradientmail_torch
from gradientmail.preflight import Case, Preflight, Report, check, record

AGES = {"on-policy": False, "stale": True}
LAYOUTS = {"unpacked": False, "packed": True}
# The loss, and whether all rewards are equal.
ADVANTAGES = {
    "GRPO": ("grpo", False),
    "distillation": ("distillation", False),
    "zero advantage": ("grpo", True),
}


def cases(losses, gradients) -> dict[str, Case]:
    found = {}
    for advantage, age, layout in itertools.product(ADVANTAGES, AGES, LAYOUTS):
        loss, equal = ADVANTAGES[advantage]
        batch = rollouts(stale=AGES[age], packed=LAYOUTS[layout], equal_rewards=equal)
        found[f"{advantage}, {age}, {layout}"] = Case(gradients(getattr(losses, loss)), batch)
    return found


def port(path: Path | None = None) -> Report:
    """The same losses in both frameworks."""
    original = Preflight(cases(policy_torch, gradientmail_torch.gradients))
    ported = Preflight(cases(policy_mlx, gradientmail_mlx.gradients), report=path)
    return check(policy_mlx.policy(), ported, record(policy_torch.policy(), original))


def reverse_kl(path: Path | None = None) -> Report:
    """The sampled reverse KL, against importance sampling with distillation advantages."""
    original, other = {}, {}
    for age, (weights, clip) in itertools.product(AGES, {"plain": None, "clipped": 2.0}.items()):
        name, batch = f"{age}, {weights}", rollouts(stale=AGES[age], packed=False)
        original[name] = Case(gradientmail_torch.gradients(policy_torch.distillation), batch)
        loss = functools.partial(policy_torch.reverse_kl, clip=clip)
        other[name] = Case(gradientmail_torch.gradients(loss))
    model = policy_torch.policy()
    reference = record(model, Preflight(original, revision="importance sampling"))
    return check(model, Preflight(other, revision="reverse KL", report=path), reference)


def show(title: str, report: Report) -> None:
    print(f"\n{title}: {'agrees' if report.passed else 'differs'}")
    print(f"{'case':38}{'reference loss':>15}{'loss':>10}{'gradient error':>16}")
    for name, case in report.cases.items():
        error = case.gradients["weight"].relative
        print(f"{name:38}{case.reference_loss:15.5f}{case.loss:10.5f}{error:16.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reports", type=Path, help="a folder for the JSON reports")
    folder = parser.parse_args().reports
    show("MLX against torch", port(folder and folder / "port.json"))
    show("Reverse KL against importance sampling", reverse_kl(folder and folder / "kl.json"))


if __name__ == "__main__":
    main()
