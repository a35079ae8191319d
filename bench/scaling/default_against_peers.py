"""batch-3d and write-all with shardwise's default codecs, checksum included."""

from bench.data import volume
from bench.harness import OURS, markdown_table, measure, milliseconds
from bench.workloads.reads import CROP_3D, batch
from bench.workloads.writes import write_everything


def run(folder):
    layout, rows = volume(32, "default"), []
    trials = {
        "batch-3d": lambda: batch(folder / "read", layout, CROP_3D),
        "write-all": lambda: write_everything(folder, layout),
    }
    for name, trial in trials.items():
        result = measure(trial(), rounds=5)
        ours, peer = (milliseconds(result.seconds[n]) for n in (OURS, result.best_peer))
        rows.append([name, ours, result.best_peer, peer, f"{result.ratio:.2f}"])
    return markdown_table(
        ["Default codecs", "shardwise, ms", "Best peer", "Peer, ms", "Ratio"], rows
    )
