"""The sentences on scores by position."""

from collections.abc import Iterator

import numpy as np

from edgewise.stats.positions import PositionStatistics


def position_findings(positions: PositionStatistics | None, sign: int, has_direction: bool) -> Iterator[str]:
    """`sign` is that of the score of a node that helps."""
    if positions is None:
        return
    whole = np.nan_to_num(np.array(positions.circuits[0].scores, dtype=float)) * sign
    whole[np.array(positions.nodes) == "input"] = 0  # it scores wherever the two prompts differ
    leaders = []
    for column in sorted(np.argsort(-whole.clip(min=0).sum(axis=0), kind="stable")[:3]):
        if nodes := [positions.nodes[row] for row in np.argsort(-whole[:, column])[:3] if whole[row, column] > 0]:
            leaders.append(f"at {positions.names[column]!r}, {', '.join(nodes)}")
    if leaders:
        yield f"By position, the nodes that {'help' if has_direction else 'matter'} most are: {'; '.join(leaders)}."
    if gap := positions.largest_gap:
        yield (
            f"By position, {gap.a!r} and {gap.b!r} differ most: {gap.node} at {gap.position!r} has "
            f"{abs(gap.shares[0]):.1%} of the score in the first, and {abs(gap.shares[1]):.1%} in the second"
            f"{', with the opposite sign' if gap.shares[0] * gap.shares[1] < 0 else ''}."
        )
