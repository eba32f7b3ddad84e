"""The code in the README, the manual and the docstrings runs, and the manual builds."""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hatvee as hv

ROOT = Path(__file__).parent.parent
# A block of code, and the block of text straight after it that shows what it prints, if there is one.
BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(hv.__path__, "hatvee.")
    if not module.ispkg and ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {"__name__": __name__}
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), names)
        printed = capsys.readouterr().out
        if block[2] is not None:
            assert printed == block[2]


@pytest.mark.parametrize("module", MODULES)
def test_docstrings(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "hv": hv, "SO2": hv.SO2, "SO3": hv.SO3, "SE2": hv.SE2, "SE3": hv.SE3}
    module = importlib.import_module(module)
    result = doctest.testmod(module, extraglobs=names, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert result.attempted and not result.failed


def test_every_public_name_has_an_example_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    public = {name: getattr(hv, name) for name in hv.__all__}
    assert [name for name in public if not re.search(rf"hatvee\.{name}\b", reference)] == []
    defined = {name: value for name, value in public.items() if inspect.isclass(value) or inspect.isfunction(value)}
    assert [name for name, value in defined.items() if ">>>" not in (value.__doc__ or "")] == []
    members = {f"{name}.{key}": value for name, cls in defined.items() for key, value in inspect.getmembers(cls)}
    ours = {
        name: value
        for name, value in members.items()
        if "._" not in name and (isinstance(value, property) or "hatvee" in (getattr(value, "__module__", "") or ""))
    }
    assert [name for name, value in ours.items() if not inspect.getdoc(value)] == []


def test_the_manual_builds(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    assert "<math" in (tmp_path / "guide" / "index.html").read_text("utf-8")
    assert "<blockquote>" not in (tmp_path / "reference" / "index.html").read_text("utf-8")  # a misread `>>>`
