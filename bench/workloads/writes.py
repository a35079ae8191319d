"""Writes of a whole array into an empty one, without fsync."""

from bench import peers
from bench.data import PLANES, pixels, volume
from bench.harness import OURS, workload
from bench.writers import assigning_peers, in_transaction, open_ours, writing
from shardwise.format.geometry import whole_box


def write_everything(folder, layout):
    values = pixels(layout.shape, layout.dtype)

    def assign(array):
        array[whole_box(layout.shape)] = values

    def by_reference(array):
        array.write(values, can_reference_source_data_indefinitely=True).result()

    writers = {
        OURS: (open_ours, assign),
        "tensorstore": (peers.open_tensorstore, assign),
        "tensorstore, no copy": (peers.open_tensorstore, by_reference),
        "tensorstore, transaction": (peers.open_tensorstore, in_transaction(assign)),
        "tensorstore, no copy, transaction": (peers.open_tensorstore, in_transaction(by_reference)),
    }
    writers |= {name: (opener, assign) for name, opener in assigning_peers().items()}
    return writing(folder / "target", layout, values, writers)


@workload("write-all", first=1, goal=1.6)
def write_all(folder):
    yield write_everything(folder, volume(32, "blosc-lz4"))


@workload("write-planes", first=1, goal=2.5)
def write_planes(folder):
    yield write_everything(folder, PLANES)
