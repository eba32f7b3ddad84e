"""The source keeps to the layers of docs/architecture.md: no import runs upward or in a circle."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import hatvee

SOURCE = Path(hatvee.__file__).parent
DOCS = Path(__file__).parent.parent / "docs"


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}


def layer(module):
    """The package or single file, directly under hatvee, that holds the module."""
    return module.removeprefix("hatvee.").split(".")[0]


def imported_by(module):
    """Every module of ours that it imports: at its top, in a function, or only for its annotations."""
    found = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import, which this test cannot follow"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in MODULES else node.module)
    return found & MODULES.keys()


def test_imports_point_down():
    page = (DOCS / "architecture.md").read_text("utf-8")
    table = page[page.index("| In `src/hatvee`") :].split("\n\n")[0]
    listed = [name for row in table.splitlines() for name in re.findall(r"`(\w+)(?:/|\.py)`", row.split("|")[1])]
    depth = {name: position for position, name in enumerate(["hatvee", *listed])}
    assert {layer(module) for module in MODULES} == set(depth)
    upward = [
        (module, other)
        for module in MODULES
        for other in imported_by(module)
        if depth[layer(other)] < depth[layer(module)]
    ]
    assert upward == []


def test_no_imports_run_in_a_circle():
    imports = {module: imported_by(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(MODULES)


def underscored_names(tree):
    """The underscored names that a module defines, and those that it takes from an object or a module."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            on_self = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if on_self and isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used |= {alias.name for alias in node.names}
    return [{name for name in names if re.match(r"_[^_]", name)} for names in (defined, used)]


def test_no_package_uses_the_underscored_names_of_another():
    hooks = set(re.findall(r"\b_[a-z]\w+", (DOCS / "own-group.md").read_text("utf-8")))
    names = {module: underscored_names(tree) for module, tree in MODULES.items()}
    owners = defaultdict(set)
    for module, (defined, _) in names.items():
        for name in defined:
            owners[name].add(layer(module))
    borrowed = [
        (module, name)
        for module, (_, used) in names.items()
        for name in sorted(used - hooks)
        if owners[name] and layer(module) not in owners[name]
    ]
    assert borrowed == []
