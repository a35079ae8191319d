#include "pieces.h"

#include "bytes.h"
#include "pool.h"

/* Wide enough that no sum of a row's offsets overflows. */
typedef struct { __int128 least, most; } reach;

static bool reaches_within(reach reach, int64_t itemsize, sw_span span) {
    return reach.least >= span.start && reach.most + itemsize <= span.stop;
}

/* Widen both reaches by one loop. False if it leaves its tables, or descends in the chunk. */
static bool follow(const sw_loop *loop, int64_t first, int64_t count, int64_t table_length,
                   reach *chunk, reach *array) {
    if (count < 1 || count > 1LL << 56) return false;
    if (!loop->chunk_at) {
        chunk->most += (__int128)(count - 1) * loop->chunk_step;
        *(loop->array_step < 0 ? &array->least : &array->most) +=
            (__int128)(count - 1) * loop->array_step;
        return loop->chunk_step >= 0;
    }
    if (first < 0 || count > table_length - first) return false;
    const int64_t *chunk_at = loop->chunk_at + first, *array_at = loop->array_at + first;
    int64_t least = array_at[0], most = least;
    bool ascends = true;
    for (int64_t n = 1; n < count; n++) {
        ascends &= chunk_at[n - 1] <= chunk_at[n];
        least = sw_min(least, array_at[n]), most = sw_max(most, array_at[n]);
    }
    chunk->least += chunk_at[0], chunk->most += chunk_at[count - 1];
    array->least += least, array->most += most;
    return ascends;
}

bool sw_pieces_fit(const sw_pieces *pieces, const int64_t *table_lengths, sw_span chunk,
                   sw_span array) {
    for (int64_t number = 0; number < pieces->row_count; number++) {
        const int64_t *row = sw_row(pieces, number), *counts = row + SW_COUNTS;
        reach of_chunk = {row[SW_CHUNK_OFFSET], row[SW_CHUNK_OFFSET]};
        reach of_array = {row[SW_ARRAY_OFFSET], row[SW_ARRAY_OFFSET]};
        for (int n = 0; n < pieces->depth; n++)
            if (!follow(&pieces->loops[n], counts[pieces->depth + n], counts[n], table_lengths[n],
                        &of_chunk, &of_array))
                return false;
        if (!reaches_within(of_chunk, pieces->itemsize, chunk) ||
            !reaches_within(of_array, pieces->itemsize, array))
            return false;
    }
    return true;
}

void sw_load_piece(const sw_pieces *pieces, int64_t number, sw_piece *piece) {
    const int64_t *row = sw_row(pieces, number);
    piece->chunk_offset = row[SW_CHUNK_OFFSET];
    piece->array_offset = row[SW_ARRAY_OFFSET];
    piece->run = piece->nbytes = pieces->itemsize;
    piece->depth = 0;
    for (int n = pieces->depth - 1; n >= 0; n--) {
        sw_loop loop = pieces->loops[n];
        int64_t count = row[SW_COUNTS + n], first = row[SW_COUNTS + pieces->depth + n];
        int inner = piece->depth - 1;
        piece->nbytes *= count;
        if (loop.chunk_at) {
            loop.chunk_at += first, loop.array_at += first;
        } else if (count == 1) {
            continue;
        } else if (inner < 0 && loop.chunk_step == piece->run && loop.array_step == piece->run) {
            piece->run *= count;
            continue;
        } else if (inner >= 0 && !piece->loops[inner].chunk_at &&
                   loop.chunk_step == piece->loops[inner].chunk_step * piece->counts[inner] &&
                   loop.array_step == piece->loops[inner].array_step * piece->counts[inner]) {
            piece->counts[inner] *= count;
            continue;
        }
        piece->counts[piece->depth] = count;
        piece->loops[piece->depth++] = loop;
    }
}

static inline int64_t in_chunk(const sw_loop *loop, int64_t n) {
    return loop->chunk_at ? loop->chunk_at[n] : n * loop->chunk_step;
}

static inline int64_t in_array(const sw_loop *loop, int64_t n) {
    return loop->chunk_at ? loop->array_at[n] : n * loop->array_step;
}

/* Offsets in the chunk ascend along every loop, so its ends are its extremes. */
static sw_span span_of_loops(const sw_piece *piece, int depth, int64_t offset) {
    sw_span span = {offset, offset + piece->run};
    for (int n = 0; n < depth; n++) {
        span.start += in_chunk(&piece->loops[n], 0);
        span.stop += in_chunk(&piece->loops[n], piece->counts[n] - 1);
    }
    return span;
}

sw_span sw_piece_span(const sw_piece *piece) {
    return span_of_loops(piece, piece->depth, piece->chunk_offset);
}

static void mark(const sw_piece *piece, int depth, int64_t offset, int64_t blocksize,
                 sw_span *wanted) {
    sw_span span = span_of_loops(piece, depth, offset);
    if (depth && span.stop - span.start > blocksize) {
        const sw_loop *loop = &piece->loops[depth - 1];
        if (loop->chunk_at || loop->chunk_step * 4 > blocksize) {
            for (int64_t n = 0; n < piece->counts[depth - 1]; n++)
                mark(piece, depth - 1, offset + in_chunk(loop, n), blocksize, wanted);
            return;
        }
    }
    for (int64_t n = span.start / blocksize; n * blocksize < span.stop; n++) {
        int64_t start = sw_max(span.start, n * blocksize);
        wanted[n].start = wanted[n].stop ? sw_min(wanted[n].start, start) : start;
        wanted[n].stop = sw_max(wanted[n].stop, sw_min(span.stop, (n + 1) * blocksize));
    }
}

void sw_mark_blocks(const sw_piece *piece, int64_t blocksize, sw_span *wanted) {
    mark(piece, piece->depth, piece->chunk_offset, blocksize, wanted);
}

/* A short run is two moves of a constant width that overlap, and no call to memcpy. */
#define MOVE_ENDS(width, to, from) \
    (memcpy(to, from, width), memcpy((to) + run - width, (from) + run - width, width))
#define MOVE_EXACTLY(width, to, from) memcpy(to, from, width)
#define EACH(move, width, to, from) \
    for (int64_t n = 0; n < count; n++) LOOK_AHEAD, move(width, to, from)
#define EACH_RUN(to, from)                                 \
    if (run > 256) EACH(MOVE_EXACTLY, run, to, from);      \
    else if (run > 128) EACH(MOVE_ENDS, 128, to, from);    \
    else if (run > 64) EACH(MOVE_ENDS, 64, to, from);      \
    else if (run > 32) EACH(MOVE_ENDS, 32, to, from);      \
    else if (run > 16) EACH(MOVE_ENDS, 16, to, from);      \
    else if (run > 8) EACH(MOVE_ENDS, 8, to, from);        \
    else if (run == 8) EACH(MOVE_EXACTLY, 8, to, from);    \
    else if (run > 4) EACH(MOVE_ENDS, 4, to, from);        \
    else if (run == 4) EACH(MOVE_EXACTLY, 4, to, from);    \
    else if (run == 3) EACH(MOVE_EXACTLY, 3, to, from);    \
    else if (run == 2) EACH(MOVE_EXACTLY, 2, to, from);    \
    else EACH(MOVE_EXACTLY, 1, to, from)

/* Short rows far apart in a large array defeat the processor's own prefetching. So each row asks
 * for its counterpart in a later plane, which starts at `ahead`. */
static void copy_stepping(uint8_t *restrict to, int64_t to_step, const uint8_t *restrict from,
                          int64_t from_step, int64_t count, int64_t run, const uint8_t *ahead,
                          int64_t ahead_step) {
#define LOOK_AHEAD \
    __builtin_prefetch(ahead + n * ahead_step), __builtin_prefetch(ahead + n * ahead_step + run - 1)
    EACH_RUN(to + n * to_step, from + n * from_step);
#undef LOOK_AHEAD
}

static void copy_listed(uint8_t *restrict to, const int64_t *to_at, const uint8_t *restrict from,
                        const int64_t *from_at, int64_t count, int64_t run) {
#define LOOK_AHEAD (void)0
    EACH_RUN(to + to_at[n], from + from_at[n]);
#undef LOOK_AHEAD
}

typedef struct {
    enum { SCATTER, GATHER, FILL } kind;
    const sw_piece *piece;
    uint8_t *chunk, *array; /* For FILL, `chunk` is one item. */
    int64_t itemsize, parts;
} move;

static void move_innermost(const move *move, const sw_loop *loop, int64_t count, int64_t run,
                           int64_t chunk_offset, uint8_t *array) {
    if (move->kind == FILL) {
        for (int64_t n = 0; n < count; n++)
            sw_repeat(array + in_array(loop, n), run, move->chunk, move->itemsize);
        return;
    }
    uint8_t *chunk = move->chunk + chunk_offset;
    const sw_piece *piece = move->piece;
    int64_t step = loop->array_step;
    const uint8_t *ahead = array + (piece->depth > 1 ? piece->loops[1].array_step : 8 * step);
    if (move->kind == SCATTER && loop->chunk_at)
        copy_listed(array, loop->array_at, chunk, loop->chunk_at, count, run);
    else if (move->kind == SCATTER)
        copy_stepping(array, step, chunk, loop->chunk_step, count, run, ahead, step);
    else if (loop->chunk_at)
        copy_listed(chunk, loop->chunk_at, array, loop->array_at, count, run);
    else
        copy_stepping(chunk, loop->chunk_step, array, step, count, run, ahead, step);
}

static void move_loop(const move *move, int level, int64_t first, int64_t last,
                      int64_t chunk_offset, uint8_t *array) {
    const sw_piece *piece = move->piece;
    sw_loop loop = piece->loops[level];
    if (level > 0) {
        for (int64_t n = first; n < last; n++)
            move_loop(move, level - 1, 0, piece->counts[level - 1],
                      chunk_offset + in_chunk(&loop, n), array + in_array(&loop, n));
        return;
    }
    if (loop.chunk_at) loop.chunk_at += first, loop.array_at += first;
    else chunk_offset += first * loop.chunk_step, array += first * loop.array_step;
    move_innermost(move, &loop, last - first, piece->run, chunk_offset, array);
}

static int move_part(void *context, int64_t part) {
    const move *move = context;
    const sw_piece *piece = move->piece;
    int64_t count = piece->depth ? piece->counts[piece->depth - 1] : piece->run / move->itemsize;
    int64_t first = count * part / move->parts, last = count * (part + 1) / move->parts;
    uint8_t *array = move->array + piece->array_offset;
    if (first == last) return 0;
    if (piece->depth) {
        move_loop(move, piece->depth - 1, first, last, piece->chunk_offset, array);
    } else {
        int64_t skip = first * move->itemsize;
        move_innermost(move, &(sw_loop){0}, 1, (last - first) * move->itemsize,
                       piece->chunk_offset + skip, array + skip);
    }
    return 0;
}

static void move_piece(move move) {
    move.parts = sw_max(1, move.piece->nbytes / SW_SHARED_BYTES);
    sw_parallel(move_part, &move, move.parts, true, NULL);
}

void sw_scatter(const sw_piece *piece, const uint8_t *chunk, uint8_t *array) {
    move_piece((move){SCATTER, piece, (uint8_t *)chunk, array, 1, 0});
}

void sw_gather(const sw_piece *piece, uint8_t *chunk, const uint8_t *array) {
    move_piece((move){GATHER, piece, chunk, (uint8_t *)array, 1, 0});
}

void sw_fill(const sw_piece *piece, const uint8_t *item, int64_t itemsize, uint8_t *array) {
    move_piece((move){FILL, piece, (uint8_t *)item, array, itemsize, 0});
}
