"""The ``gradientmail`` command. Each subcommand is a thin layer over a Python function."""

import logging
import sys

import typer

from gradientmail.cli.compare import compare
from gradientmail.cli.demo import demo
from gradientmail.cli.serve import serve
from gradientmail.errors import GradientMailError

app = typer.Typer(
    help="Train one model on machines that cannot reach each other.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (compare, demo, serve):
    app.command()(command)


def main() -> None:
    """Run the command line. An error that the user can act on becomes one line and status 1."""
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="gradientmail")
    except GradientMailError as error:
        line = " ".join(str(error).split())
        sys.exit("error: " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
