"""Small arrays on S3, and faults to put in their way."""

import itertools
from datetime import timedelta

import zarr
from numpy.testing import assert_array_equal
from zarr.storage import ObjectStore

import shardwise as sw

QUICK = {"backoff": {"init_backoff": timedelta(milliseconds=1)}}


def create(s3, values=None, chunks=(4, 4), shards=(8, 8), options=None, **settings):
    options = s3.options | QUICK | (options or {})
    return sw.create_array(
        s3.url, data=values, chunks=chunks, shards=shards, storage_options=options, **settings
    )


def reopen(s3, mode="r+", **options):
    return sw.open(s3.url, mode, storage_options=s3.options | QUICK | options)


def assert_stored(s3, expected):
    """zarr-python is the judge."""
    array = zarr.open_array(ObjectStore(s3.obstore(), read_only=True), mode="r")
    assert_array_equal(array[...], expected, strict=True)


def once(fault, method, ending, *, skip=0):
    """A fault for one request whose path has that ending. A function is called to give it."""
    counter = itertools.count(-skip)

    def decide(request):
        if request.method == method and request.path.endswith(ending) and next(counter) == 0:
            return fault() if callable(fault) else fault
        return None

    return decide


def both(*faults):
    return lambda request: next(filter(None, (fault(request) for fault in faults)), None)
