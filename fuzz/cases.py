"""Each case follows from the seed and its number. Damaged input may raise only our own errors."""

import faulthandler
import functools
import io
import itertools
import shutil
import sys
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import samples
import zarr
from mutations import mutated_bytes, mutated_json, nearby_number
from numpy.testing import assert_array_equal

import shardwise as sw
from shardwise.array import stored_of

COMPRESSORS = [None, "zstd", "gzip", "blosc-lz4", "blosc-zstd", "auto", "fast"]
HANG_SECONDS = 120


@functools.cache
def all_of(kind):
    return list(kind())


def placed(random, files, folder):
    """The kernel reads files and buffers by different paths."""
    if random.randrange(3):
        return samples.Memory(files)
    shutil.rmtree(folder / "data", ignore_errors=True)
    for key, data in files.items():
        (folder / "data" / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / "data" / key).write_bytes(data)
    return folder / "data"


def selection(random, shape):
    def along(length):
        start, stop = sorted(random.randint(0, min(length, 400)) for _ in range(2))
        steps = [slice(start, stop), slice(start, stop, 3), slice(stop, start, -2)]
        return random.choice([*steps, min(start, length - 1)] if length else steps)

    sel = [along(length) for length in shape]
    if shape and shape[0] and not random.randrange(4):
        sel[0] = [random.randrange(shape[0]) for _ in range(5)]
    return tuple(sel)


def use(random, node):
    if isinstance(node, sw.Group):
        for member in node.values():
            use(random, member)
        return
    stored = stored_of(node)
    # Chunks and indexes within the limits may take gigabytes, which is slow and no fault.
    if stored.metadata.chunk_nbytes > 1 << 22 or stored.geometry.slots > 1 << 16 or node.ndim > 3:
        return
    sel = selection(random, node.shape) if node.size > 1e5 or random.randrange(3) else ...
    if random.randrange(4) or not stored.store.access.write or stored.metadata.zarr_format == 2:
        node[sel]
    else:
        node[sel] = node.fill_value if random.randrange(2) else np.zeros((), node.dtype)


def chunk(random, folder):
    files = random.choice(all_of(samples.single_chunks))
    files = files | {"c/0/0": mutated_bytes(random, files["c/0/0"])}
    use(random, sw.open(placed(random, files, folder), "r+", fsync=False))


def index(random, folder):
    files = random.choice(all_of(samples.single_shards))
    shard = bytearray(files["c/0/0"])
    table = 0 if b'"start"' in files["zarr.json"] else len(shard) - 6 * 16
    for _ in range(random.randint(1, 3)):
        field = slice(at := table + 8 * random.randrange(12), at + 8)
        number = nearby_number(random, int.from_bytes(shard[field], "little"), len(shard))
        shard[field] = (number % (1 << 64)).to_bytes(8, "little")
    files = files | {"c/0/0": bytes(shard) if random.randrange(5) else mutated_bytes(random, shard)}
    use(random, sw.open(placed(random, files, folder), "r+", fsync=False))


def metadata(random, folder):
    files = random.choice(all_of(samples.small_arrays))
    key = "zarr.json" if "zarr.json" in files else ".zarray"
    if random.randrange(8):
        files = samples.with_document(files, key, functools.partial(mutated_json, random))
    else:
        files = files | {key: mutated_bytes(random, files[key])}
    use(random, sw.open(samples.Memory(files), "r+"))


def consolidated(random, folder):
    files = random.choice(all_of(samples.hierarchies))
    key = "zarr.json" if "zarr.json" in files else ".zmetadata"
    store = samples.Memory(
        samples.with_document(files, key, functools.partial(mutated_json, random))
    )
    store.access = samples.Access()
    use(random, sw.open(store))


def archive(random, folder):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as packed:
        for key, data in random.choice(all_of(samples.hierarchies)).items():
            packed.writestr(zipfile.ZipInfo(key), data, random.choice([0, 0, 8, 12, 14]))
    (folder / "data.zip").unlink(missing_ok=True)
    (folder / "data.zip").write_bytes(mutated_bytes(random, content.getvalue()))
    use(random, sw.open(folder / "data.zip"))


def valid(random, folder):
    """Any layout and selection gives NumPy's values, and no error at all."""
    shape = [random.randint(1, 40) for _ in range(random.randint(1, 3))]
    chunks = [random.randint(max(1, length // 4), length + 3) for length in shape]
    values = np.random.default_rng(random.getrandbits(32)).integers(0, 9, shape)
    values = values.astype(random.choice(["u1", "i2", "f4", "f8", "c16"]))
    shutil.rmtree(folder / "data", ignore_errors=True)
    try:
        array = sw.create_array(
            folder / "data/array",
            data=values,
            chunks=chunks,
            shards=[length * random.randint(2, 3) for length in chunks],
            compressors=random.choice(COMPRESSORS),
            fsync=False,
        )
        for _ in range(3):
            sel = selection(random, shape)
            array[sel] = values[sel] = random.randrange(3)
            sel = selection(random, shape)
            assert_array_equal(array[sel], values[sel], strict=True)
        corner, crop = [random.randrange(-3, length) for length in shape], [4] * len(shape)
        window = tuple(slice(at + 3, at + 7) for at in corner)
        expected = np.pad(values, 3, "edge")[window]
        assert_array_equal(array.read_crops([corner], crop, pad="edge")[0], expected)
        if values.dtype.kind != "c":
            stats = sw.build_stats(array, over=[(0,)], keep=("mean", "std", "max"), fsync=False)
            sel = slice(random.randrange(shape[0]), None)
            assert_array_equal(stats.sum(sel, axis=0), values[sel].sum(axis=0))
    except sw.ShardwiseError as error:
        raise AssertionError("valid input was refused") from error


def content(random, folder):
    """Whatever the default encoder makes of a chunk, both we and zarr-python decode."""
    rng, dtype = np.random.default_rng(random.getrandbits(32)), random.choice(["u1", "u2", "u4"])
    length = random.choice([1024, 16384, 32768, random.randrange(1, 70_000)]) + random.randrange(2)
    period = rng.integers(random.choice([2, 9, 200, 1 << 32]), size=random.randint(1, 2 * length))
    values = np.resize(period.repeat(random.choice([1, 1, 5, 40])), length).astype(dtype)
    shutil.rmtree(folder / "data", ignore_errors=True)
    array = sw.create_array(folder / "data", data=values, chunks=[length], shards=None, fsync=False)
    assert_array_equal(array[...], values)
    assert_array_equal(zarr.open_array(folder / "data", mode="r")[...], values)


CASES = [*[chunk] * 12, *[index] * 4, *[metadata] * 4, consolidated, archive, valid, content]


def fuzz(folder, seed, numbers):
    """Count the cases of each kind that were accepted and refused."""
    outcomes = Counter()
    with warnings.catch_warnings(action="ignore"), open(folder / "case", "wb", 0) as note:
        for number in numbers:
            note.seek(0)
            note.write(b"%d" % number)
            case = CASES[number % len(CASES)]
            try:
                case(Random(f"{seed} {number}"), folder)
                outcomes[case.__name__, "accepted"] += 1
            except sw.ShardwiseError:
                outcomes[case.__name__, "refused"] += 1
    return outcomes


def numbers_for(seconds, first):
    end = time.monotonic() + seconds
    for number in itertools.count(first):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        yield number
        if time.monotonic() > end:
            return


def main(folder, seconds, seed, first):
    if not Path(sw.__file__).is_relative_to(folder):
        sys.exit(f"{sw.__file__} hides the sanitized build. Use an install that is not editable.")
    outcomes = fuzz(Path(folder), int(seed), numbers_for(float(seconds), int(first)))
    for name in dict.fromkeys(case.__name__ for case in CASES):
        print(f"{name}: {outcomes[name, 'accepted']} accepted, {outcomes[name, 'refused']} refused")
    print(f"No fault in {outcomes.total()} cases with seed {seed}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
