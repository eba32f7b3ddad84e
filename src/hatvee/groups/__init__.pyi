from . import series
from .group import Group
from .manifold import Array, Manifold, Side
from .product import Product
from .rn import Rn
from .se2 import SE2
from .se3 import SE3
from .se23 import SE23
from .sim3 import Sim3
from .so2 import SO2
from .so3 import SO3
from .son import SE, SO
from .sphere import Sphere

__all__ = [
    "SE",
    "SE2",
    "SE3",
    "SE23",
    "SO",
    "SO2",
    "SO3",
    "Array",
    "Group",
    "Manifold",
    "Product",
    "Rn",
    "Side",
    "Sim3",
    "Sphere",
    "series",
]
