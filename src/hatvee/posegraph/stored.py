"""The parts of a graph and of its result as plain data, for `hatvee.storage`.

A graph that was read stores its file's records, and its measurements are made from them again.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from hatvee import storage
from hatvee.formats import GraphFile, Kept, Notes, Records
from hatvee.posegraph.network import Loss, Measurements
from hatvee.solver import Cauchy, GemanMcClure, Graduated, Huber
from hatvee.storage import Fields


def file_fields(file: GraphFile | None) -> Fields | None:
    if file is None:
        return None
    return {
        "edges": [_records_fields(records) for records in file.edges],
        "vertices": [_records_fields(records) for records in file.vertices],
        "parameters": _records_fields(file.parameters),
        "first_lines": list(file.kept.first),
        "attached_lines": list(file.kept.attached),
        "last_lines": list(file.kept.last),
        "notes": asdict(file.notes),
    }


def file_from(fields: Fields | None) -> GraphFile | None:
    """The file, apart from its FIX lines, since the graph knows what is fixed."""
    if fields is None:
        return None
    return GraphFile(
        edges=[_records_from(records) for records in fields["edges"]],
        vertices=[_records_from(records) for records in fields["vertices"]],
        parameters=_records_from(fields["parameters"]),
        kept=Kept(fields["first_lines"], fields["attached_lines"], fields["last_lines"]),
        notes=Notes(**fields["notes"]),
    )


def _records_fields(records: Records) -> Fields:
    return {
        "tag": records.tag,
        "dialect": records.dialect,
        "ids": records.ids,
        "values": records.values,
        "information": records.information,
        "from_radians": records.from_radians,
        "positions": records.positions,
        "text": list(records.source),
    }


def _records_from(fields: Fields) -> Records:
    records = Records(**{name: value for name, value in fields.items() if name != "text"})
    records.source.extend(fields["text"])
    return records


def measurements_fields(m: Measurements) -> Fields:
    """Information that all share is stored once."""
    is_shared = m.information.strides[0] == 0
    return {
        "kind": m.kind,
        "ids": m.ids,
        "value": m.value,
        "offset": m.offset,
        "information": m.information[:1] if is_shared else m.information,
        "positions": m.positions,
        "trusted": m.trusted,
        "loss": m.loss,
    }


def measurements_from(fields: Fields) -> Measurements:
    m = Measurements(**fields)
    return m._replace(information=np.broadcast_to(m.information, (len(m.ids), *m.information.shape[1:])))


def loss_fields(loss: Any) -> Fields:
    """One of hatvee's losses by its name and its numbers. A user's function is code, and stays as it is."""
    if type(loss) in (Huber, Cauchy, GemanMcClure):
        return {"name": type(loss).__name__, "scale": loss.scale}
    if type(loss) is Graduated:
        return {"name": "Graduated", "threshold": loss.threshold, "probability": loss.probability}
    return {"function": loss}


def loss_from(fields: Fields) -> Loss:
    if "function" in fields:
        return fields["function"]
    numbers = {name: value for name, value in fields.items() if name != "name"}
    return storage.public_name(fields["name"])(**numbers)
