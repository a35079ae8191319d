"""What a variable's cells mean, and the same values in the terms of another."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.copying.any_array import stored_behind
from shardwise.copying.dataset import ArrayNode, Cells
from shardwise.errors import ArgumentError
from shardwise.format.cf import MARKS, PACKING, encode, parse_decoding
from shardwise.format.cf_time import is_time, parse_clock, time_terms
from shardwise.format.documents import Document
from shardwise.format.geometry import Box, Shape, whole_box
from shardwise.jobs.source import check_still_there

# Stored floats may have been counted anew from days since a date some centuries ago.
_RECOUNTING_NANOSECONDS = 500


@dataclass(frozen=True)
class Recoded:
    """Cells with their `own` attributes, in a target's type, packing and units."""

    cells: Cells
    own: Document
    dtype: np.dtype[Any]
    attributes: Document
    where: str

    @property
    def shape(self) -> Shape:
        return tuple(self.cells.shape)

    @property
    def chunks(self) -> Shape:
        return self.cells.chunks

    def __getitem__(self, box: Box) -> NDArray[Any]:
        values = np.asarray(self.cells[box])
        if source := stored_behind(self.cells):
            check_still_there(source, values)
        return self.recode(values)

    def recode(self, values: NDArray[Any]) -> NDArray[Any]:
        own, dtype, attributes = self.own, self.dtype, self.attributes
        if values.dtype.kind in "iuf" and dtype.kind in "iuf":
            is_alike = all(own.get(key) == attributes.get(key) for key in PACKING)
            if is_alike and values.dtype == dtype and time_terms(own) == time_terms(attributes):
                return values
            cells = encode(values, own, dtype, attributes, self.where)
            self._check_not_rounded(values, cells)
            self._check_not_masked(values, cells)
            return cells
        if not any(
            {values.dtype.kind, dtype.kind} <= set(kinds) for kinds in ("biu", "UT", dtype.kind)
        ):
            raise ArgumentError(f"{self.where} holds {dtype}, and the source {values.dtype}.")
        cells = values.astype(dtype)
        if dtype.kind != "c" and (lost := (cells != values) & (values == values)).any():
            raise ArgumentError(
                f"{self.where}: the value {values[lost][0]!r} does not fit {dtype}."
            )
        return cells

    def rounding(self) -> NDArray[Any]:
        """How far the source's floats may have moved each value, in the target's units."""
        values = np.asarray(self.cells[whole_box(self.shape)])
        errors = np.zeros(values.shape)
        if values.dtype.kind == "f":
            errors += np.spacing(abs(values)) / 2
        if is_time(self.own) and time_terms(self.own) != time_terms(self.attributes):
            old, new = (
                parse_clock(*time_terms(t), self.where) for t in (self.own, self.attributes)
            )
            recounting = _RECOUNTING_NANOSECONDS * (self.dtype.kind == "f")
            errors = (errors * old.tick + recounting) / new.tick
        return errors

    def _check_not_masked(self, values: NDArray[Any], cells: NDArray[Any]) -> None:
        """`encode` lets a float be the mark for missing values."""
        marked = values[parse_decoding(self.dtype, self.attributes, self.where).missing_in(cells)]
        meant = _meant(marked, self.own, self.where)
        if len(lost := meant[meant == meant]):
            raise ArgumentError(
                f"{self.where}: the value {lost[0]} does not fit, since it marks missing values "
                "there. If it does so in the source too, mask it."
            )

    def _check_not_rounded(self, values: NDArray[Any], cells: NDArray[Any]) -> None:
        """Only measurements are rounded, to floats or to a packing. A time could become another."""
        own, attributes = self.own, self.attributes
        if is_time(attributes):  # `encode` has checked those that it counted anew.
            is_exact = time_terms(own) == time_terms(attributes)
        else:
            is_exact = self.dtype.kind != "f" and not attributes.keys() & set(PACKING[:2])
        if is_exact:
            meant, kept = _meant(values, own, self.where), _meant(cells, attributes, self.where)
            if (lost := ~np.isclose(meant, kept, rtol=0, atol=1e-6, equal_nan=True)).any():
                raise ArgumentError(
                    f"{self.where}: the value {meant[lost][0]} does not fit {self.dtype}. It would "
                    f"be stored as {kept[lost][0].item()}."
                )


def terms_of(node: ArrayNode) -> Document:
    """Its attributes, and the mark that xarray uses for a missing time without naming it."""
    attributes = node.attributes
    is_timed = is_time(attributes) or is_duration(attributes)
    if is_timed and node.cells.dtype == np.int64 and not attributes.keys() & set(MARKS):
        return attributes | {"_FillValue": np.iinfo(np.int64).min}
    return attributes


def is_duration(attributes: Document) -> bool:
    return str(attributes.get("dtype")).startswith("timedelta")


def read_meant(cells: Cells, attributes: Document, where: str) -> NDArray[Any]:
    return _meant(np.asarray(cells[whole_box(cells.shape)]), attributes, where)


def _meant(values: NDArray[Any], attributes: Document, where: str) -> NDArray[Any]:
    if values.dtype.kind not in "iuf":
        return values
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    decoding = parse_decoding(values.dtype, attributes, where)
    return decoding.floats(values) if decoding.missing_in(values).any() else decoding.values(values)


def describe_step(attributes: Document, label: Any) -> str:
    if is_time(attributes):
        with suppress(ImportError, ValueError, OverflowError):  # Then the number has to do.
            import cftime

            return str(cftime.num2date(label, *time_terms(attributes)))
    return f"{label} ({attributes['units']})" if "units" in attributes else str(label)
