"""Read g2o and TORO pose graphs."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.graph import ATTACHED_TAGS, KINDS, OFFSET_TAG, GraphFile, Kept, Kind, Notes, Records, distinct
from hatvee.formats.graph_checks import check_dimension, check_ids, once_each
from hatvee.formats.information import (
    NEGLIGIBLE,
    clean_information,
    diagonal_blocks,
    eigenvalues_exceed,
    from_upper,
    to_g2o_units,
    to_upper,
)
from hatvee.formats.text import FilePath, Lines, counted, inert, is_number, read_lines, refusal
from hatvee.formats.writing import format_rows

FROM_TORO_ORDER = [0, 1, 4, 2, 5, 3]  # xx xy yy θθ xθ yθ to xx xy xθ yy yθ θθ


def read_graph(
    path: FilePath,
    *,
    quaternions_from_rpy: Callable[[np.ndarray], np.ndarray],
    ignore: str | Collection[str] = (),
    repair: bool = False,
    blocks_only: bool = False,
) -> GraphFile:
    """Read and check a g2o or TORO file. TORO's records arrive as their g2o equivalents.

    `quaternions_from_rpy` takes `(n, 3)` roll, pitch and yaw, with R = Rz Ry Rx, to `(n, 4)` quaternions
    x y z w. It is called only for VERTEX3 and EDGE3.

    `ignore` names tags to leave out. Their lines are kept for writing, and are not counted among the edges.

    Information comes back positive semidefinite (see `clean_information`), or the file is refused. `repair`
    first drops the translation-rotation terms of indefinite matrices. `blocks_only` is for an objective that
    never reads those terms: they are returned unchecked, and only the two diagonal blocks are semidefinite.

    >>> read_graph("missing.g2o", quaternions_from_rpy=lambda a: SO3.from_euler("xyz", a).as_quat())
    Traceback (most recent call last):
    hatvee.errors.InputError: missing.g2o: cannot be read: No such file or directory
    """
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if vertices := sorted(tag for tag in ignored & KINDS.keys() if tag.startswith("VERTEX")):
        raise InputError(f"{vertices[0]} cannot be ignored, since the solved vertices are written in its place")
    reader = _Reader(path, quaternions_from_rpy, ignored, repair, blocks_only)
    for lines in read_lines(path):
        reader.read_block(lines)
    return reader.finish()


class _Piece(NamedTuple):
    """The records of one tag in one block of the file. Information stays a triangle, to save memory."""

    ids: np.ndarray
    values: np.ndarray
    upper: np.ndarray
    lines: np.ndarray


@dataclass
class _Reader:
    """Gathers records block by block, then joins them and checks them against each other."""

    path: FilePath
    quaternions_from_rpy: Callable[[np.ndarray], np.ndarray]
    ignore: set[str]
    repair: bool
    blocks_only: bool
    notes: Notes = field(default_factory=Notes)
    pieces: dict[str, list[_Piece]] = field(default_factory=lambda: defaultdict(list))
    source: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    toro_tags: set[str] = field(default_factory=set)  # g2o tags that some TORO record was read as
    fixed: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, np.uint64)])
    fix_lines: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, np.int64)])
    kept: dict[str, list[tuple[int, str]]] = field(default_factory=lambda: defaultdict(list))
    indefinite_lines: list[np.ndarray] = field(default_factory=list)
    repairable: bool = True

    def read_block(self, lines: Lines) -> None:
        lines, comments = lines.without_comments()
        self.kept["last"] += comments
        tags, code_of_line = _tags(lines)
        read = [(tag in KINDS or tag == "FIX") and tag not in self.ignore for tag in tags]
        if not all(read):
            self._keep(lines[np.logical_not(read)[code_of_line]].not_blank())
        for code, tag in compress(enumerate(tags), read):
            own = lines[code_of_line == code] if len(tags) > 1 else lines
            if tag == "FIX":
                self._read_fix(own)
            else:
                self._read_records(tag, own)

    def _keep(self, lines: Lines) -> None:
        """Keep the lines that are ignored or constrain nothing, and refuse any other."""
        for number, line in zip(lines.numbers.tolist(), lines.text, strict=True):
            tag = line.split(None, 1)[0]
            if tag in ATTACHED_TAGS:
                place = "attached"
            elif tag.startswith("PARAMS_"):
                place = "first"
            elif tag in self.ignore:
                place = "last"
            else:
                raise refusal(self.path, number, _unknown(tag))
            self.kept[place].append((number, line))
            if tag in self.ignore:
                self.notes.ignored[tag] = self.notes.ignored.get(tag, 0) + 1

    def _read_fix(self, lines: Lines) -> None:
        fields = lines.fields(skip=1)
        if (bare := ~np.isin(lines.numbers, fields.numbers)).any():
            raise lines.refusal(bare.argmax(), "the line is too short; FIX takes one or more ids")
        self.fixed.append(fields.parse("FIX takes ids", ids=1)[0][:, 0])
        self.fix_lines.append(fields.numbers)

    def _read_records(self, tag: str, lines: Lines) -> None:
        kind = KINDS[tag]
        parse = partial(lines.parse, tagged=True, ids=len(kind.slots), values=kind.values + kind.triangle)
        bare = 0
        try:
            ids, numbers = parse(_layout(tag))
        except InputError:  # counting every line's fields is slow, so it waits until a line is wrong
            bare = _fill_in_information(tag, lines)
            if not bare:
                raise
            ids, numbers = parse(_layout(tag))
        self.notes.without_information += bare
        values, upper = numbers[:, : kind.values], numbers[:, kind.values :]
        if kind.values == 7:
            _normalise(values[:, 3:], lines)
        if kind.stands_for:
            self.notes.toro_edges += len(lines) - bare if kind.dof else 0
            self.toro_tags.add(kind.stands_for)
            values, upper = self._from_toro(tag, values, upper, lines)
            tag = kind.stands_for
        if kind.dof:
            self._check_information(kind, upper, lines)
            self.source[tag].append(_plain(lines.text))
        self.pieces[tag].append(_Piece(ids, values, upper, lines.numbers))

    def _from_toro(
        self, tag: str, values: np.ndarray, upper: np.ndarray, lines: Lines
    ) -> tuple[np.ndarray, np.ndarray]:
        if KINDS[tag].dimension == 3:
            values = np.hstack([values[:, :3], self.quaternions_from_rpy(values[:, 3:])])
        if tag == "EDGE3":
            if (huge := np.abs(upper).max(axis=1) > np.finfo(np.float64).max / 4).any():
                raise lines.refusal(huge.argmax(), "the information overflows in g2o's units")
            upper = to_upper(to_g2o_units(from_upper(upper, 6)))
        if tag == "EDGE2":
            as_g2o, upper = upper, upper[:, FROM_TORO_ORDER]
            rows = np.flatnonzero(clean_information(from_upper(upper, 3))[1])
            rows = rows[eigenvalues_exceed(from_upper(as_g2o[rows], 3), NEGLIGIBLE)]
            if len(rows):
                raise lines.refusal(
                    rows[0],
                    "the information of this EDGE2 is definite only in g2o's order (xx xy xθ yy yθ θθ), "
                    "not in TORO's (xx xy yy θθ xθ yθ); if g2o's is meant, rename EDGE2 to EDGE_SE2",
                )
        return values, upper

    def _check_information(self, kind: Kind, upper: np.ndarray, lines: Lines) -> None:
        """Clean or repair `upper` in place, and the text of what is repaired; note what stays indefinite."""
        written = from_upper(upper, kind.dof)
        information, indefinite = clean_information(written)
        if information is not written:
            upper[:] = to_upper(information)
        rows = np.flatnonzero(indefinite)
        if not len(rows):
            return
        blocks = diagonal_blocks(written[rows], kind.dimension)
        cleaned, hopeless = clean_information(blocks)
        self.repairable &= not hopeless.any()
        if self.repair:
            upper[rows] = to_upper(cleaned)
            self.notes.repaired += len(rows)
            for row, text in zip(rows, "".join(format_rows(upper[rows])).splitlines(), strict=True):
                lines.text[row] = f"{lines.text[row].rsplit(None, kind.triangle)[0]} {text}"
        elif self.blocks_only and not hopeless.any():
            upper[rows] = to_upper(cleaned + (written[rows] - blocks))
        self.indefinite_lines.append(lines.numbers[rows[hopeless] if self.repair or self.blocks_only else rows])

    def finish(self) -> GraphFile:
        edge_lines = [piece.lines for tag in self.pieces if KINDS[tag].dof for piece in self.pieces[tag]]
        if not edge_lines:
            raise refusal(self.path, None, "there are no edges, so there is nothing to solve")
        all_edge_lines = np.sort(np.concatenate(edge_lines))
        records = [self._join(tag, all_edge_lines) for tag in KINDS if tag in self.pieces]
        check_dimension(self.path, records)
        kept = self._place_kept([r for r in records if r.tag.startswith("VERTEX")])

        by_tag = {r.tag: r if r.kind.dof else once_each(self.path, r) for r in records}
        for tag, r in by_tag.items():
            for array in (r.ids, r.values, r.information, r.lines, r.positions):
                array.flags.writeable = False
            if tag not in self.toro_tags:
                r.source.extend(self.source[tag])
        fixed = np.concatenate(self.fixed)
        graph = GraphFile(
            edges=[r for r in by_tag.values() if r.kind.dof],
            vertices=[r for r in by_tag.values() if r.tag.startswith("VERTEX")],
            parameters=by_tag.get(OFFSET_TAG, Records.empty(OFFSET_TAG)),
            fixed=distinct(fixed),
            kept=kept,
            notes=self.notes,
        )
        check_ids(self.path, graph, fixed, np.concatenate(self.fix_lines))
        self._refuse_indefinite()
        return graph

    def _join(self, tag: str, all_edge_lines: np.ndarray) -> Records:
        """The pieces of one tag as one, in the order of the file."""
        ids, values, upper, lines = map(np.concatenate, zip(*self.pieces.pop(tag), strict=True))
        if tag in self.toro_tags:  # two spellings may alternate
            order = lines.argsort(kind="stable")
            ids, values, upper, lines = ids[order], values[order], upper[order], lines[order]
        dof = KINDS[tag].dof
        if not dof:
            return Records(tag, ids, values, lines=lines)
        information = np.ascontiguousarray(from_upper(upper, dof))
        return Records(tag, ids, values, information, lines, np.searchsorted(all_edge_lines, lines))

    def _place_kept(self, vertices: list[Records]) -> Kept:
        """Tie each line of sensor data to the last vertex before it, as g2o does."""
        first, attached = list(self.kept["first"]), []
        if self.kept["attached"]:
            owners = {n: i for r in vertices for n, i in zip(r.lines.tolist(), r.ids[:, 0].tolist(), strict=True)}
            starts = sorted(owners)
            before = np.searchsorted(starts, [number for number, _ in self.kept["attached"]]) - 1
            for row, (number, text) in zip(before.tolist(), self.kept["attached"], strict=True):
                if row < 0:
                    first.append((number, text))
                else:
                    attached.append((owners[starts[row]], text))
        first, last = sorted(first), sorted(self.kept["last"])
        return Kept([text for _, text in first], attached, [text for _, text in last])

    def _refuse_indefinite(self) -> None:
        count = sum(map(len, self.indefinite_lines))
        if count:
            advice = (
                "--repair (repair=True in Python) drops their translation-rotation terms"
                if self.repairable
                else "dropping the translation-rotation terms would not repair them all"
            )
            cause = f"the information is indefinite in {counted(count, 'edge')}, of which this is the first"
            raise refusal(self.path, np.concatenate(self.indefinite_lines).min(), f"{cause}; {advice}")


def _tags(lines: Lines) -> tuple[list[str], np.ndarray]:
    """The distinct first words, of which a blank line's is empty, and the place of each line's among them."""
    first = lines.text[0].split(None, 1)[:1]
    if first and "\n".join(lines.text).count(f"\n{first[0]} ") == len(lines) - 1:  # as in most blocks of a long file
        return first, np.zeros(len(lines), int)
    tags = [(line.split(None, 1) or ("",))[0] for line in lines.text]
    codes = {tag: code for code, tag in enumerate(dict.fromkeys(tags))}
    return list(codes), np.fromiter(map(codes.__getitem__, tags), int, len(tags))


def _fill_in_information(tag: str, lines: Lines) -> int:
    """Append unit information to the edges that end after their measurement, and count them."""
    kind = KINDS[tag]
    if not kind.dof:
        return 0
    unit = to_upper(np.eye(kind.dof, dtype=int)[None])[0]
    suffix = " 1 0 1 1 0 0" if tag == "EDGE2" else "".join(f" {entry}" for entry in unit)
    size = 1 + len(kind.slots) + kind.values
    bare = [row for row, line in enumerate(lines.text) if len(line.split(None, size)) == size]
    for row in bare:
        lines.text[row] += suffix
    return len(bare)


def _normalise(quaternions: np.ndarray, lines: Lines) -> None:
    q = quaternions.T.copy()  # NumPy is slow along a short last axis
    largest = np.abs(q).max(axis=0)
    if not largest.all():
        raise lines.refusal(largest.argmin(), "the quaternion is zero, so it is no rotation")
    q /= np.where((largest < 0.25) | (largest > 2), largest, 1)  # so that squares stay in range
    norm = np.linalg.norm(q, axis=0)
    quaternions.T[:] = q / np.where(np.abs(norm - 1) < 1e-15, 1, norm)  # what is unit reads back bit for bit


def _plain(lines: list[str]) -> str:
    """The lines as one block, without the kinds of white space that other programs do not know."""
    block = "\n".join(lines) + "\n"
    if block.isascii() and not any(space in block for space in "\v\f\x1c\x1d\x1e\x1f"):
        return block
    return "".join(" ".join(line.split()) + "\n" for line in lines)


def _layout(tag: str) -> str:
    kind = KINDS[tag]
    rule = f"{tag} takes {counted(len(kind.slots), 'id')} and {kind.values} values"
    return rule + (f", then {kind.triangle} entries of information or none" if kind.dof else "")


def _unknown(tag: str) -> str:
    """Say why a line that starts with `tag` is refused."""
    head = tag.replace(";", ",").split(",")[0]
    if is_number(head):
        return "a plain table of numbers is not a pose graph, whose lines start with a tag such as EDGE_SE2"
    if head in KINDS:
        return f"{head} is followed by '{tag[len(head)]}'; the fields must be separated by spaces or tabs"
    shown = inert(tag)
    return f"unknown tag '{shown}' may be a constraint; --ignore {shown} (ignore= in Python) leaves it out"
