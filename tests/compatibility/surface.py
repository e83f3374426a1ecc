"""Lists the names that could be public, with their parameters, and pins those that are chosen.

``python surface.py gradientmail.Session.hurry`` pins that name, with its parameters and members.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path

PINNED = Path(__file__).with_name("public_names.txt")
# Modules without a list here offer their ``__all__``, or else all that they define.
MODULES = {
    "gradientmail": None,
    "gradientmail.adapters": None,
    "gradientmail.adapters.mapping": None,
    "gradientmail.adapters.mlx": None,
    "gradientmail.adapters.optimizers": None,
    "gradientmail.adapters.torch": None,
    "gradientmail.algorithms": None,
    "gradientmail.algorithms.diloco": None,
    "gradientmail.backends": ["Array", "Backend", "Namespace"],
    "gradientmail.clock": None,
    "gradientmail.codecs": ["BLOCK", "Codec", "Fields"],
    "gradientmail.codecs.base": ["expect", "spans"],
    "gradientmail.comparison": None,
    "gradientmail.data": None,
    "gradientmail.errors": None,
    "gradientmail.events": None,
    "gradientmail.inspection": None,
    "gradientmail.learner": None,
    "gradientmail.mailbox": None,
    "gradientmail.mailbox.folder": ["FolderMailbox"],
    "gradientmail.mailbox.memory": None,
    "gradientmail.mailbox.s3": None,
    "gradientmail.plugins": None,
    "gradientmail.preflight": None,
    "gradientmail.protocol": None,
    "gradientmail.serialization": None,
    "gradientmail.session": ["Session"],
    "gradientmail.steering": None,
    "gradientmail.testing": None,
    "gradientmail_mlx": None,
    "gradientmail_s3": None,
    "gradientmail_torch": None,
    "gradientmail_torch.huggingface": ["GradientMailCallback"],
    "gradientmail_torch.lightning": ["GradientMailCallback"],
}


def surface():
    """One line for each name and each parameter, so that an addition changes no other line."""
    lines, seen = set(), set()
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        defined = [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", "") == path and not name.startswith("_")
        ]
        for name in names or getattr(module, "__all__", defined):
            lines.add(f"{path}.{name}")
            if id(value := getattr(module, name)) not in seen and _ours(value):
                seen.add(id(value))
                lines.update(_described(f"{path}.{name}", value))
    return lines | set(_commands())


def _ours(value):
    return callable(value) and getattr(value, "__module__", "").startswith("gradientmail")


def _described(name, value):
    yield from _parameters(name, value)
    for owner in filter(_ours, getattr(value, "__mro__", ())):
        for member in vars(owner):
            if not member.startswith(("_", "test_")):
                yield f"{name}.{member}"
                if inspect.isroutine(getattr(value, member)):
                    yield from _parameters(f"{name}.{member}", getattr(value, member))


def _parameters(name, value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        place = position if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        plain = isinstance(each.default, str | int | float | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
        yield f"{name}({place}: {each.name}{default})"


def _commands():
    from typer.main import get_command

    from gradientmail.cli import app

    root = get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield (line := f"$ gradientmail {name}".strip())
        for parameter in command.params:
            yield from (f"{line} {flag}" for flag in parameter.opts if "--" in flag)


def exported():
    """The names in an ``__all__``, where they stand by choice."""
    return {
        f"{path}.{name}"
        for path, names in MODULES.items()
        for name in names or getattr(importlib.import_module(path), "__all__", ())
    }


if __name__ == "__main__":
    lines, found = set(PINNED.read_text().splitlines()), surface()
    for name in sys.argv[1:]:
        chosen = {line for line in found if re.match(rf"{re.escape(name)}($|[.( ])", line)}
        lines |= chosen or sys.exit(f"There is no {name}.")
    PINNED.write_text("\n".join(sorted(lines)) + "\n")
