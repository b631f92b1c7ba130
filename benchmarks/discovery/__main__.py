"""`python -m benchmarks.discovery [PART ...]`: single examples' scores, and the groups that are found from them.

Scores are kept under runs/, so a second call redoes only the statistics. It fails if a figure is past its limit.
"""

import sys

from benchmarks.discovery.groups import addition, look_alikes, mixes, planted, simulated
from benchmarks.discovery.storage import storage
from benchmarks.discovery.thesis import thesis

PARTS = {part.__name__: part for part in (storage, simulated, planted, mixes, look_alikes, addition, thesis)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown part {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    rows = []
    for row in (row for name in sys.argv[1:] or PARTS for row in PARTS[name]()):
        print(row, flush=True)
        rows.append(row)
    sys.exit(not all(row.passes for row in rows))
