"""The table of file formats, and how a file's content tells which one it has."""

import pkgutil
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import MissingExtraError, needs_extra

_HEAD_BYTES = 4096
_HDF5_MARK = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[bytes, Path], bool]  # By the start of a file, and if need be its rest.
    # By these a file counts even if its start is damaged, and so is never passed over as a note.
    suffixes: tuple[str, ...]
    reader: str  # "module:function" in this package, imported only when it is needed.
    extra: str = ""
    # The reader of images turns one path into an `ImageFile`; any other, paths into a `Dataset`.
    holds_images: bool = True
    python: tuple[int, int] = (3, 11)  # The oldest that the reader's library runs on.

    def load_reader(self) -> Any:
        if sys.version_info < self.python:
            raise MissingExtraError(
                f"{self.name} files need Python {self.python[0]}.{self.python[1]} or later, and "
                f'this is {platform.python_version()}. There, run: pip install ".[{self.extra}]"'
            )
        with needs_extra(self.extra):
            return pkgutil.resolve_name(f"{__package__}.{self.reader}")


def _starts_with(*marks: bytes) -> Callable[[bytes, Path], bool]:
    return lambda head, path: head.startswith(marks)


def _is_tiff(head: bytes, path: Path) -> bool:
    """The companion file of an OME-TIFF set counts too."""
    is_companion = b"<OME" in head and head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<")
    return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")) or (
        is_companion and b"FileName=" in path.read_bytes()
    )


def _is_lif(head: bytes, path: Path) -> bool:
    return head.startswith(b"\x70\0\0\0") and head[8:9] == b"\x2a"


def _is_mrc(head: bytes, path: Path) -> bool:
    return head[208:212] in (b"MAP ", b"MAP\0") and b"\0" in head[:16]


def _is_hdf5(head: bytes, path: Path) -> bool:
    """A user block of 512 bytes, or twice that and so on, may come first, as in MATLAB's files."""
    with path.open("rb") as file:
        offset = 0
        while (mark := file.read(len(_HDF5_MARK))) and mark != _HDF5_MARK:
            file.seek(offset := max(512, 2 * offset))
    return bool(mark)


def _is_imaris(head: bytes, path: Path) -> bool:
    return _is_hdf5(head, path) and "ImarisDataSet" in _root_attributes(path)


def _is_netcdf(head: bytes, path: Path) -> bool:
    """A netCDF-4 file is HDF5 as well, so a suffix of either decides between the two."""
    if head.startswith((b"CDF\1", b"CDF\2", b"CDF\5")):
        return True
    if not _is_hdf5(head, path) or path.suffix.lower() in HDF5.suffixes:
        return False
    marks = {"_NCProperties", "_nc3_strict", "_Netcdf4Dimid"}
    return path.suffix.lower() in NETCDF.suffixes or bool(marks & _root_attributes(path))


def _root_attributes(path: Path) -> set[str]:
    """The names of those of an HDF5 file and of its members. The reader reports any failure."""
    with suppress(ImportError, OSError, KeyError, RuntimeError):
        import h5py

        with h5py.File(path, "r") as file:
            return set(file.attrs).union(*(getattr(file.get(n), "attrs", ()) for n in file))
    return set()


TIFF = Format("TIFF", _is_tiff, (".tif", ".tiff", ".btf"), "tiff:read_tiff", "tiff")
NETCDF = Format(
    "netCDF",
    _is_netcdf,
    (".nc", ".nc4"),
    "netcdf.read_netcdf:open_netcdf",
    "xarray",
    holds_images=False,
)
HDF5 = Format(
    "HDF5",
    _is_hdf5,
    (".h5", ".hdf5", ".he5"),
    "netcdf.read_hdf5:open_hdf5",
    "hdf5",
    holds_images=False,
)

# The first that recognises a file counts.
FORMATS = (
    TIFF,
    Format("ND2", _starts_with(b"\xda\xce\xbe\x0a"), (".nd2",), "nd2:read_nd2", "microscopy"),
    Format(
        "CZI", _starts_with(b"ZISRAWFILE"), (".czi",), "czi:read_czi", "microscopy", python=(3, 12)
    ),
    Format("LIF", _is_lif, (".lif",), "lif:read_lif", "microscopy", python=(3, 12)),
    Format(".npy", _starts_with(b"\x93NUMPY"), (".npy",), "npy:open_npy", holds_images=False),
    Format("MRC", _is_mrc, (".mrc", ".mrcs"), "mrc:read_mrc", "microscopy"),
    Format("Imaris", _is_imaris, (".ims",), "imaris:read_imaris", "microscopy"),
    NETCDF,
    HDF5,
)
FORMAT_NAMES = f"{', '.join(f.name for f in FORMATS[:-1])} or {FORMATS[-1].name}"


def format_of(path: Path) -> Format | None:
    if not path.is_file():
        return None if path.is_dir() else format_by_suffix(path)
    head = _head(path)
    return next((f for f in FORMATS if f.recognises(head, path)), format_by_suffix(path))


def format_by_suffix(path: Path) -> Format | None:
    return next((f for f in FORMATS if path.suffix.lower() in f.suffixes), None)


def is_zip(path: Path) -> bool:
    if path.is_file() and _head(path).startswith(b"PK"):
        return True
    return path.suffix.lower() in (".zip", ".ozx") and not format_of(path)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
