#include "halve.h"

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
INLINE void halve(bool words, bool deep, sw_halving job) {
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

SW_FOR_EACH_CPU void sw_halve(const sw_halving *job) {
    const bool deep = job->factors[0] == 2;
    if (job->words)
        deep ? halve(true, true, *job) : halve(true, false, *job);
    else
        deep ? halve(false, true, *job) : halve(false, false, *job);
}
