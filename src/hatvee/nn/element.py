"""Elements that an optimiser trains, through a chart that follows them.

    X = base ⊕ (tangent - origin)

Only `tangent` is a parameter, and only the optimiser writes to it. After each step, X becomes the new `base`, and
`tangent` the new `origin`. So every gradient is taken at the centre of a chart, where none is singular. And the
parameter never jumps, so the optimiser's momentum, averages and copies of it stay valid.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, Literal, Self, TypeAlias
from weakref import WeakSet

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hatvee.errors import InputError
from hatvee.groups.access import formulas_of
from hatvee.groups.manifold import M, Manifold
from hatvee.groups.son import cayley, layout
from hatvee.groups.son.matrices import RotationN
from hatvee.runtime import libraries

Tensor: TypeAlias = torch.Tensor

_CHART_RADIUS = 1.0  # how far updates by hand may go from the base before it follows

_alive: WeakSet[Element[Any]] = WeakSet()


class Element(torch.nn.Module, Generic[M]):
    """A module whose parameters are elements of any group or sphere. Call it or index it to get them as they stand.

    It starts at `X0`, one element or a batch, with the same dtype and device. Each step of the optimiser is applied
    with plus, or with the cheaper Cayley transform if `retraction` is "cayley", which is for large SO(n).

    >>> import torch
    >>> poses = hv.nn.Element(SE3.identity(10))
    >>> target = SE3.random(10, rng=0)
    >>> optimiser = torch.optim.SGD(poses.parameters(), lr=0.1)
    >>> for _ in range(100):
    ...     optimiser.zero_grad()
    ...     (poses() - target).square().sum().backward()
    ...     optimiser.step()
    >>> poses[:3].shape, bool(poses().approx_equal(target, 1e-6).all())
    ((3,), True)
    """

    base: Tensor
    origin: Tensor

    def __init__(self, X0: M, retraction: Literal["exp", "cayley"] = "exp"):
        super().__init__()
        if not isinstance(X0, Manifold):
            raise InputError(f"nn.Element got {type(X0).__name__}; it needs elements, such as SE3.identity(100)")
        self.manifold = type(X0)
        self._uses_cayley = cayley.is_chosen(retraction, self.manifold)
        base = libraries.to_tensor(X0.params).detach().clone(memory_format=torch.contiguous_format)
        self.tangent = torch.nn.Parameter(base.new_zeros(*X0.shape, X0.dof))
        self.register_buffer("base", base)
        self.register_buffer("origin", torch.zeros_like(self.tangent))
        self._has_optimiser = False
        _follow_optimisers(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _follow_optimisers(self)

    def _apply(self, *args: Any, **options: Any) -> Self:
        """What `to`, `double` and their like call. With more digits, the base must lie nearer to the manifold."""
        dtype = self.base.dtype
        super()._apply(*args, **options)
        if self.base.dtype.itemsize > dtype.itemsize:
            self.base = formulas_of(self.manifold).normalised.call(self.base)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape."""
        return tuple(self.base.shape[:-1])

    def __len__(self) -> int:
        return len(self.manifold._of(self.base))

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> M:
        return self(index)

    def extra_repr(self) -> str:
        return f"{self.manifold}, shape={self.shape}, retraction={'cayley' if self._uses_cayley else 'exp'!r}"

    def forward(self, index: Any = ...) -> M:
        """The elements at this index of the batch, and by default all. Only those are computed."""
        if self._was_moved_far_by_hand():
            self._rebase()
        base = self.manifold._of(self.base)[index].params
        place = (*index, slice(None)) if isinstance(index, tuple) else (index, slice(None))
        offset = self.tangent[place] - self.origin[place]
        if issubclass(self.manifold, RotationN) and _has_values(offset) and not offset.any():
            return self.manifold._of(_AtBase.apply(self, base, offset))
        return self.manifold._of(self._moved(base.clone(), offset))  # autograd must not keep the buffer itself

    def _moved(self, base: Tensor, offset: Tensor, by_cayley: Callable[..., Manifold] = cayley.plus) -> Tensor:
        """The `params` of base ⊕ offset."""
        if self._uses_cayley:
            return _in_full_precision(lambda R, tau: by_cayley(self.manifold._of(R), tau).params, base, offset)
        return self.manifold._of(base).plus(offset).params

    @torch.no_grad()
    def _rebase(self) -> None:
        """Move the chart to where the elements now stand."""
        offset = self.tangent - self.origin
        moved = self._moved(self.base, offset, cayley.step)
        if self.shape:  # those of a batch that no gradient reaches keep their very numbers
            moved = torch.where(offset.any(-1, keepdim=True), moved, self.base)
        self.base.copy_(moved)
        self.origin.copy_(self.tangent)

    def _was_moved_far_by_hand(self) -> bool:
        """A loop that updates the parameter by itself calls no hook, so the next forward pass must notice."""
        if self._has_optimiser or not torch.is_grad_enabled() or not _has_values(self.tangent):
            return False
        distances = (self.tangent.detach() - self.origin).norm(dim=-1)
        return isinstance(self.tangent, torch.nn.Parameter) and bool((distances > _CHART_RADIUS).any())


class _AtBase(torch.autograd.Function):
    """R ⊕ δ at δ = 0, for a large rotation. There the value is R and the slope is R δ^, so no retraction has to run."""

    generate_vmap_rule = True

    @staticmethod
    def forward(element: Element[Any], base: Tensor, offset: Tensor) -> Tensor:
        return base.clone()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Element[Any], Tensor, Tensor], output: Tensor) -> None:
        context.element, _, offset = inputs
        context.save_for_backward(output, offset)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[None, None, Tensor]:
        element = context.element
        base, offset = context.saved_tensors
        if torch.is_grad_enabled():  # a second derivative may follow, and that does depend on the retraction
            moved = element._moved(base.detach(), offset)
            return None, None, torch.autograd.grad(moved, offset, cotangent, create_graph=True)[0]
        square = (element.manifold.matrix_size,) * 2
        return (
            None,
            None,
            _in_full_precision(_local_gradient, base.unflatten(-1, square), cotangent.unflatten(-1, square)),
        )


# PyTorch would work this out on every call.
_AtBase.forward.__signature__ = inspect.signature(_AtBase.forward)  # type: ignore[attr-defined]


def _local_gradient(R: Tensor, G: Tensor) -> Tensor:
    """The gradient of ⟨G, R δ^⟩ in δ."""
    return layout.vee_of_difference(R.mT @ G)


def _in_full_precision(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Work in float32 at least, whatever the tensors' dtype and autocast say, and round the result once."""
    dtype = tensors[0].dtype
    with libraries.full_precision(tensors[0]):
        return function(*(x.to(torch.promote_types(dtype, torch.float32)) for x in tensors)).to(dtype)


def _has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the numbers. It may not while a graph of any kind is being recorded."""
    from hatvee.runtime.libraries import pytorch  # not before it is needed, since `import torch` imports this file

    if torch.compiler.is_compiling() or tensor.is_meta or not pytorch.is_readable([tensor]):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


# Following the optimisers


def _follow_optimisers(element: Element[Any]) -> None:
    _alive.add(element)
    _register_hooks()


@cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimiser: Optimizer, *_: object) -> None:
    """Within a step the chart stays as it is, so that a line search sees one function of the parameter."""
    for element in _trained_by(optimiser):
        element._has_optimiser = True


def _after_step(optimiser: Optimizer, *_: object) -> None:
    for element in _trained_by(optimiser):
        element._rebase()


def _trained_by(optimiser: Optimizer) -> list[Element[Any]]:
    held = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
    return [element for element in _alive if id(element.tangent) in held and element.tangent.requires_grad]
