"""Pictures of what a crop reads, and of the planner's choice."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import ArgumentError, needs_extra
from shardwise.format.geometry import Box, Shape, ceil_div
from shardwise.layout.choose import Layout, best_layouts, layout_with, with_fewer_files

_CHUNK, _SHARD, _CROP = "#56b4e9", "#ffffff", "#ffb000"


def draw_footprint(
    path: Path, pixels: NDArray[Any], chunks: Shape, shards: Shape, crop: Box
) -> None:
    """Draw the plane through the crop's middle, with both grids and the chunks that are decoded."""
    with needs_extra("plot"):
        from matplotlib.figure import Figure
        from matplotlib.patches import Rectangle

    plane = pixels[tuple((part.start + part.stop) // 2 for part in crop[:-2])].astype(float)
    height, width = plane.shape
    low, high = np.percentile(np.nan_to_num(plane, posinf=0, neginf=0), [1, 99.8])
    figure = Figure(figsize=(6.4, 6.8), layout="constrained")
    axes = figure.add_subplot(xlabel="x", ylabel="y", title="What one crop reads")
    axes.imshow(plane, cmap="gray", vmin=low, vmax=high, extent=(0, width, height, 0))
    for block, color, line, name in [(chunks, _CHUNK, 0.6, "chunk"), (shards, _SHARD, 2, "shard")]:
        label = f"{name}s of {block[-2]} × {block[-1]}"
        axes.hlines(range(0, height, block[-2]), 0, width, color, linewidth=line, label=label)
        axes.vlines(range(0, width, block[-1]), 0, height, color, linewidth=line)

    decoded = [
        slice(part.start // size * size, ceil_div(part.stop, size) * size)
        for part, size in zip(crop[-2:], chunks[-2:], strict=True)
    ]
    styles: list[dict[str, Any]] = [
        {"label": "chunks decoded", "color": _CHUNK, "alpha": 0.35},
        {"label": "the crop", "color": _CROP, "fill": False, "linewidth": 2, "zorder": 3},
    ]
    for (y, x), style in zip([decoded, list(crop[-2:])], styles, strict=True):
        axes.add_patch(Rectangle((x.start, y.start), x.stop - x.start, y.stop - y.start, **style))
    axes.set(xlim=(0, width), ylim=(height, 0))
    figure.legend(loc="outside lower center", ncols=2, facecolor="0.2", labelcolor="white")
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise ArgumentError(f"--plot {path}: {error}") from error


_CHUNK_SIZES = [1 << power for power in range(12, 31, 2)]
_SHARD_SIZES = [1 << power for power in range(18, 31, 2)]


def plot_plan(layout: Layout, path: Path) -> None:
    with needs_extra("plot"):
        from matplotlib import rc_context
        from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.6), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ArgumentError(f"--plot: {path} needs an ending such as .png, .svg or .pdf.")
    axes = figure.add_subplot(xscale="log", yscale="log")
    for label, layouts, style in [
        ("one file per chunk, chunks of each size", _unsharded(layout), "o-"),
        (f"chunks {layout.chunks}, shards of each size", _sharded(layout), "s-"),
        (f"the plan: shards {layout.shards}", [layout], "k*"),
    ]:
        files, milliseconds = zip(
            *((float(o.files), o.seconds * 1e3) for o in layouts), strict=True
        )
        axes.plot(files, milliseconds, style, label=label, markersize=14 if "*" in style else 4)
    axes.set(xlabel="files", ylabel="modelled time of a read (ms)")
    axes.set_title(f"{layout.needs.shape} on {layout.needs.storage.kind} storage")
    figure.legend(loc="outside lower center")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _unsharded(layout: Layout) -> list[Layout]:
    needs = replace(layout.needs.without_writes(), shards=None)
    return best_layouts([replace(needs, min_chunk_bytes=nbytes) for nbytes in _CHUNK_SIZES])


def _sharded(layout: Layout) -> list[Layout]:
    needs = layout.needs
    storages = (replace(needs.storage, max_shard_bytes=nbytes) for nbytes in _SHARD_SIZES)
    smaller = [layout_with(replace(needs, storage=storage), layout.chunks) for storage in storages]
    return [*smaller, *with_fewer_files(smaller[-1])]
