"""`python -m benchmarks.ground_truth [PART ...]`: scores and verdicts, against what is known to be true.

Its runs are kept under runs/, so a second call redoes only the statistics. It fails if a figure is past its limit.
"""

import sys

from benchmarks.ground_truth.exact import agreement
from benchmarks.ground_truth.known_circuits import known_positions, planted_edges, published_nodes
from benchmarks.ground_truth.likeness import known_relations, random_splits
from benchmarks.ground_truth.mib import mib_areas
from benchmarks.ground_truth.roles import published_roles

PARTS = {
    part.__name__: part
    for part in (
        agreement,
        random_splits,
        known_relations,
        planted_edges,
        published_nodes,
        known_positions,
        published_roles,
        mib_areas,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown part {unknown.pop()}. Choose from {', '.join(PARTS)}.")
    rows = [row for name in sys.argv[1:] or PARTS for row in PARTS[name]()]
    print("", *rows, sep="\n")
    sys.exit(not all(row.passes for row in rows))
