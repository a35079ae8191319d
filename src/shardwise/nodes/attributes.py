"""The attributes of an array or a group."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from shardwise.format.documents import Document, to_json
from shardwise.nodes.changes import update_node
from shardwise.stores.base import Store


class Attributes(MutableMapping[str, Any]):
    """A dict of JSON values. Each change is stored at once, and keeps other writers' changes."""

    def __init__(self, store: Store, document: Document) -> None:
        self._store = store
        self._values: Document = document.get("attributes") or {}

    def __getitem__(self, name: str) -> Any:
        # A copy, since changing a nested value in place would store nothing.
        return copy.deepcopy(self._values[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __delitem__(self, name: str) -> None:
        if name not in self._values:
            raise KeyError(name)
        self._change(lambda values: {key: item for key, item in values.items() if key != name})

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Set several attributes in one write."""
        new = to_json(dict(other, **named))
        self._change(lambda values: values | new)

    def _change(self, change: Callable[[Document], Document]) -> None:
        document = update_node(
            self._store, lambda old: old | {"attributes": change(old.get("attributes") or {})}
        )
        self._values = document["attributes"]
