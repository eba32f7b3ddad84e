"""The command as a process: closed streams do not change its exit status, and a signal leaves nothing behind."""

from __future__ import annotations

import errno
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any, TextIO

NO_READER = errno.EPIPE, errno.EINVAL  # what writing to a closed pipe gives, on Unix and on Windows
ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


class _ForgivingStream:
    """A text stream that drops its output once nobody reads it, as after `| head`."""

    def __init__(self, stream: TextIO, holds_results: bool):
        self._stream = stream
        self._holds_results = holds_results

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def finish(self) -> None:
        """Drop what cannot be written. Python would try it again as it exits, and then replace the status."""
        try:
            self._stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._holds_results and error.errno not in NO_READER:
                raise


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """Let the command run to its own end, whatever has become of standard output and standard error."""
    with ExitStack() as stack:
        # Python gives None for a stream that was closed before the start.
        output = sys.stdout or stack.enter_context(open(os.devnull, "w"))
        errors = sys.stderr or stack.enter_context(open(os.devnull, "w"))
        if isinstance(output, io.TextIOWrapper):
            output.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
        for redirect, stream in (redirect_stdout, output), (redirect_stderr, errors):
            forgiving = _ForgivingStream(stream, holds_results=stream is output)
            stack.callback(forgiving.finish)
            stack.enter_context(redirect(forgiving))
        yield


@contextmanager
def signals_as_exits() -> Iterator[None]:
    """Make `kill` and a closed terminal unwind the stack, as Ctrl-C does, so that temporary files are removed."""

    def leave(number: int, frame: FrameType | None) -> None:
        sys.exit(128 + number)

    # Only the main thread may set a handler, and a signal that `nohup` has turned off stays off.
    in_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in ENDING_SIGNALS:
            if in_main_thread and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, leave)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
