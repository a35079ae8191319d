"""Options that several commands take, and shapes as people type them."""

import json
import re
from typing import Annotated, Any

import typer

from shardwise.errors import ArgumentError
from shardwise.format.axes import PerAxis
from shardwise.layout.read_patterns import PRESETS

Memory = Annotated[str, typer.Option(metavar="SIZE", help="The memory to use, such as 512MB.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with an interrupted run.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier run wrote.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")]
SourceOptions = Annotated[
    list[str] | None,
    typer.Option("--source-option", metavar="K=V", help="A storage option for the source's URL."),
]
TargetOptions = Annotated[
    list[str] | None,
    typer.Option("--target-option", metavar="K=V", help="A storage option for the target's URL."),
]


def parse_shape(text: str, option: str) -> int | tuple[int, ...] | dict[str, int]:
    """`64,64`, `64x64` or `(64, 64)`; `y=64,x=64` by axis; or one number for every axis."""
    inside = text.strip().strip("()[]{}").strip()
    if re.fullmatch(r"\d+", inside) and inside == text.strip():
        return int(inside)
    if re.fullmatch(r"\d+((\s*[,xX×]\s*|\s+)\d+)*\s*,?", inside):
        return tuple(map(int, re.findall(r"\d+", inside)))
    pairs = [
        re.fullmatch(r"""\s*['"]?(.+?)['"]?\s*[=:]\s*(\d+)\s*""", part)
        for part in inside.rstrip(",").split(",")
    ]
    by_axis = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(by_axis) != len(pairs):
        raise ArgumentError(f"{option}: {text!r} is not a shape such as 64,64 or y=64,x=64.")
    return by_axis


def parse_storage_options(pairs: list[str] | None) -> dict[str, Any] | None:
    options = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not equals:  # The text may be a secret, so it is not repeated.
            raise ArgumentError("A storage option must have the form NAME=VALUE.")
        is_flag = value.lower() in ("true", "false")
        options[name.strip()] = json.loads(value.lower()) if is_flag else value
    return options or None


ChunksOption = Annotated[
    str, typer.Option(metavar="SHAPE", help="The unit of reading, such as 1,64,64; or keep.")
]
ShardsOption = Annotated[str, typer.Option(metavar="SHAPE", help="The shape of one file; or none.")]
CompressorOption = Annotated[
    str, typer.Option(metavar="CODEC", help="Such as zstd:3 or blosc-lz4,crc32c; or keep.")
]
ReadsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--reads",
        metavar="SHAPE[@WEIGHT]",
        help=f"What will be read: a shape such as y=224,x=224, or one of {', '.join(PRESETS)}. "
        "May be repeated; the weight says how often.",
    ),
]
WritesOption = Annotated[
    str | None,
    typer.Option(
        "--writes",
        metavar="SHAPE",
        help="What one writer owns, such as time=1. No shard spans two.",
    ),
]
MaxFilesOption = Annotated[
    int | None,
    typer.Option("--max-files", metavar="N", help="The most files in all, metadata included."),
]


AxesOption = Annotated[
    str | None,
    typer.Option(
        "--axes", metavar="LETTERS", help="The source's own axes in order, such as tzcyx."
    ),
]
ScaleOption = Annotated[
    str | None,
    typer.Option(
        "--scale",
        metavar="STEPS",
        help="Such as z=0.5,y=170nm,x=170nm,t=5min. Bare numbers are micrometres or seconds.",
    ),
]
ChannelsOption = Annotated[
    str | None,
    typer.Option("--channels", metavar="NAMES", help="The channels' names, such as DAPI,GFP."),
]
PatternOption = Annotated[
    str | None,
    typer.Option(
        "--pattern",
        metavar="PATTERN",
        help="What the files' names mean, such as '*_{well}_F{field}_Z{z}_C{c}.tif'.",
    ),
]


def parse_meaning(
    axes: str | None, scale: str | None, channels: str | None, pattern: str | None
) -> dict[str, Any]:
    """The flags that say what a source means, as the arguments of `open_source` that are given."""
    meaning: dict[str, Any] = {"axes": axes, "pattern": pattern}
    if scale is not None:
        pairs = [re.split("[=:]", part) for part in _listed(scale)]
        meaning["scale"] = {_bare(pair[0]): _bare(pair[-1]) for pair in pairs if len(pair) == 2}
        if not pairs or len(meaning["scale"]) < len(pairs):
            raise ArgumentError(
                f"--scale: {scale!r} is not one step for each axis, such as z=0.5,y=170nm,x=170nm."
            )
    if channels is not None:
        meaning["channels"] = list(map(_bare, _listed(channels)))
    return {name: value for name, value in meaning.items() if value is not None}


def _listed(text: str) -> list[str]:
    """The parts between commas, with or without brackets round them all."""
    inside = re.sub(r"^[\[{](.*)[\]}]$", r"\1", text.strip()).rstrip(", ")
    return inside.split(",") if inside else []


def _bare(text: str) -> str:
    return text.strip().strip("'\"")


def parse_layout(
    chunks: str, shards: str, reads: list[str] | None, writes: str | None, max_files: int | None
) -> dict[str, Any]:
    """The flags that choose a layout, as arguments of `convert` and `reshard`."""
    return {
        "chunks": _shape_or(chunks, "--chunks", {"auto": "auto", "keep": "keep"}),
        "shards": _shape_or(shards, "--shards", {"auto": "auto", "none": None}),
        "reads": parse_reads(reads),
        "writes": parse_writes(writes),
        "max_files": max_files,
    }


def _shape_or(text: str, option: str, words: dict[str, str | None]) -> Any:
    word = text.strip().lower()
    return words[word] if word in words else parse_shape(text, option)


def parse_reads(texts: list[str] | None) -> list[tuple[PerAxis | str, float]] | None:
    """Shapes and presets, each with an optional weight: `1,512,512@9` or `planes@9,series`."""
    reads = []
    for text in ";".join(texts).split(";") if texts else ():
        are_presets = re.fullmatch(r"([A-Za-z _-]+(@[^,]*)?(,|$))+", text)
        parts = text.split(",") if are_presets else [text]
        reads += [_parse_read(part) for part in parts]
    return reads or None


def parse_writes(text: str | None) -> PerAxis | None:
    return None if text is None else parse_shape(text, "--writes")


def _parse_read(text: str) -> tuple[PerAxis | str, float]:
    what, at, weight = text.partition("@")
    read = parse_shape(what, "--reads") if re.search(r"\d", what) else what.strip()
    try:
        return read, float(weight) if at else 1.0
    except ValueError:
        raise ArgumentError(f"--reads: the weight in {text!r} is not a number.") from None
