"""Write the archives beside this file again, with `ncgen`, `nccopy` and GDAL on the PATH.

conda-forge has the programs in libnetcdf and libgdal-core. Each store in an archive is named after
the options that wrote it, and its array `v` holds `VALUES`. Those in `nccopy-types.zip` hold the
variables of `TYPES` instead.
"""

import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np

VALUES = np.arange(12 * 20).reshape(12, 20) % 97

BLOSC = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
NCCOPY = {
    "none": [],
    "deflate": ["-d", "4"],
    "deflate-shuffle": ["-d", "4", "-s"],
    "shuffle": ["-F", "v,2"],
    "fletcher32": ["-F", "v,3"],
    "fletcher32-shuffle-deflate": ["-F", "v,3|2|1,4"],
    "szip": ["-F", "v,4,32,8"],
    "bz2": ["-F", "v,307,9"],
    "zstd": ["-F", "v,32015,3"],
    "zstd-negative": ["-F", "v,32015,-3"],
    "zstd-shuffle": ["-F", "v,2|32015,3"],
    **{f"blosc-{name}": ["-F", f"v,32001,0,0,0,0,5,1,{n}"] for n, name in enumerate(BLOSC)},
    **{f"blosc-shuffle{n}": ["-F", f"v,32001,0,0,0,0,5,{n},1"] for n in (0, 2)},
}
GDAL = {
    **{name: [f"COMPRESS={name}"] for name in ("NONE", "ZLIB", "GZIP", "LZMA", "ZSTD", "LZ4")},
    **{f"BLOSC-{name}": ["COMPRESS=BLOSC", f"BLOSC_CNAME={name}"] for name in BLOSC},
    **{f"BLOSC-{how}": ["COMPRESS=BLOSC", f"BLOSC_SHUFFLE={how}"] for how in ("NONE", "BIT", "2")},
    "BLOSC-tuned": [
        "COMPRESS=BLOSC",
        "BLOSC_CLEVEL=9",
        "BLOSC_BLOCKSIZE=128",
        "BLOSC_NUM_THREADS=2",
    ],
    "ZLIB-9": ["COMPRESS=ZLIB", "ZLIB_LEVEL=9"],
    "GZIP-9": ["COMPRESS=GZIP", "GZIP_LEVEL=9"],
    "LZMA-tuned": ["COMPRESS=LZMA", "LZMA_PRESET=1", "LZMA_DELTA=2"],
    "ZSTD-tuned": ["COMPRESS=ZSTD", "ZSTD_LEVEL=3", "ZSTD_CHECKSUM=YES"],
    "LZ4-tuned": ["COMPRESS=LZ4", "LZ4_ACCELERATION=4"],
    "DELTA": ["FILTER=DELTA"],
    "DELTA-typed": ["COMPRESS=ZLIB", "FILTER=DELTA", "DELTA_DTYPE=<i2"],
    "F": ["CHUNK_MEMORY_LAYOUT=F", "COMPRESS=GZIP"],
    "slash": ["DIM_SEPARATOR=/"],
    "dot": ["DIM_SEPARATOR=."],
}
TYPES = """netcdf in { dimensions: t = 4; s = 3; variables:
    float marked(t); marked:_FillValue = -9999.f;
    double gaps(t); gaps:_FillValue = NaN;
    short packed(t); packed:_FillValue = -99s; packed:scale_factor = 0.5f;
    byte signed(t); ubyte flags(t); string names(t);
    char codes(t, s); char padded(t, s); padded:_FillValue = " ";
data:
    marked = 1, _, 3, 4; gaps = 1, _, 3, 4; packed = 2, _, 6, 8;
    signed = -1, 2, 3, 4; flags = 1, 2, 3, 200; names = "one", "two", "three", "four";
    codes = "ab", "c", "def", "g"; padded = "ab", "c", "def", "g";
}"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        print("Refused:", *command[1:], done.stderr)
    return not done.returncode


def write_with_nccopy(scratch):
    numbers = ", ".join(map(str, VALUES.ravel()))
    (scratch / "in.cdl").write_text(
        "netcdf in { dimensions: y = 12; x = 20; variables: int v(y, x); v:_ChunkSizes = 8, 20; "
        f"data: v = {numbers}; }}"
    )
    run("ncgen", "-4", "-o", scratch / "in.nc", scratch / "in.cdl")
    for name, options in NCCOPY.items():
        for mode in ("zarr", "nczarr"):
            store = scratch / f"{mode}-{name}"
            if run("nccopy", *options, scratch / "in.nc", f"file://{store}#mode={mode},file"):
                yield store


def write_types_with_nccopy(scratch):
    (scratch / "in.cdl").write_text(TYPES)
    run("ncgen", "-4", "-o", scratch / "in.nc", scratch / "in.cdl")
    for name in ("none", "deflate-shuffle"):
        store = scratch / name
        if run("nccopy", *NCCOPY[name], scratch / "in.nc", f"file://{store}#mode=nczarr,file"):
            yield store


def write_with_gdal(scratch):
    header = "ncols 20\nnrows 12\nxllcorner 0\nyllcorner 0\ncellsize 1"
    np.savetxt(scratch / "in.asc", VALUES, "%d", header=header, comments="")
    for name, options in GDAL.items():
        for version in (2, 3):
            store = scratch / f"v{version}-{name}"
            every = [*options, f"FORMAT=ZARR_V{version}", "ARRAY_NAME=v", "BLOCKSIZE=8,20"]
            flags = [word for option in every for word in ("-co", option)]
            if run(
                "gdal_translate", "-of", "Zarr", "-ot", "Int16", *flags, scratch / "in.asc", store
            ):
                yield store


if __name__ == "__main__":
    for writer, write in [
        ("nccopy", write_with_nccopy),
        ("nccopy-types", write_types_with_nccopy),
        ("gdal", write_with_gdal),
    ]:
        name = Path(__file__).with_name(f"{writer}.zip")
        with (
            tempfile.TemporaryDirectory() as folder,
            zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for store in write(Path(folder)):
                for file in sorted(filter(Path.is_file, store.rglob("*"))):
                    archive.write(file, file.relative_to(folder))
