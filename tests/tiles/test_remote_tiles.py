import numpy as np
import zarr
from numpy.testing import assert_array_equal
from support.arrays import counting

import shardwise as sw


def test_the_whole_loop_runs_on_s3(s3):
    expected, options = counting((30, 21)), {"storage_options": s3.options}
    source = sw.create_array(f"{s3.url}/in", data=expected, chunks=4, shards=8, **options)
    [(crops, origins)] = sw.CropLoader(source, 5, batch_size=4, batches=1, origins=True)
    assert_array_equal(crops, [expected[y : y + 5, x : x + 5] for y, x in origins])

    target = f"{s3.url}/out"
    sw.map_tiles(np.negative, source, target, tile=7, overlap=2, blend="linear", **options)
    expected = -expected
    with sw.TileWriter(target, **options) as writer:
        writer[3:20, 5:] = expected[3:20, 5:] = 7
    store = zarr.storage.ObjectStore(s3.obstore(), read_only=True)
    assert_array_equal(zarr.open_array(store, path="out", mode="r")[...], expected, strict=True)
    assert len(s3.keys()) == 2 * (12 + 1)
