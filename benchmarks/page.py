"""Rows as text: in the terminal, between the markers of docs/speed.md, and from there in the chart."""

import datetime
import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from benchmarks.timing import ROOT
from hatvee import threads

PAGE, CHART = ROOT / "docs/speed.md", ROOT / "docs/images/speed.png"
PACKAGES = "hatvee numpy scipy llvmlite gtsam g2opy numpy-quaternion jax jaxlie torch pypose pymanopt evo"
UNITS = {"s": {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}, "B": {"GB": 1e9, "MB": 1e6}}


def figure(number):
    """Three significant digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,.12g}"


def amount(number, unit):
    scales = UNITS[unit]
    name = next((name for name, scale in scales.items() if number >= scale), min(scales, key=scales.get))
    return f"{figure(number / scales[name])} {name}"


def cells(table, row):
    bound, target = "> " if row.capped else "", row.target or table.least
    verdict = "slower" if row.unit == "s" else "larger"
    flags = [verdict] if row.ratio < 1 and table.against == "Peer" else []
    flags += [f"misses {figure(target)}"] if row.ratio < target else []
    flags = ["undecided"] if flags and row.capped else flags
    ours, theirs = amount(row.ours, row.unit), bound + amount(row.theirs, row.unit)
    return row.work, ours, row.peer, theirs, bound + figure(row.ratio), ", ".join(flags), row.note


def line(table, row):
    return "  {:46} {:>9}  {:26} {:>9} {:>7}  {} {}".format(*cells(table, row)).rstrip()


def summary(table, rows):
    ratios = [row.ratio for row in rows]
    met = [row.ratio >= target for row in rows if (target := row.target or table.least)]
    text = f"Least ratio {figure(min(ratios))}." + (f" Rows on target: {sum(met)} of {len(met)}." if met else "")
    if table.mean:
        mean = geometric_mean(ratios)
        verdict = "meets" if mean >= table.mean else "**misses**"
        text = f"Geometric mean {figure(mean)}, which {verdict} the target of {table.mean:g}. {text}"
    return text


def processor():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def write_table(table, rows):
    lines = [
        ["Work", "hatvee", table.against, "Its figure", "Ratio", "Note"],
        ["---", "--:", "---", "--:", "--:", "---"],
    ]
    for row in rows:
        *figures, flags, note = cells(table, row)
        lines.append([*figures, "; ".join(filter(None, [flags and f"**{flags}**", note]))])
    width = 6 if any(entries[5] for entries in lines[2:]) else 5
    text = "\n".join(f"| {' | '.join(entries[:width])} |" for entries in lines)
    machine = table.setting() if table.setting else f"{processor()}, {threads.count()} threads"
    setting = f"{machine}, {datetime.date.today()}"
    replace(table.name, f"{text}\n\n{summary(table, rows)} <small>{setting}.</small>")
    if not table.setting:
        system = f"{platform.system()}, Python {platform.python_version()}"
        replace("setting", f"Last run: {setting}; {system}, {versions(PACKAGES)}.")


def versions(packages):
    return ", ".join(f"{name} {version(name)}" for name in packages.split())


def replace(name, text):
    start, end = f"<!-- {name} -->", "<!-- end -->"
    before, rest = PAGE.read_text("utf-8").split(start)
    PAGE.write_text(f"{before}{start}\n\n{text}\n\n{rest[rest.index(end) :]}", "utf-8")


def ratios_by_heading():
    """The ratios of each table of peers, read from the page so that the sections that were not run keep theirs."""
    found = {}
    for part in re.split(r"(?m)^#+ ", PAGE.read_text("utf-8")):
        rows = [text.strip("| ").split(" | ") for text in part.splitlines() if text.startswith("| ")]
        if rows and rows[0][:3] == ["Work", "hatvee", "Peer"]:
            found[part.splitlines()[0]] = [float(row[4].lstrip("> ").replace(",", "")) for row in rows[2:]]
    return found


def draw_chart():
    from matplotlib.figure import Figure

    if not (tables := ratios_by_heading()):
        return
    chart = Figure(figsize=(9, 1.1 + 0.29 * len(tables)), layout="constrained")
    axes = chart.subplots()
    for y, ratios in enumerate(tables.values()):
        colours = ["tab:red" if ratio < 1 else "tab:blue" for ratio in ratios]
        axes.scatter(ratios, [y] * len(ratios), s=24, c=colours, alpha=0.6, linewidths=0, zorder=2)
    means = [geometric_mean(ratios) for ratios in tables.values()]
    axes.scatter(means, range(len(means)), s=170, c="black", marker="|", zorder=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", ylim=(len(means) - 0.4, -0.6), xlabel="The peer's figure over hatvee's; red is a loss")
    axes.set_title("One dot for each row, and a bar at the geometric mean", fontsize=10)
    axes.set_yticks(range(len(means)), tables)
    axes.secondary_yaxis("right").set_yticks(range(len(means)), [f"{figure(mean)}×" for mean in means])
    axes.xaxis.set_major_formatter("{x:,.12g}×")
    axes.tick_params("x", labelsize=8)
    axes.grid(color="0.92")
    chart.savefig(CHART, dpi=120)
