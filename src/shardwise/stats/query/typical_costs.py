"""What typical queries would read, from their plans alone."""

import math
from collections.abc import Iterator
from contextlib import suppress

from shardwise.errors import ShardwiseError
from shardwise.stats.build.choose_blocks import CONTINENT
from shardwise.stats.coordinates import Coordinate
from shardwise.stats.format.blocks import AxisSet
from shardwise.stats.query.arguments import ask
from shardwise.stats.query.plan import explain, plan, usable
from shardwise.stats.query.snapshot import TreeSnapshot
from shardwise.stats.reductions import fields_for
from shardwise.text import format_size, text_table

# Where a typical range begins, as a share of the room that it leaves. It favours no edge.
_PLACE = math.sqrt(2) - 1


def typical_costs(snapshot: TreeSnapshot) -> str:
    data, manifest = snapshot.data, snapshot.group.manifest
    if not all(data.geometry.shape):
        return ""
    names = data.metadata.dimension_names or [None] * len(manifest.shape)
    fields = fields_for("mean", False, snapshot.decoding)
    rows = [["Mean over", "Of", "Reads", "A scan reads", "Times fewer"]]
    for axes in (over.axes for over in manifest.sets if not over.rim):
        for title, sel in _typical(snapshot, axes):
            region = ask(data, sel, axes).region
            shares = plan(region, usable(region, snapshot.summaries, fields), fields, data)
            cost = explain(region, shares, fields, data, 0)
            over = ", ".join(str(names[axis] or axis) for axis in axes)
            sizes = map(format_size, (cost.bytes_read, cost.scan_bytes))
            rows.append([over, title, *sizes, f"{cost.scan_bytes / cost.bytes_read:,.1f}"])
    return text_table(rows)


def _typical(snapshot: TreeSnapshot, axes: AxisSet) -> Iterator[tuple[str, dict[int, slice]]]:
    shape = snapshot.data.geometry.shape

    def span(axis: int, share: float) -> slice:
        length = max(1, round(share * shape[axis]))
        start = int(_PLACE * (shape[axis] - length))
        return slice(start, start + length)

    if len(axes) == 1:
        coordinate = Coordinate(snapshot.data, axes[0])
        with suppress(ShardwiseError):  # The axis has no dates.
            for title, rule in [("a calendar month", "MS"), ("a calendar year", "YS")]:
                if len(starts := coordinate.starts(rule)) > 2:
                    yield title, {axes[0]: slice(*starts[1:3].tolist())}
        yield "any half of the axis", {axes[0]: span(axes[0], 0.5)}
    else:
        for title, shares in [("a small box", (0.05, 0.05)), ("a large box", CONTINENT)]:
            sel = {axis: span(axis, shares[axis == axes[-1]]) for axis in axes}
            yield f"{title}, {' by '.join(str(s.stop - s.start) for s in sel.values())}", sel
    yield "everything", {}
