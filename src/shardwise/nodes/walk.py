"""The one walk of a hierarchy, which yields its nodes, its other files and its faults."""

import enum
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from posixpath import basename, dirname, join
from typing import NamedTuple

from shardwise.errors import (
    CorruptDataError,
    MetadataError,
    ShardwiseError,
    StoreError,
)
from shardwise.format import ome
from shardwise.format.documents import (
    METADATA_KEYS,
    NODE_KEYS,
    V2_ATTRIBUTES_KEY,
    Document,
    field_sharer,
    is_array,
)
from shardwise.format.limits import MAX_RANK
from shardwise.nodes.documents import (
    JOURNAL_KEY,
    STREAM,
    find_node,
    has_journal_of,
    member_names,
    read_catalog,
    read_document,
    unfinished_error,
)
from shardwise.stores.base import Store, clean_path
from shardwise.stores.strays import REPLACEMENT_SUFFIX, is_stray
from shardwise.threads import map_all

CHUNK_NAME = re.compile(r"(?:c|\d++)(?:\.\d++)*+")


class Node(NamedTuple):
    path: str  # Below the top of the walk, which is "".
    store: Store
    document: Document
    # Some writers leave out the documents of groups, such as a plate's rows.
    is_implied: bool = False


class LooseFile(NamedTuple):
    """A file that is neither metadata nor among an array's chunks. It may be a stray."""

    path: str
    store: Store
    key: str


class Flaw(enum.Enum):
    UNREADABLE = "its metadata cannot be read"
    UNREACHABLE = "it cannot be reached"
    UNFINISHED = "a job here has not finished"
    REPLACEMENT = "a job that builds a replacement here has not finished"
    NO_METADATA = "it holds chunks but no metadata"
    LOOP = "it links to its own folder"
    STRAY_NAME = "it is Zarr data, but its path looks like a stray file's"
    SEPARATOR = "its chunks' names use another separator than its metadata says"


class Fault(NamedTuple):
    path: str
    flaw: Flaw
    error: ShardwiseError | None = None  # If it keeps the place from being opened.


Found = Node | LooseFile | Fault


def walk(root: Store, skips: Callable[[Store], bool] = lambda _: False) -> Iterator[Found]:
    """Everything below `root`, with each group before its members. No document is taken on trust.

    A web server offers no listing, so there it finds what OME and consolidated metadata name.
    `skips` is asked of each folder in which a job has not finished.
    """
    bare: dict[str, Node] = {}  # Folders without a document, until a node turns up in them.
    has_groups = has_others = False
    for found in _by_depth(root, lambda place: _look(place, skips)):
        if isinstance(found, Node) and found.is_implied:
            bare[found.path] = found
            continue
        if isinstance(found, Node):
            implied, path = [], found.path
            while path and (path := dirname(path)) in bare:
                implied.append(bare.pop(path))
            for group in reversed(implied):
                group.document["zarr_format"] = found.document["zarr_format"]
                yield group
        is_group = isinstance(found, Node) and not is_array(found.document)
        has_groups |= is_group
        has_others |= not (is_group or isinstance(found, LooseFile))
        yield found
    if has_groups and not root.can_list:
        if not has_others:
            root.names()  # This raises, and says what can be done.
        warnings.warn(
            f"{root} cannot be listed, so only what its OME or consolidated metadata names is "
            "found.",
            stacklevel=3,
        )


def walk_members(group: Store, *, deep: bool) -> Iterator[Node]:
    """Only what Zarr counts as members of a group, and if `deep` of theirs. A fault is raised."""

    def look(place: _Place) -> Iterator[Found | _Place]:
        store = place.store()
        if place.path:
            if str(store) in place.trail or (document := find_node(store)) is None:
                return
            yield Node(place.path, store, document)
            if is_array(document) or not deep:
                return
        yield from (place.member(store, name) for name in member_names(store))

    return (found for found in _by_depth(group, look) if isinstance(found, Node))


@dataclass(frozen=True)
class _Place:
    """A name in a folder that has yet to be looked at. The top has no name."""

    path: str
    folder: Store
    trail: tuple[str, ...] = ()  # The folders above, to which a link may lead back.
    named: Sequence[str] = ()  # Paths below it that metadata further up has told of.
    is_hidden: bool = False  # It, or a folder above, has a stray's name.
    is_lost: bool = False  # It lies among chunks without metadata.

    def store(self) -> Store:
        return self.folder.child(basename(self.path)) if self.path else self.folder

    def member(self, store: Store, name: str, named: Sequence[str] = ()) -> "_Place":
        trail, is_hidden = (*self.trail, str(store)), self.is_hidden or is_stray(name)
        return _Place(join(self.path, name), store, trail, named, is_hidden, self.is_lost)


def _by_depth(root: Store, look: Callable[[_Place], Iterator[Found | _Place]]) -> Iterator[Found]:
    """All places of one depth are looked at side by side, so waits do not add up."""
    places, share = [_Place("", root)], field_sharer()

    def see(place: _Place) -> list[Found | _Place]:
        return [
            found._replace(document=share(found.document)) if isinstance(found, Node) else found
            for found in look(place)
        ]

    while places:
        seen = map_all(see, places, root.concurrency)
        places = []
        for item in itertools.chain.from_iterable(seen):
            if isinstance(item, _Place):
                places.append(item)
            else:
                yield item


def _look(place: _Place, skips: Callable[[Store], bool]) -> Iterator[Found | _Place]:
    try:
        if not _is_file(place):
            yield from _look_into(place, place.store(), skips)
        elif not place.is_hidden or is_stray(place.path):
            yield LooseFile(place.path, place.folder, basename(place.path))
    except (MetadataError, CorruptDataError, StoreError) as error:
        is_refusal = isinstance(error, StoreError)
        if is_refusal and not place.folder.has_files:  # A failing server tells nothing of the data.
            raise
        if not place.is_hidden:
            yield Fault(place.path, Flaw.UNREACHABLE if is_refusal else Flaw.UNREADABLE, error)


def _is_file(place: _Place) -> bool:
    # A web server may answer for a folder too, with a page.
    may_be = place.path if place.folder.can_list else basename(place.path) == ome.XML_NAME
    return bool(may_be and place.folder.stat(basename(place.path)))


def _look_into(
    place: _Place, store: Store, skips: Callable[[Store], bool]
) -> Iterator[Found | _Place]:
    path = place.path
    if str(store) in place.trail:
        yield Fault(path, Flaw.LOOP)
        return
    names = store.names() if store.can_list else []
    if path and not names:  # A link to a disk that is not mounted would pass for empty.
        place.folder.check_reachable(f"{basename(path)}/")
    if JOURNAL_KEY in names and skips(store):
        return
    if JOURNAL_KEY in names and path.endswith(REPLACEMENT_SUFFIX):
        yield Fault(path, Flaw.REPLACEMENT)
        return
    document = find_node(store, names) if store.has_files else find_node(store)
    is_live = JOURNAL_KEY in names and document and has_journal_of(store, STREAM)
    if JOURNAL_KEY in names and not place.is_hidden and not is_live:
        yield Fault(path, Flaw.UNFINISHED, None if document else unfinished_error(store))
        if not document:
            return
    names = sorted(set(names) - {*METADATA_KEYS, JOURNAL_KEY})
    if document and place.is_hidden:
        yield Fault(path, Flaw.STRAY_NAME)
        return
    if document and is_array(document):
        yield from _look_into_array(path, store, document, names)
        return
    if document:
        yield Node(path, store, document)
    elif not place.is_hidden:
        attributes = read_document(store, V2_ATTRIBUTES_KEY) if names or place.named else None
        group = {"node_type": "group", "attributes": attributes[0] if attributes else {}}
        yield Node(path, store, group, is_implied=True)
        if not place.is_lost and _leads_to_chunks(store, names):
            yield Fault(path, Flaw.NO_METADATA)
            place = replace(place, is_lost=True)
    if store.can_list:
        yield from (place.member(store, name) for name in names)
    else:
        members = _by_first_name([*place.named, *_named_members(store, document)])
        yield from (place.member(store, name, members[name]) for name in sorted(members))


def _look_into_array(
    path: str, store: Store, document: Document, names: list[str]
) -> Iterator[Found]:
    others = list(itertools.filterfalse(CHUNK_NAME.fullmatch, names))
    if separator := _unsaid_separator(store, document, set(names).difference(others)):
        yield Fault(path, Flaw.SEPARATOR)
        document = document | {"dimension_separator": separator}
    yield Node(path, store, document)
    for name in others:
        if is_stray(name) or store.stat(name):
            yield LooseFile(join(path, name), store, name)
        else:
            keys = (f"{name}/{entry.key}" for entry in store.child(name).entries())
            yield from (LooseFile(join(path, key), store, key) for key in keys)


def _unsaid_separator(store: Store, array: Document, chunk_names: set[str]) -> str | None:
    """Old nested stores did not record their separator, and would read as all fill."""
    shape, said = array.get("shape"), array.get("dimension_separator")
    if array["zarr_format"] != 2 or not isinstance(shape, list) or len(shape) < 2:
        return None
    if not store.can_list:
        return "/" if not said and store.stat("/".join("0" * len(shape))) else None
    used = {"." if "." in name else "/" for name in chunk_names}
    return used.pop() if len(used) == 1 and (said or ".") not in used else None


def _leads_to_chunks(folder: Store, names: list[str]) -> bool:
    """Whether names as in `c/0/1`, `0/1` or `0.1` lead to a file, and through no node."""
    for _ in range(MAX_RANK + 1):
        name = min(filter(CHUNK_NAME.fullmatch, names), default=None)
        if name is None or any(key in names for key in NODE_KEYS):
            break
        if folder.stat(name):
            return True
        folder = folder.child(name)
        names = folder.names()
    return False


def _named_members(store: Store, group: Document | None) -> Iterator[str]:
    if group is None:
        return
    attributes = group.get("attributes") or {}
    yield from (*(read_catalog(store, group) or ()), *ome.member_paths(attributes))
    if ome.is_series(attributes):
        numbers = map(str, itertools.count())
        yield from itertools.takewhile(lambda name: find_node(store.child(name)), numbers)


def _by_first_name(paths: list[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for path in filter(None, map(clean_path, paths)):
        first, _, rest = path.partition("/")
        rests[first].append(rest)
    return rests
