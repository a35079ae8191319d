"""A picture of the planner's choice: files against the cost of a read."""

from dataclasses import replace
from pathlib import Path

from shardwise.errors import ArgumentError
from shardwise.extras import needs_extra
from shardwise.format.layout import Layout, best_layouts, layout_with, with_fewer_files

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
