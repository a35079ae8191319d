/* Why work on a chunk failed. A positive value below SW_DAMAGED is an errno. */
#pragma once

enum {
    SW_OK = 0,
    SW_DAMAGED = 1000,
    SW_TRUNCATED,
    SW_BAD_CHECKSUM,
    SW_BAD_LENGTH,
    SW_BAD_FRAME,
    SW_BAD_STREAM,
    SW_BAD_SHARD = 2000, /* From here on, the shard as a whole is damaged. */
    SW_EMPTY_SHARD,
    SW_SHORT_SHARD,
    SW_BAD_INDEX_CHECKSUM,
    SW_BAD_INDEX_ENTRY,
};

static inline const char *sw_damage(int status) {
    switch (status) {
    case SW_TRUNCATED: return "its bytes end early";
    case SW_BAD_CHECKSUM: return "its CRC-32C checksum does not match";
    case SW_BAD_LENGTH: return "its length does not fit the chunk's shape";
    case SW_BAD_FRAME: return "its Blosc frame is malformed";
    default: return "it does not decompress";
    }
}
