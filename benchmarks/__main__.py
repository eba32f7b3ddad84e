"""Time hatvee beside its peers, check that the answers agree, and rewrite docs/speed.md.

HATVEE_DATA names the folder of public data sets. A table that lacks its data or its GPU is skipped.
"""

import argparse
import importlib
import os
import subprocess
import sys
import time

from benchmarks import page
from benchmarks.timing import ROOT, Skipped

SECTIONS = [
    "posegraphs",
    "robust",
    "problems",
    "online",
    "bundle",
    "parts",
    "constraints",
    "scaling",
    "groups",
    "single",
    "threads",
    "startup",
    "tensors",
    "gradients",
    "gpu",
    "rotations",
    "training",
    "uncertainty",
    "motion",
    "files",
    "export",
]
SMALL_MATRICES = {"rotations", "uncertainty"}  # on these, BLAS threads slow SciPy down many times over


def measure(section):
    for table in importlib.import_module(f"benchmarks.{section}").TABLES:
        print(f"\n{section}: {table.name}", flush=True)
        rows = []
        try:
            for row in table.rows():
                rows.append(row)
                print(page.line(table, row), flush=True)
        except Skipped as reason:
            print(f"Skipped: {reason}")
            continue
        print(page.summary(table, rows), flush=True)
        page.write_table(table, rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default all")
    sections = parser.parse_args().sections or SECTIONS
    if unknown := [name for name in sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")

    failed = []
    for section in sections:  # each in its own process, so that one's imports and thread pools leave the next alone
        start = time.perf_counter()
        code = f"from benchmarks.__main__ import measure; measure({section!r})"
        environment = os.environ | ({"OPENBLAS_NUM_THREADS": "1"} if section in SMALL_MATRICES else {})
        if subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment).returncode:
            failed.append(section)
        print(f"\n{section} {'FAILED after' if section in failed else 'took'} {time.perf_counter() - start:.0f} s")
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}. The page keeps its old figures for the tables that did not finish.")


if __name__ == "__main__":
    main()
