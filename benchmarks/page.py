"""Rows as text: in the terminal, and at the markers of docs/speed.md."""

import datetime
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from benchmarks.timing import ROOT
from hatvee import __version__, threads

PAGE = ROOT / "docs/speed.md"
PACKAGES = "numpy scipy llvmlite gtsam g2opy numpy-quaternion jax jaxlie torch pypose pymanopt evo"
UNITS = {"s": {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}, "B": {"GB": 1e9, "MB": 1e6}}


def figure(number):
    """Three significant digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,.12g}"


def amount(number, unit):
    scales = UNITS[unit]
    name = next((name for name, scale in scales.items() if number >= scale), min(scales, key=scales.get))
    return f"{figure(number / scales[name])} {name}"


def ratio(row):
    return ("> " if row.capped else "") + figure(row.ratio)


def cells(row):
    theirs = ("> " if row.capped else "") + amount(row.theirs, row.unit)
    return [row.work, amount(row.ours, row.unit), row.peer, theirs, ratio(row)]


# The terminal shows every row, and whether it meets the project's target.


def line(table, row):
    target = row.target or table.least
    missed = ""
    if row.ratio < target:
        missed = "undecided" if row.capped else f"misses {figure(target)}"
    return "  {:46} {:>9}  {:26} {:>9} {:>7}  {} {}".format(*cells(row), missed, row.note).rstrip()


def summary(table, rows):
    ratios = [row.ratio for row in rows]
    mean = geometric_mean(ratios)
    text = f"Least ratio {figure(min(ratios))}, geometric mean {figure(mean)}"
    if table.mean:
        text += f", which {'meets' if mean >= table.mean else 'misses'} the target of {table.mean:g}"
    return text


# The page shows what helps a user to choose. It names a table in a comment: on a line of its own for all the rows, or
# in the first cell of a line of the overview.


def write_table(table, rows):
    """Put these figures where the page names this table, if it does."""
    page = PAGE.read_text("utf-8")
    marker = f"<!-- {table.name} -->"
    if marker not in page:
        return
    page = with_block(page, marker, whole_table(table, rows))
    page = re.sub(rf"(?m)^\| (.*{marker}) \|.*$", lambda found: overview_line(found[1], table, rows), page)
    if not table.setting:
        page = with_block(page, "<!-- setting -->", setting())
    PAGE.write_text(page, "utf-8")


def with_block(page, marker, text):
    return re.sub(rf"(?ms)^{marker}$.*?^<!-- end -->", lambda _: f"{marker}\n\n{text}\n\n<!-- end -->", page)


def markdown(entries):
    return f"| {' | '.join(entries)} |"


def whole_table(table, rows):
    header = [["Work", "hatvee", table.against, "Its figure", "Ratio"], ["---", "--:", "---", "--:", "--:"]]
    return "\n".join(map(markdown, header + [cells(row) for row in rows]))


def overview_line(title, table, rows):
    rows = sorted(rows, key=lambda row: row.ratio)
    peers = ", ".join(sorted({row.peer.split()[0].rstrip(",") for row in rows}))
    if table.setting:
        peers += f" <small>({table.setting()})</small>"
    least = ratio(rows[0])
    most = ratio(rows[-1])
    span = least if least == most else f"{least} to {most}"
    losses = "; ".join(f"{row.work} ({ratio(row)})" for row in rows if row.ratio < 1 and not row.capped)
    return markdown([title, peers, span, losses])


def setting():
    machine = f"{processor()}, {threads.count()} threads, {datetime.date.today()}"
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"<small>{machine}; {system}, hatvee {__version__}, {versions(PACKAGES)}.</small>"


def processor():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def versions(packages):
    return ", ".join(f"{name} {version(name)}" for name in packages.split())
