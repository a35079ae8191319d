"""Groups: named arrays and groups, with attributes."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

from shardwise.array import Array
from shardwise.creation import create_array, place_node
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import ArgumentError, ExistsError, MemberNotFoundError, ReadOnlyError
from shardwise.format.cached import cached_property
from shardwise.format.documents import METADATA_KEYS, Document, group_document, is_array
from shardwise.html import group_html
from shardwise.nodes.attributes import Attributes
from shardwise.nodes.changes import create_node
from shardwise.nodes.consolidated import Catalog, below
from shardwise.nodes.documents import checked_node, find_node, read_catalog
from shardwise.nodes.walk import walk_members
from shardwise.stores import StorageOptions, open_store
from shardwise.stores.base import Access, Store, clean_path
from shardwise.stores.strays import is_stray
from shardwise.threads import map_all


class Group(Mapping[str, "Array | Group"]):
    """A mapping from names to arrays and groups, which `open` and `create_group` give.

    A name may be a path such as "B/03/0". A group that is opened for reading takes its members
    from consolidated metadata, where there is some.

    Examples:
        >>> plate = sw.create_group("plate.zarr")
        >>> _ = plate.create_array("B/03/0", data=np.arange(3))
        >>> list(plate), plate["B/03/0"].shape
        (['B'], (3,))
    """

    # Comparing two groups as mappings would open everything in them.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, store: Store, document: Document) -> None:
        self._store, self._document = store, document
        self._attrs = Attributes(store, document)

    def __repr__(self) -> str:
        return f"<shardwise.Group {str(self._store)!r}>"

    def _repr_html_(self) -> str:
        names = self if self._store.can_list or self._catalog else []
        return group_html(str(self._store), names, self._attrs)

    @property
    def attrs(self) -> Attributes:
        """A dict of JSON values. Each change is stored at once."""
        return self._attrs

    def __getitem__(self, name: str) -> Array | Group:
        path = _member_path(name)
        if (document := self._find(path, store := self._store.child(path))) is None:
            raise MemberNotFoundError(f"The group {self._store} has no member {name!r}.")
        member = as_node(store, document)
        if isinstance(member, Group) and self._catalog and path in self._catalog:
            member._catalog = below(self._catalog, self._paths, path)
        return member

    def __iter__(self) -> Iterator[str]:
        if self._catalog is None:
            return (node.path for node in walk_members(self._store, deep=False))
        return (path for path in self._paths if "/" not in path)

    def items(self) -> ItemsView[str, Array | Group]:
        """Open all members at once, with their names. On a server that saves time.

        Examples:
            >>> plate = sw.create_group("plate.zarr")
            >>> _ = plate.create_group("B", attributes={"dose": 2})
            >>> [name for name, member in plate.items()]
            ['B']
        """
        return self._members().items()

    def values(self) -> ValuesView[Array | Group]:
        """Open all members at once, without their names. On a server that saves time.

        Examples:
            >>> plate = sw.create_group("plate.zarr")
            >>> _ = plate.create_group("B", attributes={"dose": 2})
            >>> [dict(member.attrs) for member in plate.values()]
            [{'dose': 2}]
        """
        return self._members().values()

    def __contains__(self, name: object) -> bool:
        path = clean_path(name) if isinstance(name, str) else ""
        return bool(path) and self._find(path, self._store.child(path)) is not None

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def create_array(self, name: str, **arguments: Any) -> Array:
        """Create an array in this group, and any groups on the way to it.

        Args:
            name: The member's name, or its path below this group.
            **arguments: Those of `shardwise.create_array`.

        Examples:
            >>> plate = sw.create_group("plate.zarr")
            >>> plate.create_array("B/03/0", shape=(4, 4), dtype="uint16").shape
            (4, 4)
        """
        return create_array(self._new_member(name), **arguments)

    def create_group(self, name: str, **arguments: Any) -> Group:
        """Create a group in this group, and any groups on the way to it.

        Args:
            name: The member's name, or its path below this group.
            **arguments: Those of `shardwise.create_group`.

        Examples:
            >>> plate = sw.create_group("plate.zarr")
            >>> plate.create_group("B/03", attributes={"dose": 2}).attrs["dose"]
            2
        """
        return create_group(self._new_member(name), **arguments)

    @cached_property
    def _catalog(self) -> Catalog | None:
        # Another tool may have left it stale, and writing by stale metadata would damage data.
        return None if self._store.access.write else read_catalog(self._store, self._document)

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self._catalog or ())

    def _members(self) -> dict[str, Array | Group]:
        """All at once, since each that is opened by itself waits for the store."""
        if self._catalog is None:
            nodes = walk_members(self._store, deep=False)
            return {node.path: as_node(node.store, node.document) for node in nodes}
        names = list(self)
        members = map_all(self.__getitem__, names, self._store.concurrency)
        return dict(zip(names, members, strict=True))

    def _find(self, path: str, store: Store) -> Document | None:
        """The member's `store` remembers that it was there, and so notices if it goes."""
        if self._catalog and path in self._catalog:
            return checked_node(self._catalog[path], self._document["zarr_format"], store)
        return find_node(store)

    def _new_member(self, name: str) -> Store:
        self._store.check_writable()
        if self._document["zarr_format"] == 2:
            raise ReadOnlyError(f"{self._store} is Zarr v2, which shardwise only reads.")
        *parents, last = parts = _member_path(name).split("/")
        if any(part in METADATA_KEYS or part.startswith("__") or is_stray(part) for part in parts):
            raise ArgumentError(f"The name {name!r} is reserved; choose another.")
        store = self._store
        store.check_reachable()  # The member would make the group's folder again.
        for parent in parents:
            store = store.child(parent)
            if is_array(find_node(store) or create_node(store, group_document()) or {}):
                raise ExistsError(f"Cannot create {name!r}: {store} is an array, not a group.")
        return store.child(last)


def create_group(
    target: Any,
    *,
    attributes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    exist_ok: bool = False,
    storage_options: StorageOptions = None,
    fsync: bool = True,
    locking: bool = True,
) -> Group:
    """Create a Zarr v3 group.

    Args:
        target: A path, a URL or a zarr-python store.
        attributes: JSON values to store with the group.
        overwrite: Replace a Zarr array or group, with all that is in it.
        exist_ok: Open the group if it is there and has these attributes already.
        storage_options: Options for a URL.
        fsync: Whether writes wait for the disk.
        locking: Whether writers take locks.

    Examples:
        >>> sw.create_group("plate.zarr", attributes={"stain": "DAPI"}).attrs
        {'stain': 'DAPI'}
    """
    store = open_store(target, Access(True, fsync, locking), storage_options)
    document = group_document(attributes)
    return Group(store, place_node(store, document, overwrite, exist_ok) or document)


def as_node(store: Store, document: Document) -> Array | Group:
    if is_array(document):
        return Array(StoredArray.of(store, document))
    return Group(store, document)


def store_of(node: Array | Group) -> Store:
    return node._store if isinstance(node, Group) else node._stored.store


def document_of(node: Array | Group) -> Document:
    """The node's metadata, with its attributes as they were last seen."""
    document = node._document if isinstance(node, Group) else node._stored.metadata.document
    return document | {"attributes": dict(node.attrs)}


def _member_path(name: str) -> str:
    if not isinstance(name, str) or not (path := clean_path(name)):
        raise ArgumentError(f"A member's name is text such as 'image' or '0', not {name!r}.")
    return path
