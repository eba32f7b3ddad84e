"""Decide from a file's own evidence whose it is, and bring TORO's and iSAM's records to g2o's terms.

TORO and iSAM share the tags EDGE2 and EDGE3. TORO ends them with the information, and iSAM with its square root.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hatvee.formats.graph_kinds import READINGS, XYZ_EULER, Kind, find_kind, kind_to_write
from hatvee.formats.graph_scanner import Table
from hatvee.formats.information import from_upper, to_g2o_units
from hatvee.formats.text import FilePath, refusal
from hatvee.weights import NEGLIGIBLE, clean_information, eigenvalues_exceed

FORMATS = ("g2o", "toro", "isam", "g2opy")

LARGEST_LOG_SCALE = 300  # the square of the scale is then still a float64
FROM_TORO_ORDER = [0, 1, 4, 2, 5, 3]  # xx xy yy θθ xθ yθ to xx xy xθ yy yθ θθ


def choose_readings(path: FilePath, tables: list[Table], format: str | None) -> None:
    """Give each table the reading of its tag that the format, or else the evidence, calls for."""
    if format in ("toro", "isam"):
        _check_format(path, tables, format)
        dialect = format
    else:
        dialect = _dialect_by_evidence(path, tables)
    for table in tables:
        if not table.kind.is_g2o:
            table.kind = find_kind(table.kind.tag, dialect) or table.kind


def _dialects(table: Table) -> set[str]:
    return {kind.dialect for kind in READINGS[table.kind.tag]}


def _check_format(path: FilePath, tables: list[Table], format: str) -> None:
    for table in tables:
        if table.kind.dof and format not in _dialects(table):
            cause = f"the format is given as {format}, which has no {table.kind.tag} record"
            raise refusal(path, table.lines[0], cause)


def _dialect_by_evidence(path: FilePath, tables: list[Table]) -> str:
    shared = [table for table in tables if {"toro", "isam"} <= _dialects(table)]
    others = [table for table in tables if not {"toro", "isam"} <= _dialects(table)]
    if any("isam" in _dialects(table) for table in others):
        return "gtsam" if any(map(_holds_variances, others)) else "isam"
    if others or not shared:  # iSAM's files have no vertices, and none of g2o's or TORO's own tags
        return "toro"

    as_toro = [_weights_as(path, table, "toro") for table in shared]
    if not all(map(_is_a_root, shared)):
        return "toro"
    if any(clean_information(W)[1].any() for W in as_toro):
        return "isam"
    for table, W in zip(shared, as_toro, strict=True):
        differs = (_weights_as(path, table, "isam") != W).any(axis=(1, 2))
        if differs.any():
            raise refusal(
                path,
                table.lines[differs.argmax()],
                f"{table.kind.tag} ends with the information in TORO's files and with its square root in iSAM's, and "
                "nothing shows whose this is; give --format toro or --format isam (format= in Python)",
            )
    return "toro"


def _weights_as(path: FilePath, table: Table, dialect: str) -> np.ndarray:
    return information_of(path, replace(table, kind=find_kind(table.kind.tag, dialect) or table.kind))


def _is_a_root(table: Table) -> bool:
    """Whether the weights can be iSAM's: a Cholesky factor, whose diagonal is positive."""
    rows, columns = np.triu_indices(table.kind.dof)
    return bool((table.weights[:, rows == columns] > 0).all())


def _holds_variances(table: Table) -> bool:
    """Whether iSAM's reading would give every heading a sigma of more than half a turn, which no odometry has."""
    if table.kind.role != "edge" or "gtsam" not in _dialects(table):
        return False
    heading = table.weights[:, -1]
    return bool(((heading > 0) & (heading < 1 / np.pi)).all())


def information_of(path: FilePath, table: Table) -> np.ndarray:
    """The matrices that a table's weights stand for, in the file's units. They may overflow to infinity."""
    kind = table.kind
    if kind.weights == "toro order":
        W = from_upper(table.weights[:, FROM_TORO_ORDER], kind.dof)
    else:
        W = from_upper(table.weights, kind.dof)

    if kind.weights == "root":
        R = np.triu(W)
        with np.errstate(over="ignore", invalid="ignore"):
            W = R.swapaxes(1, 2) @ R
    elif kind.weights == "covariance":
        singular = ~eigenvalues_exceed(W, NEGLIGIBLE)
        if singular.any():
            raise refusal(path, table.lines[singular.argmax()], "the covariance is not positive definite")
        W = np.linalg.inv(W)
        W = W / 2 + W.swapaxes(1, 2) / 2
    W[table.bare] = np.eye(kind.dof)
    return W


def in_g2o_terms(path: FilePath, table: Table, quaternions_from_rpy: Callable[[np.ndarray], np.ndarray]) -> Table:
    """The table with matrices of information and unit quaternions, as a kind that g2o has."""
    kind = table.kind
    result = replace(table, kind=_g2o_kind(kind))
    if kind.fields == XYZ_EULER:
        result.values = np.hstack([table.values[:, :3], quaternions_from_rpy(table.values[:, 3:])])
    else:
        _check_values(path, table)
    if not kind.dof:
        return result

    result.weights = information_of(path, table)
    if kind.is_g2o:
        return result
    if kind.dof == 6:
        result.from_radians = True
        with np.errstate(over="ignore"):
            result.weights = to_g2o_units(result.weights)
    overflowed = ~np.isfinite(result.weights).all(axis=(1, 2))
    if overflowed.any():
        raise refusal(path, table.lines[overflowed.argmax()], "the information overflows in g2o's units")
    if kind.weights == "toro order":
        _refuse_g2o_order(path, table, result.weights)
    return result


def _g2o_kind(kind: Kind) -> Kind:
    return kind if kind.is_g2o else kind_to_write(kind.space, kind.role) or kind


def _check_values(path: FilePath, table: Table) -> None:
    """Normalise the quaternions in place, and refuse a zero one or an impossible scale."""
    fields = table.kind.fields.split()
    if "qx" in fields:
        start = fields.index("qx")
        q = table.values[:, start : start + 4].T.copy()  # NumPy is slow along a short last axis
        largest = np.abs(q).max(axis=0)
        if not largest.all():
            raise refusal(path, table.lines[largest.argmin()], "the quaternion is zero, so it is no rotation")
        q /= np.where((largest < 0.25) | (largest > 2), largest, 1)  # so that squares stay in range
        norm = np.linalg.norm(q, axis=0)
        q /= np.where(np.abs(norm - 1) < 1e-15, 1, norm)  # what is unit reads back bit for bit
        table.values[:, start : start + 4] = q.T
    if "s" in fields:
        scales = table.values[:, fields.index("s")]
        if (scales <= 0).any():
            raise refusal(path, table.lines[scales.argmin()], f"the scale is {scales.min()}, and must be positive")
    if "σ" in fields:
        sizes = np.abs(table.values[:, fields.index("σ")])
        if (sizes > LARGEST_LOG_SCALE).any():
            cause = f"the logarithm of the scale must lie within ±{LARGEST_LOG_SCALE}"
            raise refusal(path, table.lines[sizes.argmax()], cause)


def _refuse_g2o_order(path: FilePath, table: Table, information: np.ndarray) -> None:
    """Some programs write TORO's tags with g2o's order of entries. Repairing those would hide the mistake."""
    indefinite = np.flatnonzero(clean_information(information)[1])
    fits_g2o = indefinite[eigenvalues_exceed(from_upper(table.weights[indefinite], 3), NEGLIGIBLE)]
    if len(fits_g2o):
        tag = table.kind.tag
        raise refusal(
            path,
            table.lines[fits_g2o[0]],
            f"the information of this {tag} is definite only in g2o's order (xx xy xθ yy yθ θθ), not in TORO's "
            f"(xx xy yy θθ xθ yθ); if g2o's is meant, rename {tag} to EDGE_SE2, and if it is iSAM's square root, "
            "give --format isam (format= in Python)",
        )
