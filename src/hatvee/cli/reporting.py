"""What all subcommands share: exit statuses, errors, progress, printing, and the checks of their output files."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from hatvee import compiling
from hatvee.errors import HatveeError
from hatvee.formats.picture import picture_format
from hatvee.formats.text import refusal

if TYPE_CHECKING:
    from rich.console import RenderableType

DONE = 0
NOT_CONVERGED = 1
BAD_INPUT = 2
INTERRUPTED = 130


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """End the command with a message and a documented status, in place of a traceback."""
    try:
        yield
    except (HatveeError, MemoryError, OSError) as error:
        click.echo(f"Error: {str(error) or 'there is not enough memory'}", err=True)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(INTERRUPTED)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that sets the live line, which only a terminal gets."""

    def say_once() -> None:
        compiling.listeners.remove(say_once)
        print("Compiling for this processor. Later runs reuse the code and start sooner.", file=sys.stderr)

    compiling.listeners.append(say_once)
    if not sys.stderr.isatty():
        yield lambda text: None
        return

    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("Reading") as status:
        yield lambda text: status.update(Text(text))


def print_rich(*parts: RenderableType) -> None:
    """Print Rich's tables and texts on standard output."""
    from rich.console import Console

    Console().print(*parts)


def check_destination(path: str) -> None:
    """Refuse, before the work, a name that could not be written after it."""
    if os.path.isdir(path or ".") or not os.path.isdir(os.path.dirname(path) or "."):
        raise refusal(path, None, "cannot be written: it must name a file in a folder that exists")


def check_picture(path: str, other_files: Iterable[str | None]) -> None:
    """Refuse a picture's name that could not be written, or that would replace one of the command's other files."""
    check_destination(path)
    picture_format(path)
    if os.path.realpath(path) in [os.path.realpath(other) for other in other_files if other]:
        raise refusal(path, None, "is one of the command's own files; the picture needs another name")
