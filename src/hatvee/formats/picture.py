"""Saving a Matplotlib figure."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from hatvee.formats.atomic import atomic_write
from hatvee.formats.text import FilePath, refusal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = "png", "svg", "pdf", "eps", "jpg", "jpeg", "tif", "tiff", "webp"  # those that need no other program


def picture_format(path: FilePath) -> str:
    """The format that a picture's name asks for."""
    kind = os.path.splitext(path)[1][1:].lower() or "png"
    if kind not in FORMATS:
        raise refusal(path, None, f"a picture's name must end in one of {', '.join(FORMATS)}")
    return kind


def write_picture(path: FilePath, figure: Figure) -> None:
    kind = picture_format(path)
    with atomic_write(path) as stream:
        figure.savefig(stream, format=kind, dpi=130)
