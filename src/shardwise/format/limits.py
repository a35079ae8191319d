"""The most that we accept. Stored metadata is untrusted, and must not make us allocate at will."""

MAX_METADATA_BYTES = 256 << 20
MAX_METADATA_DEPTH = 100
MAX_RANK = 32
MAX_CHUNK_BYTES = 2000 << 20  # Blosc and LZ4 count bytes in 31 bits.
MAX_CHUNKS_PER_SHARD = 1 << 24
MAX_CHUNKS = 1 << 62
MAX_AXIS_LENGTH = 1 << 61
