"""The command `hatvee` as a process of its own. `python -m hatvee` is the same."""

import atexit
import gc
import os


def run() -> None:
    """Run the command, and spend as little as possible on starting and ending, which are much of a short run."""
    # Imports make many objects and no garbage, so searching them is wasted.
    gc.set_threshold(200_000)
    # No subcommand has large work for BLAS, whose idle threads spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Leave without freeing each object. The exit handlers that libraries register later still run first.
    status = 1  # that of an exception which nothing catches
    atexit.register(lambda: os._exit(status))

    from hatvee.cli import main

    try:
        main(prog_name="hatvee")
    except SystemExit as end:
        status = int(end.code or 0)


if __name__ == "__main__":
    run()
