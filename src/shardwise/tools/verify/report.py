"""What `verify` reports."""

from dataclasses import dataclass, field
from typing import NamedTuple

from natsort import natsorted

from shardwise.format.geometry import Shape
from shardwise.text import counted


class Finding(NamedTuple):
    path: str  # Of a file or a node, below what was verified.
    reason: str
    chunk: Shape | None = None  # Its coordinates in the array's grid of chunks.

    @classmethod
    def of(cls, path: str, error: Exception) -> "Finding":
        return cls(path, (getattr(error, "strerror", None) or str(error)).rstrip("."))

    def __str__(self) -> str:
        chunk = "" if self.chunk is None else f", chunk {self.chunk}"
        return f"{self.path or '.'}{chunk}: {self.reason}"


@dataclass
class Report:
    """True if all was checked, and nothing is damaged or different. Leftovers do not count."""

    damaged: list[Finding] = field(default_factory=list)
    different: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Levels of the source that were replaced.
    _notes: list[Finding] = field(default_factory=list)  # Oddities that are no damage.
    arrays: int = 0
    shards: int = 0
    chunks: int = 0
    compared: int = 0  # Arrays whose values were compared with a source.
    unprotected: int = 0  # Arrays whose chunks have no checksum that we know of.

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.different or self.unchecked)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [
            *(f"Damaged: {finding}" for finding in self.damaged),
            *(f"Different: {finding}" for finding in self.different),
            *(f"Not checked: {finding}" for finding in self.unchecked),
            *(f"Note: {finding}" for finding in self._notes),
            *(f"Leftover temporary file: {path}" for path in self.leftovers),
            f"Checked {counted(self.chunks, 'chunk')} in {counted(self.shards, 'file')} "
            f"of {counted(self.arrays, 'array')}.",
        ]
        if self.skipped:
            lines.append(
                f"Did not compare {counted(len(self.skipped), 'coarser level')} of the source, "
                "since the pyramid was rebuilt."
            )
        if self.compared:
            lines.append(f"Compared {counted(self.compared, 'array')} with the source.")
        elif self.unprotected:
            lines.append(
                f"{counted(self.unprotected, 'array')} without checksums: "
                "a changed value may show only against the source."
            )
        problems = len(self.damaged) + len(self.different)
        found = counted(problems, "problem") if problems else "no damage"
        but = f", but could not check {counted(len(self.unchecked), 'path')}"
        return "\n".join([*lines, f"Found {found}{but if self.unchecked else ''}."])


def sort_findings(report: Report) -> None:
    """Threads find things in any order."""
    report.damaged = natsorted(report.damaged, lambda found: (found.path, found.chunk or ()))
    report.unchecked = natsorted(report.unchecked, lambda found: found.path)
    report.leftovers = natsorted(set(report.leftovers))
    report._notes = natsorted(report._notes, lambda found: found.path)
