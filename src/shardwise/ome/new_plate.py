"""The groups of a new plate: its root, its rows and its wells."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import NamedTuple

from shardwise.format import ome
from shardwise.format.documents import Document


class WellPlace(NamedTuple):
    """Rows count from 1, which is A. After Z comes AA."""

    row: int
    column: int

    @classmethod
    def named(cls, row: str, column: str) -> "WellPlace":
        """From a row's letters or its number, and a column's number."""
        number = 0
        for letter in "" if row.isdecimal() else row.upper():
            number = 26 * number + ascii_uppercase.index(letter) + 1
        return cls(number or int(row), int(column))

    @property
    def path(self) -> str:
        """Such as "B/03"."""
        letters, rest = "", self.row
        while rest > 0:
            rest, last = divmod(rest - 1, 26)
            letters = ascii_uppercase[last] + letters
        return f"{letters or self.row}/{self.column:02}"


def plate_groups(name: str, image_counts: Mapping[WellPlace, int]) -> dict[str, Document]:
    """The attributes of each group by its path. A well's images are "0", "1" and so on."""
    wells = sorted(image_counts)
    row_names = {well.row: well.path.partition("/")[0] for well in wells}
    rows, columns = sorted(row_names), sorted({well.column for well in wells})
    plate = {
        "name": name,
        "version": ome.VERSION,  # Without it here too, ome-zarr-models and ngio warn.
        "field_count": max(image_counts.values()),
        "rows": [{"name": row_names[row]} for row in rows],
        "columns": [{"name": f"{column:02}"} for column in columns],
        "wells": [
            {"path": w.path, "rowIndex": rows.index(w.row), "columnIndex": columns.index(w.column)}
            for w in wells
        ],
    }
    groups: dict[str, Document] = {"": {"ome": {"version": ome.VERSION, "plate": plate}}}
    groups |= {row: {} for row in row_names.values()}
    for well in wells:
        images = [{"path": str(number)} for number in range(image_counts[well])]
        groups[well.path] = {"ome": {"version": ome.VERSION, "well": {"images": images}}}
    return groups
