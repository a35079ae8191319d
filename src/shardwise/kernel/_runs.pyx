# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Labels as runs of equal cells. `_runs.pyi` describes them."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np

cnp.import_array()


cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t)


ctypedef fused cell:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    WORD = 64  # Cells whose marks make one number.
    STROKE = 32  # Cells that are painted at once.


def runs_of(cells):
    if cells.size >> 32:
        raise ValueError("There are too many cells.")
    if not cells.size:
        return np.empty(0, np.uint32), np.empty(0, cells.dtype)
    if cells.strides[cells.ndim - 1] != cells.itemsize or not cells.flags.aligned:
        cells = cells.copy()
    cdef int size = cells.itemsize
    if size == 1:
        return _runs_of(cells, <const uint8_t *>NULL)
    if size == 2:
        return _runs_of(cells, <const uint16_t *>NULL)
    if size == 4:
        return _runs_of(cells, <const uint32_t *>NULL)
    if size == 8:
        return _runs_of(cells, <const uint64_t *>NULL)
    raise ValueError("The cells must be integers.")


cdef tuple _runs_of(cells, const cell *row):
    """`row` only selects the type."""
    cdef int axis = cells.ndim - 1
    cdef int64_t width = cells.shape[axis], size = cells.size, count = 0, room = 0, first = 0
    cdef int64_t word, at, x
    cdef cnp.flatiter rows = cnp.PyArray_IterAllButAxis(cells, &axis)
    cdef cnp.ndarray stops = np.empty(0, np.uint32), objects = np.empty(0, cells.dtype)
    cdef uint64_t bits
    with nogil:
        while first < size:
            row = <const cell *>cnp.PyArray_ITER_DATA(rows)
            for word in range((width + WORD - 1) // WORD):
                at = word * WORD
                if count + WORD > room:
                    room = 2 * room + size // 32 + WORD
                    with gil:
                        stops, objects = _resized(stops, count, room), _resized(objects, count, room)
                bits = _last_cells(row + at, width - at)
                while bits:
                    x = at + lowest_bit(bits)
                    (<uint32_t *>stops.data)[count], (<cell *>objects.data)[count] = first + x + 1, row[x]
                    count += 1
                    bits &= bits - 1
            first += width
            cnp.PyArray_ITER_NEXT(rows)
    return stops[:count], objects[:count]


cdef cnp.ndarray _resized(cnp.ndarray old, int64_t count, int64_t room):
    new = np.empty(room, old.dtype)
    new[:count] = old[:count]
    return new


cdef inline uint64_t _last_cells(const cell *row, int64_t left) noexcept nogil:
    """A bit for each of the next cells that ends a run. The compiler vectorises the comparisons."""
    cdef uint8_t differs[WORD]
    cdef uint64_t eight, bits = 0
    cdef int64_t x
    if left > WORD:
        for x in range(WORD):
            differs[x] = row[x] != row[x + 1]
    else:
        memset(differs, 0, WORD)
        for x in range(left - 1):
            differs[x] = row[x] != row[x + 1]
        differs[left - 1] = 1
    for x in range(WORD // 8):
        memcpy(&eight, differs + 8 * x, 8)
        bits |= (eight * 0x0102040810204080ULL >> 56) << 8 * x  # Each byte becomes a bit.
    return bits


def paint(const uint32_t[::1] stops, const uint32_t[::1] objects, const cell[::1] ids, cell[::1] cells):
    cdef int64_t n, x, at = 0, stop, size = cells.shape[0]
    cdef cell *to = &cells[0]
    cdef cell value
    _check(stops, objects, size, ids.shape[0])
    with nogil:
        for n in range(stops.shape[0]):
            value, stop = ids[objects[n]], stops[n]
            # Strokes of one length are quickest. The next run paints over what goes too far.
            while at < stop and at + STROKE <= size:
                for x in range(STROKE):
                    to[at + x] = value
                at += STROKE
            for x in range(at, stop):
                to[x] = value
            at = stop


def matches(one, other, double match):
    cdef const uint32_t[::1] our_stops = one[0], ours = one[1], their_stops = other[0], theirs = other[1]
    cdef int64_t size = our_stops[len(our_stops) - 1] if len(our_stops) else 0
    cdef int64_t count = max(_check(our_stops, ours, size, 1LL << 32), _check(their_stops, theirs, size, 1LL << 32))
    cdef uint32_t[:, ::1] sizes = np.zeros((2, count), np.uint32)
    # A hash table with the two objects and the cells that they share. It never fills up.
    cdef int bits = (len(ours) + len(theirs)).bit_length() + 1
    cdef uint32_t[::1] slots = np.zeros(1LL << bits, np.uint32)
    cdef int64_t[:, ::1] pairs = (found := np.empty((1 + len(ours) + len(theirs), 3), np.int64))
    cdef int64_t i = 0, j = 0, at = 0, stop, used = 0, kept = 0, n, a, b, shared
    cdef uint64_t slot
    with nogil:
        while at < size:
            stop, a, b = min(our_stops[i], their_stops[j]), ours[i], theirs[j]
            sizes[0, a] += stop - at
            sizes[1, b] += stop - at
            if a and b:
                slot = (<uint64_t>a << 32 | b) * 0x9E3779B97F4A7C15ULL >> 64 - bits
                while slots[slot] and (pairs[slots[slot], 0] != a or pairs[slots[slot], 1] != b):
                    slot = (slot + 1) & (slots.shape[0] - 1)
                if not slots[slot]:
                    used += 1
                    slots[slot], pairs[used, 0], pairs[used, 1], pairs[used, 2] = used, a, b, 0
                pairs[slots[slot], 2] += stop - at
            i += our_stops[i] == stop
            j += their_stops[j] == stop
            at = stop
        for n in range(1, used + 1):
            a, b, shared = pairs[n, 0], pairs[n, 1], pairs[n, 2]
            if shared / <double>(sizes[0, a] - shared + sizes[1, b]) > match:
                pairs[kept, 0], pairs[kept, 1] = a, b
                kept += 1
    return found[:kept, 0], found[:kept, 1]


cdef int64_t _check(const uint32_t[::1] stops, const uint32_t[::1] objects, int64_t size, int64_t limit) except -1:
    """Runs come from storage. This gives one more than their largest object."""
    cdef int64_t n, count = stops.shape[0]
    cdef uint32_t largest = 0
    cdef bint rise = count > 0 and count == objects.shape[0] and stops[0] > 0
    if rise:
        for n in range(1, count):
            rise &= stops[n - 1] < stops[n]
        for n in range(count):
            largest = max(largest, objects[n])
    if not rise or stops[count - 1] != size or largest >= limit:
        raise ValueError("The runs do not fit their box.")
    return <int64_t>largest + 1
