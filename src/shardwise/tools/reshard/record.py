"""The plan as the journal stores it. Later releases must finish it: see docs/reshard-format.md."""

import json
import os
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, CorruptDataError
from shardwise.format.documents import Document, is_array, to_json
from shardwise.format.metadata import ArrayMetadata, parse_array
from shardwise.format.selection import Indices
from shardwise.jobs.journal import digest
from shardwise.jobs.shard_log import ShardRanges
from shardwise.layout.read_patterns import weighted
from shardwise.nodes.documents import JOURNAL_KEY, RESHARD_NOTE
from shardwise.stores.base import clean_path
from shardwise.stores.local.store import LocalStore

_VERSION = 1
_ASIDE = ".shardwise-old"
_BARE_KEYS = {"chunk_key_encoding": {"name": "v2", "configuration": {"separator": "/"}}}

Stage = Literal["withdrawing", "copying", "publishing"]


@dataclass
class ReshardPlan:
    """Nodes are named by their paths, where the root is ""."""

    settings: Document
    old: dict[str, Document]  # The documents that there were.
    new: dict[str, Document]
    rewritten: dict[str, Document]  # For each array whose files change: files, growth, text_bytes.
    derived: dict[str, Document]  # For each level that a label gains: parent and factors.
    stage: Stage = "withdrawing"

    def notes(self) -> Document:
        content = {name: value for name, value in vars(self).items() if name != "stage"}
        return {RESHARD_NOTE: {"version": _VERSION, "stage": self.stage, "plan": content}}

    def new_array(self, root: LocalStore, path: str) -> StoredArray:
        store = root.child(path)
        return StoredArray.of(store, self.new[path])

    def old_array(self, root: LocalStore, path: str) -> StoredArray:
        """Where its files lie now."""
        store = root.child(path)
        metadata = parse_array(self.old[path], str(store))
        name = name_aside(metadata)
        if not name or (self.stage == "withdrawing" and not os.path.lexists(f"{store}/{name}")):
            return StoredArray(store, metadata)
        moved = parse_array(self.old[path] | _BARE_KEYS, str(store))
        return StoredArray(store.child(name) if metadata.geometry.shape else store, moved)


def name_aside(old: ArrayMetadata) -> str | None:
    """What an array's "c" is renamed to, if that holds its old files: the new ones need the name.

    It stays at the same depth, so that relative links in it still lead to their files.
    """
    if not old.key_prefix:
        return None
    if not old.geometry.shape:
        return "0"
    return _ASIDE if old.key_separator == "/" else None


def verified_name(path: str) -> str:
    """In the journal's log: an array's new shards that are synced and compared."""
    return f"new/{path}"


def replaced_name(path: str) -> str:
    """In the journal's log: an array's old files that no shard needs any more."""
    return f"old/{path}"


def read_record(root: LocalStore, journal: Document) -> tuple[ReshardPlan, ShardRanges]:
    try:
        note = journal["notes"][RESHARD_NOTE]
        if note["version"] != _VERSION:
            raise ArgumentError(f"A newer shardwise began to reshard {root}. Finish it with that.")
        plan = ReshardPlan(**note["plan"], stage=note["stage"])
        log = {name: list(map(int, edges)) for name, edges in journal["shards"].items()}
        is_sound = (
            plan.stage in get_args(Stage)
            and plan.rewritten.keys() <= plan.old.keys() <= plan.new.keys() >= {"", *plan.derived}
            and all(path == clean_path(path) for path in plan.new)
            and all(len(edges) % 2 == 0 for edges in log.values())
        )
    except (KeyError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise damaged_journal(root)
    for documents in (plan.old, plan.new):
        for path, document in documents.items():
            if is_array(document):  # Once parsed, those that are alike share their memory.
                documents[path] = parse_array(document, f"{root}/{path}").document
    return plan, log


def damaged_journal(root: LocalStore) -> CorruptDataError:
    return CorruptDataError(
        f"{root}/{JOURNAL_KEY} is damaged, so nothing tells how far its job has come. "
        "Nothing was changed. Put back the file as the job left it."
    )


def as_settings(arguments: Document) -> Document:
    """JSON that is the same whether the command or the function was given the `arguments`."""

    def plain(value: Any) -> Any:
        return value.to_dict() if hasattr(value, "to_dict") else to_json(value)

    reads = weighted(arguments["reads"]) or None
    settings: Document = json.loads(json.dumps(arguments | {"reads": reads}, default=plain))
    return settings


def check_settings(root: LocalStore, plan: ReshardPlan, settings: Document) -> None:
    if changed := [n for n, value in plan.settings.items() if digest(value) != digest(settings[n])]:
        before = ", ".join(f"{name}={plan.settings[name]!r}" for name in changed)
        raise ArgumentError(
            f"The resharding of {root} is unfinished, and was started with different settings: "
            f"{before}. Finish it with those."
        )


def to_edges(numbers: Indices) -> list[int]:
    """The starts and stops of the runs in sorted `numbers`, as the journal has ranges."""
    edges: list[int] = np.setxor1d(numbers, numbers + 1, assume_unique=True).tolist()
    return edges


def from_edges(edges: list[int]) -> Indices:
    starts, stops = np.array(edges, np.int64).reshape(-1, 2).T
    lengths = stops - starts
    numbers: Indices = np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)
    return numbers


def within_edges(numbers: Indices, edges: list[int]) -> Any:
    return np.searchsorted(np.array(edges, np.int64), numbers, side="right") % 2 == 1
