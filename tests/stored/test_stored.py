"""What users store opens whole, whichever release wrote it."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stored import samples

import hatvee as hv
from hatvee import storage
from hatvee.storage import old_paths

FOLDER = Path(__file__).parent
STORED = {path.stem: pickle.loads(path.read_bytes()) for path in sorted(FOLDER.glob("version*.pickle"))}
NAMES = [maker.__name__ for maker in samples.MAKERS]


def assert_same(found, expected, where=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for k, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{k}]")
    elif isinstance(expected, np.ndarray | float):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-10, err_msg=where)
        else:
            np.testing.assert_array_equal(found, expected, err_msg=where)
    else:
        assert found == expected, where


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("version", STORED)
def test_a_release_opens_whole_and_can_be_stored_again(version, name):
    data, expected = STORED[version][name]
    loaded = pickle.loads(data)
    assert_same(samples.seen(loaded), expected)
    assert_same(samples.seen(pickle.loads(pickle.dumps(loaded))), expected)
    assert_same(samples.seen(copy.deepcopy(loaded)), expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_new_pickle_names_nothing_that_could_move(name):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watcher(io.BytesIO(pickle.dumps(pickle.loads(STORED["version1"][name][0])))).load()
    assert {name for name in named if name.startswith("hatvee")} == {"hatvee.storage.load"}


@pytest.mark.parametrize("version", STORED)
def test_a_fresh_process_needs_nothing_but_pickle(version):
    code = "import pickle, sys; [pickle.loads(data) for data, _ in pickle.load(sys.stdin.buffer)]"
    given = [
        STORED[version][name] for name in reversed(NAMES)
    ]  # graphs first, so that the pickle itself imports hatvee
    path = os.pathsep.join([str(FOLDER.parent), *sys.path])
    subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(given), env=os.environ | {"PYTHONPATH": path}, check=True
    )


def test_old_results_still_serve_as_starts_and_old_graphs_grow():
    planar, *_, result, _, _, _ = pickle.loads(STORED["version1"]["graphs"][0])
    planar.add_edges(4, 5, hv.SE2.from_xyangle([1, 0, 0]), sigma=0.1)
    grown = planar.solve(initial=result)
    assert grown.cost == pytest.approx(result.cost) and grown[5].approx_equal(grown[4] + [1, 0, 0], 1e-4)


@pytest.mark.parametrize(("kind", "version"), [("Gaussian", 99), ("Hologram", 2)])
def test_a_pickle_from_a_later_release_is_named(kind, version):
    class Later:
        def __reduce__(self):
            return storage.record(kind, version)

    with pytest.raises(hv.InputError, match=f"{kind}.*upgrade hatvee"):
        pickle.loads(pickle.dumps(Later()))


def test_an_old_path_resolves_after_its_module_is_gone(monkeypatch):
    monkeypatch.setitem(old_paths._OLD_NAMES, "hatvee.groups.gone", ["SE3"])
    assert pickle.loads(b"chatvee.groups.gone\nSE3\n.") is hv.SE3
    assert not hasattr(sys.modules.pop("hatvee.groups.gone"), "SE2")
