/* A piece is a set of cells that moves between one decoded chunk and an array in memory. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

enum { SW_MAX_RANK = 32 };

/* Bytes worth handing to another thread when they only have to be moved. */
enum { SW_SHARED_BYTES = 512 << 10 };

/* One loop of a nest, which either takes even steps or follows two tables of byte offsets. */
typedef struct {
    int64_t chunk_step, array_step;
    const int64_t *chunk_at, *array_at;
} sw_loop;

/* Pieces that share their loops, outermost first. A row of the table holds the columns below,
 * then each loop's count, then each loop's first place in its tables. */
enum { SW_KEY, SW_CHUNK_OFFSET, SW_ARRAY_OFFSET, SW_COUNTS };
typedef struct {
    const int64_t *rows;
    int64_t row_count, itemsize;
    int depth;
    sw_loop loops[SW_MAX_RANK];
} sw_pieces;

static inline const int64_t *sw_row(const sw_pieces *pieces, int64_t number) {
    return pieces->rows + number * (SW_COUNTS + 2 * pieces->depth);
}

/* A piece with its loops fused where memory allows, innermost first, around `run` bytes. */
typedef struct {
    int64_t chunk_offset, array_offset, run, nbytes;
    int depth;
    int64_t counts[SW_MAX_RANK];
    sw_loop loops[SW_MAX_RANK];
} sw_piece;

typedef struct { int64_t start, stop; } sw_span;

/* Whether every piece has cells, ascends in its chunk, and lies within both `chunk` and `array`.
 * `table_lengths` has a length for each loop that follows tables. */
bool sw_pieces_fit(const sw_pieces *pieces, const int64_t *table_lengths, sw_span chunk,
                   sw_span array);

void sw_load_piece(const sw_pieces *pieces, int64_t number, sw_piece *piece);

/* The smallest span of the chunk that holds the piece. */
sw_span sw_piece_span(const sw_piece *piece);

/* Widen `wanted[n]`, for each block n of the chunk, to hold the piece's bytes in that block.
 * A block's span counts from the start of the chunk, and is empty while its stop is 0. */
void sw_mark_blocks(const sw_piece *piece, int64_t blocksize, sw_span *wanted);

void sw_scatter(const sw_piece *piece, const uint8_t *chunk, uint8_t *array);
void sw_gather(const sw_piece *piece, uint8_t *chunk, const uint8_t *array);
void sw_fill(const sw_piece *piece, const uint8_t *item, int64_t itemsize, uint8_t *array);
