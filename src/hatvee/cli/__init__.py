"""The command `hatvee`. Results go to standard output, and progress and errors to standard error."""

from __future__ import annotations

import importlib
from typing import Any

import click

from hatvee.cli.process import forgiving_streams, signals_as_exits

SUBCOMMANDS = ["solve", "compare", "compile"]  # each is the function of that name, in the module of that name


class _Subcommands(click.Group):
    """Imports only the subcommand that runs, so that none waits for the layers of another."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return SUBCOMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in SUBCOMMANDS:
            return None
        return getattr(importlib.import_module(f"hatvee.cli.{name}"), name)

    def main(self, *args: Any, **options: Any) -> Any:
        with forgiving_streams(), signals_as_exits():
            return super().main(*args, **options)


@click.group(cls=_Subcommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hatvee")
def main() -> None:
    """Optimise pose graphs, and compare trajectories."""
