"""`shardwise info`"""

import json
import math
import shlex
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated, Any

import typer
from natsort import natsorted
from rich.tree import Tree

from shardwise.cli.options import (
    AxesOption,
    ChannelsOption,
    PatternOption,
    ScaleOption,
    SourceOptions,
    parse_meaning,
    parse_storage_options,
)
from shardwise.cli.output import say, show
from shardwise.copying.dataset import Dataset
from shardwise.errors import NotFoundError, ShardwiseError
from shardwise.format.compressors import describe_codecs
from shardwise.format.documents import is_array, to_json
from shardwise.format.metadata import ArrayMetadata
from shardwise.ome.summary import ArrayFacts, ImageSummary, describe_source
from shardwise.sources import is_files, open_dataset
from shardwise.stores import open_store
from shardwise.stores.base import Access, Store
from shardwise.text import counted, first_of, format_size, printable, text_table
from shardwise.tools.info import Problem, Usage, diagnose, files_when_converted, survey


def command(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="Zarr, or anything else that convert takes.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    axes: AxesOption = None,
    scale: ScaleOption = None,
    channels: ChannelsOption = None,
    pattern: PatternOption = None,
    source_options: SourceOptions = None,
) -> None:
    """Show what a source holds. For Zarr, also its layout, files and size, and what is wrong."""
    options = parse_storage_options(source_options)
    meaning = parse_meaning(axes, scale, channels, pattern)
    root = None
    if not (meaning or is_files(path)):
        with suppress(NotFoundError):  # A URL may hold files that are not Zarr.
            root = survey(open_store(path, Access(), options))
    if root is None:
        dataset = open_dataset(path, options, **meaning)
        facts = json.dumps(to_json(_source_facts(dataset)), indent=2)
        say(facts if as_json else f"{path}\n{describe_source(dataset)}")
        return
    store, problems = root.node.store, diagnose(root)
    mend = _mending_command(store) if problems else None
    if as_json:
        report = _facts(root) | {"problems": [p._asdict() for p in problems], "mend": mend}
        say(json.dumps(to_json(report), indent=2))
    else:
        if root.metadata:
            say(f"{store}\n{_array_table(root, root.metadata)}")
        elif images := str(summary := _image_summary(root)):
            say(f"{store}  {_footprint(root)}\n{images}\n\n{_layout_table(root, summary)}")
        else:
            show(_tree(root, str(store)))
        for problem in problems:
            say(f"\n{_complaint(problem)}")
        if mend:
            files = counted(files_when_converted(root), "file")
            bound = f", in at most {files}" if root.is_counted else ""
            say(f"\nThis writes a copy with a better layout{bound}:\n  {mend}")
    if faults := [usage.fault for usage in root.walk() if usage.fault]:
        raise ShardwiseError("\n".join(faults))


def _facts(usage: Usage) -> dict[str, Any]:
    document = usage.node.document
    counts = {"files": usage.files, "folders": usage.folders, "stored_bytes": usage.nbytes}
    facts = {
        "path": usage.node.path,
        "node_type": "array" if is_array(document) else "group",
        "zarr_format": document["zarr_format"],
        **(counts if usage.is_counted else dict.fromkeys(counts)),
        "compression_ratio": usage.ratio,
    }
    if metadata := usage.metadata:
        facts |= {
            "shape": metadata.geometry.shape,
            "dtype": str(metadata.dtype),
            "dimension_names": metadata.dimension_names,
            "chunks": metadata.geometry.chunks,
            "shards": metadata.geometry.shards if metadata.index else None,
            "codecs": describe_codecs(metadata.codecs),
            "nbytes": math.prod(metadata.geometry.shape) * metadata.dtype.itemsize,
        }
    if not is_array(document):
        facts["members"] = list(map(_facts, usage.members))
    return facts | {"error": usage.fault}


def _source_facts(dataset: Dataset) -> dict[str, Any]:
    """A tree like that of `_facts`, of the nodes that a conversion would make."""
    facts: dict[str, dict[str, Any]] = {
        path: {"path": path, "node_type": "group", "attributes": attributes, "members": []}
        for path, attributes in dataset.groups.items()
    }
    for path, node in dataset.arrays.items():
        shape, dtype = node.cells.shape, node.cells.dtype
        facts[path] = {"path": path, "node_type": "array", "shape": shape, "dtype": str(dtype)}
        facts[path]["dimension_names"] = node.dimension_names
        facts[path]["nbytes"] = math.prod(shape) * dtype.itemsize
    for path in sorted(facts.keys() - {""}):
        facts[path.rpartition("/")[0]]["members"].append(facts[path])
    return facts[""]


def _image_summary(root: Usage) -> ImageSummary:
    groups, arrays = {}, {}
    for usage in root.walk():
        if metadata := usage.metadata:
            arrays[usage.node.path] = ArrayFacts(metadata.geometry.shape, metadata.dtype)
        elif not is_array(usage.node.document):
            groups[usage.node.path] = usage.node.document.get("attributes") or {}
    return ImageSummary(groups, arrays)


def _layout_table(root: Usage, summary: ImageSummary) -> str:
    """One row for all arrays that are stored alike, as the same level of each well is."""
    by_path = {usage.node.path: usage for usage in root.walk()}
    alike: dict[tuple[object, ...], list[Usage]] = {}
    for path in natsorted(summary.outside_tables(summary.arrays)):
        facts = _facts(by_path[path])
        layout = (facts["shape"], facts["dtype"], facts["chunks"], facts["shards"] or "none")
        alike.setdefault(layout, []).append(by_path[path])
    rows: list[tuple[object, ...]] = [
        ("array", "shape", "type", "chunks", "shards", "files", "size")
    ]
    for shared, usages in alike.items():
        files, nbytes = sum(u.files for u in usages), sum(u.nbytes for u in usages)
        stored = (f"{files:,}", format_size(nbytes)) if root.is_counted else ("?", "?")
        rows.append((printable(first_of([u.node.path for u in usages])), *shared, *stored))
    return text_table(rows)


def _array_table(usage: Usage, metadata: ArrayMetadata) -> str:
    facts, geometry = _facts(usage), metadata.geometry
    names = ", ".join(name or "?" for name in metadata.dimension_names or ())
    stored = f"{len(usage.shards):,} of" if usage.is_counted else "up to"
    stored += f" {geometry.shard_count:,} stored"
    chunks = f"{geometry.chunks}, {format_size(metadata.chunk_nbytes)} each"
    shards = f"{geometry.shards}, {counted(geometry.slots, 'chunk')} each, {stored}"
    rows = [
        ("format", f"Zarr v{metadata.zarr_format} array"),
        ("shape", f"{geometry.shape}, axes {names}" if names else geometry.shape),
        ("type", f"{metadata.dtype}, fill value {metadata.fill[()]}"),
        ("chunks", chunks if metadata.index else f"{chunks}, {stored}"),
        ("shards", shards if metadata.index else "none"),
        ("codecs", facts["codecs"]),
        ("in memory", format_size(facts["nbytes"])),
        ("stored", _footprint(usage)),
    ]
    return text_table(rows)


def _tree(usage: Usage, name: str) -> Tree:
    label = f"{name}  {_footprint(usage)}"
    if metadata := usage.metadata:
        geometry = metadata.geometry
        shards = f"shards {geometry.shards}" if metadata.index else "no shards"
        label += f"; {geometry.shape} {metadata.dtype}, chunks {geometry.chunks}, {shards}"
    tree = Tree(printable(label))
    members = natsorted(usage.members, key=lambda member: member.node.path)
    tree.children = [_tree(member, member.node.path.rpartition("/")[2]) for member in members]
    return tree


def _footprint(usage: Usage) -> str:
    if not usage.is_counted:
        return "files cannot be listed"
    parts = [counted(usage.files, "file"), counted(usage.folders, "folder")]
    ratio = [f"compression {usage.ratio:,.2f}×"] if usage.ratio else []
    return ", ".join([*parts, format_size(usage.nbytes), *ratio])


def _complaint(problem: Problem) -> str:
    first, *others = problem.arrays
    where = (
        f" in {counted(len(problem.arrays), 'array')}, such as {first}"
        if others
        else f" in {first}"
    )
    return f"{problem.kind.capitalize()}{where if first else ''}: {problem.message}"


def _mending_command(store: Store) -> str:
    source = PurePosixPath(str(store))
    target = f"{source.name.rsplit('.', 1)[0]}-sharded.zarr".lstrip("-")
    if store.holds(open_store(".", Access())):
        target = str(source.parent / target)
    return shlex.join(["shardwise", "convert", str(store), target])
