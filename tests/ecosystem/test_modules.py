"""`nn.Element` under PyTorch's optimisers, and elements in its modules, loaders, checkpoints and exports."""

import copy
import io
import pickle
import subprocess
import sys
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm
from torch import optim
from torch.utils.data import DataLoader

import hatvee as hv
from hatvee import SE3, SO, SO3
from hatvee.nn import Element

State = hv.Product(rotation=SO3, bias=hv.Rn(2))
KINDS = [(SE3, "exp"), (SO(6), "exp"), (SO(6), "cayley")]
OPTIMISERS = {
    "momentum": (lambda p: optim.SGD(p, lr=0.05, momentum=0.7, nesterov=True), 80),
    "Adam": (lambda p: optim.Adam(p, lr=0.1, betas=(0.8, 0.999)), 200),
    "L-BFGS": (lambda p: optim.LBFGS(p, max_iter=5, line_search_fn="strong_wolfe"), 10),
}


def numbers(X):
    return X.params.detach().numpy()


def distance(X, Y):
    """The squared chordal distance, which needs no Log."""
    return (X.as_matrix() - torch.as_tensor(Y.as_matrix())).square().sum()


def train(optimiser, loss, steps):
    def closure():
        optimiser.zero_grad()
        value = loss()
        value.backward()
        return value

    for _ in range(steps):
        optimiser.step(closure)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.parametrize(("G", "retraction"), [*KINDS, (SO3, "cayley")])
def test_optimisers_reach_a_half_turn(G, retraction, name, rng):
    start = G.random(2, rng)
    target = start + np.pi * np.eye(G.dof)[-1]
    poses = Element(start + 0.2 * rng.normal(size=G.dof), retraction)
    make, steps = OPTIMISERS[name]
    train(make(poses.parameters()), lambda: distance(poses(), target), steps)
    assert_allclose(poses().as_matrix().detach(), target.as_matrix(), atol=1e-4)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("G", "retraction"), [*KINDS, (State, "exp"), (hv.Sphere(3), "exp")])
def test_a_target_is_followed_through_many_turns(G, retraction, by_hand, rng):
    target = G.random(rng=rng)
    pose = Element(target, retraction)
    optimiser = optim.SGD(pose.parameters(), lr=0.4)
    for turn in range(4):
        step = rng.normal(size=G.dof)
        for _ in range(15):
            target = target + 0.45 * step / np.linalg.norm(step)
            for _ in range(2):
                pose.zero_grad()
                (pose() - target).square().sum().backward()
                if by_hand:
                    pose.tangent.data -= 0.4 * pose.tangent.grad
                else:
                    optimiser.step()
            assert pose().approx_equal(target, 0.3 if by_hand else 0.05), turn


@pytest.mark.parametrize("size", [1e-7, 1e-4, 1e-3, 0.3])
@pytest.mark.parametrize("retraction", ["exp", "cayley"])
def test_a_step_is_the_retraction_of_the_gradient(retraction, size, rng):
    G = SO(6)
    X = G.random(3, rng)
    M = rng.normal(size=(6, 6))
    rotations = Element(X, retraction)
    train(optim.SGD(rotations.parameters(), lr=size), lambda: (rotations().as_matrix() * torch.tensor(M)).sum(), 1)
    A = G.hat(-size * hv.jacobian(lambda R: np.sum(R.as_matrix() * M))(X))
    turn = expm(A) if retraction == "exp" else (np.eye(6) + A / 2) @ np.linalg.inv(np.eye(6) - A / 2)
    assert_allclose(rotations().as_matrix().detach(), X.as_matrix() @ turn, rtol=0, atol=1e-14)


@pytest.mark.parametrize("retraction", ["exp", "cayley"])
def test_second_derivatives_see_the_retraction(retraction, rng):
    rotation = Element(SO(5).identity(), retraction)
    M, v = rng.normal(size=(5, 5)), rng.normal(size=10)
    loss = (rotation().as_matrix() * torch.tensor(M)).sum()
    (gradient,) = torch.autograd.grad(loss, rotation.tangent, create_graph=True)
    (product,) = torch.autograd.grad(gradient @ torch.tensor(v), rotation.tangent)
    generators, V = SO(5).generators(), SO(5).hat(v)
    assert_allclose(product, np.sum((generators @ V + V @ generators) * M, (1, 2)) / 2, atol=1e-13)


def test_float32_rotations_do_not_drift(rng):
    rotation = Element(SO(16).random(rng=rng), "cayley").float()
    optimiser = optim.SGD(rotation.parameters(), lr=0.03)
    rotation.tangent.grad = torch.tensor(rng.normal(size=120), dtype=torch.float32)  # the same rounding at each step
    for _ in range(1500):
        optimiser.step()
    R = numbers(rotation()).reshape(16, 16).astype(float)
    assert_allclose(R.T @ R, np.eye(16), atol=3e-5)


@pytest.mark.parametrize(("G", "retraction"), KINDS)
def test_several_passes_add_their_gradients(G, retraction, rng):
    X, target = G.random((2, 4), rng)
    whole, parts = Element(X, retraction), Element(X, retraction)
    train(optim.Adam(whole.parameters(), lr=0.1), lambda: distance(whole(), target), 3)
    optimiser = optim.Adam(parts.parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        losses = [distance(parts[index], target[index]) for index in (0, slice(1, 2), [2, 3])]
        for loss in losses:
            loss.backward()
        optimiser.step()
    assert_allclose(numbers(parts()), numbers(whole()), atol=1e-12)


@pytest.mark.parametrize(("G", "retraction"), KINDS)
def test_what_was_read_or_left_alone_does_not_change(G, retraction, rng):
    poses = Element(G.random(3, rng), retraction).float()
    before = poses().detach()
    kept = numbers(before).copy()
    train(optim.Adam(poses.parameters()), lambda: distance(poses[torch.tensor([0])], G.identity()), 20)
    assert_array_equal(numbers(before), kept)
    assert_array_equal((numbers(poses()) == kept).all(1), [False, True, True])


def test_weight_decay_leads_back_to_the_start(rng):
    X = SE3.random(rng=rng)
    target = X + np.full(6, 0.3)
    pose = Element(X)
    train(optim.SGD(pose.parameters(), lr=0.1, weight_decay=2.0), lambda: (pose() - target).square().sum(), 60)
    assert_allclose((pose() - X).detach(), np.full(6, 0.15), atol=1e-2)


def test_an_average_of_the_parameters_averages_the_poses(rng):
    X = SO3.random(rng=rng)
    rotation = Element(X)
    average = optim.swa_utils.AveragedModel(rotation)
    optimiser = optim.SGD(rotation.parameters(), lr=0.1)
    rotation.tangent.grad = -torch.ones(3, dtype=torch.float64)
    for _ in range(9):
        optimiser.step()
        average.update_parameters(rotation)
    with torch.no_grad():
        assert_allclose(average() - X, np.full(3, 0.5), atol=1e-6)


@pytest.mark.parametrize("name", ["momentum", "Adam", "L-BFGS"])
@pytest.mark.parametrize(("G", "retraction"), KINDS)
def test_a_checkpoint_resumes_exactly(G, retraction, name, rng):
    target = G.random(3, rng).astype(np.float32)
    first, second = (Element(G.random(3, rng), retraction).float() for _ in range(2))
    optimisers = [OPTIMISERS[name][0](poses.parameters()) for poses in (first, second)]
    train(optimisers[0], lambda: distance(first(), target), 2)
    model, optimiser = saved_and_loaded([first.state_dict(), optimisers[0].state_dict()])
    second.load_state_dict(model)
    optimisers[1].load_state_dict(optimiser)
    third = copy.deepcopy(first)
    optimisers.append(OPTIMISERS[name][0](third.parameters()))
    optimisers[2].load_state_dict(copy.deepcopy(optimiser))
    for poses, each in zip((first, second, third), optimisers, strict=True):
        train(each, lambda poses=poses: distance(poses(), target), 3)
        assert_array_equal(numbers(poses()), numbers(first()))


@pytest.mark.parametrize(("G", "retraction"), KINDS)
def test_a_module_changes_dtype_and_device(G, retraction, rng):
    X = G.random((2, 3), rng)
    poses = Element(X, retraction)
    assert (len(poses), poses.shape, poses[1, :2].shape, poses().dtype) == (2, (2, 3), (2,), torch.float64)
    R = poses.float().double()().as_matrix().detach()[..., : G.point_size, : G.point_size]
    assert_allclose(R.mT @ R - torch.eye(G.point_size), 0, atol=1e-13)
    with torch.autocast("cpu", torch.bfloat16):
        train(optim.SGD(poses.float().parameters(), lr=1e-7), lambda: distance(poses(), G.identity()), 1)
        assert_allclose(numbers(poses()), X.params, atol=1e-5)
    train(optim.SGD(poses.bfloat16().parameters(), lr=1e-7), lambda: distance(poses(), G.identity()), 1)
    assert_allclose(poses().params.detach().float(), X.params, atol=0.02)
    assert poses.to("meta")().device == torch.device("meta")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.eye(3),), "got Tensor; it needs elements"),
        ((SO3.identity(), "qr"), "'qr'; it must be 'exp' or 'cayley'"),
        ((SE3.identity(), "cayley"), r"got SE3; it is for SO\(n\) only"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(hv.InputError, match=message):
        Element(*arguments)


# Plain elements


def test_to_detach_and_device(rng):
    X = SE3.random(4, rng)
    assert X.device == "cpu" and X.detach().approx_equal(X).all()
    single = X.to(torch.float32)
    assert (single.dtype, single.to("meta").device) == (torch.float32, torch.device("meta"))
    assert_allclose(single.to(torch.float64).rotation.params.norm(dim=-1), 1, atol=1e-15)

    tau = torch.ones(6, requires_grad=True)
    SE3.exp(tau).to(torch.float64).log().sum().backward()
    assert_allclose(tau.grad, 1, atol=1e-5)
    assert not SE3.exp(tau).detach().params.requires_grad
    assert not jax.grad(lambda tau: SO3.exp(tau).detach().log().sum())(jnp.ones(3)).any()

    with pytest.raises(hv.InputError, match="torch.int64"):
        X.to(torch.int64)
    with pytest.raises(hv.TraceError, match="outside"):
        hv.jacobian(lambda X: X.detach().log())(X)


def test_a_part_of_a_product_may_be_called_device():
    assert type(hv.Product(device=SE3, to=SO3).identity().device) is SE3


Pair = namedtuple("Pair", "left right")


class Rig(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = np.random.default_rng(seed)
        self.trained = Element(SE3.random(2, rng))
        self.mount = SE3.random(rng=rng)
        self.axes = SO(5).random(2, rng).to(torch.float32)
        self.cameras = {"stereo": Pair(*SO3.random(2, rng)), "names": ["a", "b"], "others": [State.random(rng=rng)]}

    def elements(self):
        return [self.trained(), self.mount, self.axes, *self.cameras["stereo"], *self.cameras["others"]]

    def forward(self, X, points):
        moved = self.trained() @ self.mount @ X
        return moved, moved.apply(points)


def test_elements_on_a_module_are_in_its_checkpoint():
    saved, loaded = torch.nn.Sequential(Rig(0)), torch.nn.Sequential(Rig(1))
    loaded.load_state_dict(saved_and_loaded(saved.state_dict()))
    for X, Y in zip(saved[0].elements(), loaded[0].elements(), strict=True):
        assert type(X) is type(Y) and type(X.params) is type(Y.params) and (X.params == Y.params).all()
    assert type(loaded[0].cameras["stereo"]) is Pair and loaded[0].cameras["names"] == ["a", "b"]


def test_a_checkpoint_that_does_not_fit_is_refused():
    state = Rig(0).state_dict()
    with pytest.raises(RuntimeError, match=r"mount has shape \(3,\); it must be SE3 params of shape \(7,\)"):
        Rig(1).load_state_dict(state | {"mount": torch.zeros(3)})
    del state["mount"]
    with pytest.raises(RuntimeError, match='Missing key.*"mount"'):
        Rig(1).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_stacks_elements(workers, rng):
    X = SE3.random(5, rng)
    samples = [{"arrays": x, "tensors": x.rotation.to(torch.float32)} for x in X]
    first, last = DataLoader(samples, batch_size=3, num_workers=workers)
    assert type(first["arrays"]) is SE3 and torch.equal(first["arrays"].params, torch.tensor(X.params[:3]))
    assert (last["tensors"].shape, last["tensors"].dtype) == ((2,), torch.float32)


def test_default_torch_load_takes_elements_and_nothing_else_of_ours(rng):
    X = SE3.random(3, rng)
    for element in X, X[0], X[:0], X.astype(np.float32), X.to("cpu"), State.random(2, rng), SO(5).identity(2):
        loaded, group = saved_and_loaded((element, type(element)))
        assert type(loaded) is group is type(element) and loaded.dtype == element.dtype
        assert_array_equal(loaded.params, element.params)
    with pytest.raises(hv.InputError, match="'Minimum'.*weights_only=False"):
        saved_and_loaded(hv.Minimum(0.0, 0.0, True, "", 0, None))


def test_a_pickle_cannot_pass_another_function_off_as_a_group():
    class Damaged:
        def __reduce__(self):
            return hv.storage.record("Manifold.type", 2, description=("Huber", 1.0))

    with pytest.raises(hv.InputError, match="Huber.*not known"):
        pickle.loads(pickle.dumps(Damaged()))


def test_a_new_process_loads_elements_after_importing_hatvee(tmp_path):
    torch.save(SO3.identity(2), tmp_path / "rotations.pt")
    code = "import sys, hatvee; assert 'torch' not in sys.modules; import torch; print(torch.load(sys.argv[1]).shape)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "rotations.pt"], text=True) == "(2,)\n"


class Turn(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rotation = Element(SO(6).random(rng=0), "cayley")

    def forward(self, x):
        return x @ self.rotation().as_matrix()


@pytest.mark.filterwarnings("ignore")
def test_export(rng):
    rig = Rig(0)
    example, other = ((SE3.random((count, 2), rng).to("cpu"), torch.tensor(rng.normal(size=3))) for count in (4, 7))
    file = io.BytesIO()
    torch.export.save(torch.export.export(rig, example, dynamic_shapes=([{0: torch.export.Dim.DYNAMIC}], None)), file)
    file.seek(0)
    moved, points = torch.export.load(file).module()(*other)
    assert type(moved) is SE3
    assert_allclose(points.detach(), rig(*other)[1].detach(), atol=1e-13)

    turn, x = Turn(), torch.tensor(rng.normal(size=(4, 6)))
    assert_allclose(torch.export.export(turn, (x,)).module()(x).detach(), turn(x).detach(), atol=1e-13)


@pytest.mark.filterwarnings("ignore")
def test_compile_and_func_give_the_same_gradient(rng):
    turn, x = Turn(), torch.tensor(rng.normal(size=(4, 6)))
    (expected,) = torch.autograd.grad(turn(x).sum(), turn.rotation.tangent)
    for transformed in torch.compile(turn, fullgraph=True, backend="aot_eager"), torch.vmap(turn):
        assert_allclose(torch.autograd.grad(transformed(x).sum(), turn.rotation.tangent)[0], expected, atol=1e-13)
    found = torch.func.grad(lambda p: torch.func.functional_call(turn, p, x).sum())(dict(turn.named_parameters()))
    assert_allclose(found["rotation.tangent"].detach(), expected, atol=1e-13)
