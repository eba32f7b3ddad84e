"""Small parts side by side, one to a vector lane. It is the method of `levenberg.py`, written without branches.

| File | Job |
|---|---|
| `families.py` | which parts fit the lanes, and which of them can share code |
| `state.py` | all that is known of one part, as one flat vector |
| `records.py` | how that vector comes from the ledger, and goes back |
| `sums.py` | what one row adds to the cost, the gradient and H |
| `iteration.py`, `factor.py` | how a trial is judged, and the next one proposed |
| `faces.py` | how a step is fitted into bounds |
| `driver.py`, `kernel.py` | the native loop that runs those formulas on many parts, and on threads |
| `card.py` | the same loop for rows on a CUDA card |
| `probes.py` | the checks of last points that H alone cannot vouch for |
| `solve.py` | a family's course through all that, as the ledger sees it |
"""

from hatvee.solver.lanes.families import Family, find_families
from hatvee.solver.lanes.solve import Lanes

__all__ = ["Family", "Lanes", "find_families"]
