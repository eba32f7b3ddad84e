"""Whether a path names a bag or a pose graph, found without loading their readers. Anything else is a table."""

import io
import os

from hatvee.formats.compression import split_ending
from hatvee.formats.graph_kinds import starts_a_graph
from hatvee.formats.text import FilePath, read_lines

BAG_ENDINGS = ".bag", ".mcap", ".db3"


def is_bag(path: FilePath) -> bool:
    """Whether the name is that of a bag, or of the folder of a ROS 2 bag."""
    return split_ending(path)[0].endswith(BAG_ENDINGS) or os.path.isfile(os.path.join(path, "metadata.yaml"))


def is_graph(path: FilePath) -> bool:
    """Whether the first line that is no comment begins with a graph's tag. A pipe can be read only once."""
    if not os.path.isfile(path):
        return False
    for lines in read_lines(path, io.DEFAULT_BUFFER_SIZE):
        for line in lines.text:
            if record := line.partition("#")[0].strip():
                return starts_a_graph(record)
    return False
