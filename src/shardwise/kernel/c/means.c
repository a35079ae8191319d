#include "means.h"

#include <string.h>

#include "bytes.h"

#define INLINE static inline __attribute__((always_inline))

/* Two neighbours are read as one wider integer, so that the loop is vectorised without shuffles. */
INLINE uint32_t pair_sum(bool words, const char *row, int64_t x) {
    if (words) {
        uint32_t pair;
        memcpy(&pair, row + 4 * x, 4);
        return (pair >> 16) + (pair & 0xFFFF);
    }
    uint16_t pair;
    memcpy(&pair, row + 2 * x, 2);
    return (pair >> 8) + (pair & 0xFF);
}

/* A block of one row takes that row twice, which leaves its mean as it is. */
INLINE void halve(bool words, bool deep, sw_averaging job) {
    const int64_t below = (job.factors[1] - 1) * job.strides[1], width = job.shape[2];
    const int shift = deep ? 3 : 2;
    for (int64_t z = 0; z < job.shape[0]; z++)
        for (int64_t y = 0; y < job.shape[1]; y++) {
            const char *row = job.values + z * job.factors[0] * job.strides[0] +
                              y * job.factors[1] * job.strides[1];
            const char *behind = deep ? row + job.strides[0] : row;
            void *restrict means = job.means + (z * job.shape[1] + y) * width * (words ? 2 : 1);
            for (int64_t x = 0; x < width; x++) {
                uint32_t sum = pair_sum(words, row, x) + pair_sum(words, row + below, x);
                if (deep) sum += pair_sum(words, behind, x) + pair_sum(words, behind + below, x);
                uint32_t mean = (sum + (sum >> shift & 1) + (1 << (shift - 1)) - 1) >> shift;
                if (words)
                    ((uint16_t *)means)[x] = (uint16_t)mean;
                else
                    ((uint8_t *)means)[x] = (uint8_t)mean;
            }
        }
}

INLINE uint32_t load(bool words, const char *row, int64_t x) {
    if (!words) return (uint8_t)row[x];
    uint16_t word;
    memcpy(&word, row + 2 * x, 2);
    return word;
}

/* The rows of a stretch of blocks are summed first, and then the columns of each. */
INLINE void average(bool words, int64_t columns, sw_averaging job) {
    enum { STRETCH = 2048 };
    const int64_t width = job.shape[2], step = STRETCH / columns, itemsize = words ? 2 : 1;
    const float cells = job.factors[0] * job.factors[1] * columns;
    int32_t sums[STRETCH];
    for (int64_t line = 0; line < job.shape[0] * job.shape[1]; line++)
        for (int64_t first = 0; first < width; first += step) {
            const int64_t count = sw_min(step, width - first);
            const char *corner = job.values + first * columns * itemsize +
                                 line / job.shape[1] * job.factors[0] * job.strides[0] +
                                 line % job.shape[1] * job.factors[1] * job.strides[1];
            for (int64_t x = 0; x < count * columns; x++) sums[x] = load(words, corner, x);
            for (int64_t n = 1; n < job.factors[0] * job.factors[1]; n++) {
                const char *row = corner + n / job.factors[1] * job.strides[0] +
                                  n % job.factors[1] * job.strides[1];
                for (int64_t x = 0; x < count * columns; x++) sums[x] += load(words, row, x);
            }
            void *restrict means = job.means + (line * width + first) * itemsize;
            for (int64_t x = 0; x < count; x++) {
                int32_t sum = 0;
                for (int64_t n = 0; n < columns; n++) sum += sums[x * columns + n];
                /* Beside this number a float has no room for a fraction, and so rounds it. */
                const int32_t mean = (int32_t)(sum / cells + 0x1p23f) - (1 << 23);
                if (words)
                    ((uint16_t *)means)[x] = (uint16_t)mean;
                else
                    ((uint8_t *)means)[x] = (uint8_t)mean;
            }
        }
}

/* The usual factors are constants in loops of their own. */
INLINE void choose(bool words, sw_averaging job) {
    const int64_t *factors = job.factors;
    if (factors[2] == 2 && factors[1] <= 2 && factors[0] <= 2)
        factors[0] == 2 ? halve(words, true, job) : halve(words, false, job);
    else if (factors[2] == 3) average(words, 3, job);
    else if (factors[2] == 4) average(words, 4, job);
    else average(words, factors[2], job);
}

SW_FOR_EACH_CPU void sw_average(const sw_averaging *job) {
    job->words ? choose(true, *job) : choose(false, *job);
}
