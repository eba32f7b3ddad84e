"""The first pass over a pose-graph file: sort its lines by tag and parse their numbers, without interpreting them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hatvee.errors import InputError
from hatvee.formats.graph import chosen_lines
from hatvee.formats.graph_kinds import ATTACHED_TAGS, READINGS, Kind
from hatvee.formats.information import to_upper
from hatvee.formats.text import FilePath, Lines, counted, inert, is_number, read_lines, refusal

MOST_UNKNOWN = 10  # tags that one message names


@dataclass
class Table:
    """The records of one kind, while they are being read."""

    kind: Kind
    ids: np.ndarray
    values: np.ndarray
    weights: np.ndarray  # the triangles (n, kind.triangle) as written; once interpreted, matrices of information
    bare: np.ndarray  # a mask of the edges that came without weights
    lines: np.ndarray
    text: list[str]  # of g2o's edges, in blocks, to be written back; empty if it no longer holds
    from_radians: bool = False  # as in `Records`

    def chosen(self, rows: np.ndarray) -> "Table":
        """The rows that a mask selects or, in a table without text, those that indices select."""
        return replace(
            self,
            ids=self.ids[rows],
            values=self.values[rows],
            weights=self.weights[rows],
            bare=self.bare[rows],
            lines=self.lines[rows],
            text=chosen_lines(self.text, rows),
        )

    def columns(self, slot: str) -> list[int]:
        """The columns of `ids` that name a "pose", a "point" or a "parameter"."""
        return [column for column, name in enumerate(self.kind.slots) if name == slot]


def concatenated(tables: list[Table]) -> Table:
    """Tables of one kind, end to end."""
    if len(tables) == 1:
        return tables[0]
    return replace(
        tables[0],
        ids=np.concatenate([table.ids for table in tables]),
        values=np.concatenate([table.values for table in tables]),
        weights=np.concatenate([table.weights for table in tables]),
        bare=np.concatenate([table.bare for table in tables]),
        lines=np.concatenate([table.lines for table in tables]),
        text=[block for table in tables for block in table.text],
    )


class UnreadLine(NamedTuple):
    """A comment, a record that constrains nothing, or one that is ignored."""

    number: int
    tag: str  # "#" for a comment
    text: str


@dataclass
class Scan:
    """A file's lines by their use. Where a tag has several readings, its table has the first that fits its length."""

    tables: list[Table] = field(default_factory=list)
    fixed: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    fix_lines: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the line of each fixed id
    unread: list[UnreadLine] = field(default_factory=list)  # in the file's order
    unfinished_line: int | None = None  # the last line, if no newline ends it


def scan_graph(path: FilePath, ignore: set[str], wanted: Callable[[str], bool] | None = None) -> Scan:
    """Parse a file block by block. If `wanted` is given, lines with any other tag are passed over unseen."""
    scan = Scan()
    pieces: dict[Kind, list[Table]] = defaultdict(list)
    fixed = [scan.fixed]
    fix_lines = [scan.fix_lines]
    unknown: dict[str, int] = {}  # the first line of each such tag

    for block in read_lines(path):
        if block.unfinished:
            scan.unfinished_line = block.numbers[-1]
        lines, comments = block.without_comments()
        scan.unread += [UnreadLine(number, "#", text) for number, text in comments]
        tags, tag_of_line = _first_words(lines)
        for code, tag in enumerate(tags):
            if not tag or (wanted is not None and not wanted(tag)):
                continue
            own = lines[tag_of_line == code] if len(tags) > 1 else lines
            if tag in READINGS and tag not in ignore:
                table = _parse_records(tag, own)
                pieces[table.kind].append(table)
            elif tag in ignore or tag in ATTACHED_TAGS or tag.startswith("PARAMS_"):
                scan.unread += map(UnreadLine, own.numbers.tolist(), [tag] * len(own), own.text)
            elif tag == "FIX":
                fields = _fixed_fields(own)
                fixed.append(fields.parse("FIX takes ids", ids=1)[0][:, 0])
                fix_lines.append(fields.numbers)
            elif tag not in unknown:
                _refuse_what_is_no_tag(tag, own)
                unknown[tag] = own.numbers[0]
                if len(unknown) > MOST_UNKNOWN:
                    raise _unknown_tags(path, unknown)
    if unknown:
        raise _unknown_tags(path, unknown)

    for kind in list(pieces):
        scan.tables.append(concatenated(pieces.pop(kind)))  # popped, so that the pieces are freed on the way
    scan.fixed = np.concatenate(fixed)
    scan.fix_lines = np.concatenate(fix_lines)
    scan.unread.sort()
    return scan


def _first_words(lines: Lines) -> tuple[list[str], np.ndarray]:
    """The distinct first words, of which a blank line's is empty, and the place of each line's among them."""
    first = lines.text[0].split(None, 1)[:1]
    if first and "\n".join(lines.text).count(f"\n{first[0]} ") == len(lines) - 1:  # as in most blocks of a long file
        return first, np.zeros(len(lines), int)
    words = [(line.split(None, 1) or ("",))[0] for line in lines.text]
    codes = {word: code for code, word in enumerate(dict.fromkeys(words))}
    return list(codes), np.fromiter(map(codes.__getitem__, words), int, len(words))


def _parse_records(tag: str, lines: Lines) -> Table:
    kind = _kind_by_length(tag, lines.text[0])
    parse = partial(lines.parse, _layout(kind), tagged=True, ids=len(kind.slots), values=kind.values + kind.triangle)
    bare = np.zeros(len(lines), bool)
    try:
        ids, numbers = parse()
    except InputError:  # counting every line's fields is slow, so it waits until a line is wrong
        bare = _append_unit_weights(kind, lines)
        if not bare.any():
            raise
        ids, numbers = parse()
    text = [_plain_block(lines.text)] if kind.dof and kind.is_g2o else []
    return Table(kind, ids, numbers[:, : kind.values], numbers[:, kind.values :], bare, lines.numbers, text)


def _kind_by_length(tag: str, line: str) -> Kind:
    """The first reading of the tag that has as many fields as this line, or else its first reading."""
    count = len(line.split()) - 1
    for kind in READINGS[tag]:
        if count - len(kind.slots) - kind.values in (0, kind.triangle):
            return kind
    return READINGS[tag][0]


def _layout(kind: Kind) -> str:
    rule = f"{kind.tag} takes {counted(len(kind.slots), 'id')} and {kind.fields}"
    if kind.dof:
        rule += f", then {counted(kind.triangle, 'number')} of information or none"
    return rule


def _append_unit_weights(kind: Kind, lines: Lines) -> np.ndarray:
    """Complete the text of the edges that end after their measurement, and return a mask of them."""
    if not kind.dof:
        return np.zeros(len(lines), bool)
    length = 1 + len(kind.slots) + kind.values
    bare = np.array([len(line.split(None, length)) == length for line in lines.text])
    unit = "".join(f" {entry}" for entry in to_upper(np.eye(kind.dof, dtype=int)[None])[0])
    for row in np.flatnonzero(bare).tolist():
        lines.text[row] += unit
    return bare


def _plain_block(lines: list[str]) -> str:
    """The lines as one block, without the kinds of white space that other programs do not know."""
    block = "\n".join(lines) + "\n"
    if block.isascii() and not any(space in block for space in "\v\f\x1c\x1d\x1e\x1f"):
        return block
    return "".join(" ".join(line.split()) + "\n" for line in lines)


def _fixed_fields(lines: Lines) -> Lines:
    """The ids of FIX lines, each as a line of its own."""
    fields = lines.fields(skip=1)
    empty = ~np.isin(lines.numbers, fields.numbers)
    if empty.any():
        raise lines.refusal(empty.argmax(), "the line is too short; FIX takes one or more ids")
    return fields


def _refuse_what_is_no_tag(word: str, lines: Lines) -> None:
    """Tell a table of numbers, or a graph with other separators, from a record that hatvee does not know."""
    head = word.replace(";", ",").split(",")[0]
    if is_number(head):
        cause = "a plain table of numbers is not a pose graph, whose lines start with a tag such as EDGE_SE2"
        raise lines.refusal(0, cause)
    if head in READINGS:
        cause = f"{head} is followed by '{word[len(head)]}'; the fields must be separated by spaces or tabs"
        raise lines.refusal(0, cause)


def _unknown_tags(path: FilePath, first_lines: dict[str, int]) -> InputError:
    tags = [inert(tag, 30) for tag in first_lines][:MOST_UNKNOWN]
    listed = ", ".join(f"'{tag}'" for tag in tags)
    if len(first_lines) > MOST_UNKNOWN:
        cause = f"unknown tags {listed} and more; this does not look like a g2o, TORO or iSAM file"
    elif len(tags) == 1:
        cause = f"unknown tag {listed} may be a constraint; --ignore {tags[0]} (ignore= in Python) leaves it out"
    else:
        options = " ".join(f"--ignore {tag}" for tag in tags)
        cause = f"unknown tags {listed} may be constraints; {options} (ignore= in Python) leaves them out"
    return refusal(path, min(first_lines.values()), cause)
