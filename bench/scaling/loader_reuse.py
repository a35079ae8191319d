"""Crops per second from `CropLoader(reuse=16)`, against the best peer, which decodes each crop."""

from bench.harness import OURS, markdown_table, measure
from bench.workloads.tiles import BATCH_SIZE, BATCHES, loading

# Enough for several shuffle buffers. The peers' rate does not depend on their number of batches.
OUR_BATCHES = 128


def run(folder):
    trial = loading(folder, batches=OUR_BATCHES, reuse=16)
    trial.limit = None
    result = measure(trial, rounds=3)
    ours = BATCH_SIZE * OUR_BATCHES / result.seconds[OURS]
    theirs = BATCH_SIZE * BATCHES / result.seconds[result.best_peer]
    row = [f"{ours:,.0f}", result.best_peer, f"{theirs:,.0f}", f"**{ours / theirs:.1f}**"]
    return markdown_table(["Crops/s with reuse=16", "Best peer", "Crops/s", "Ratio"], [row])
