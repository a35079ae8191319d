#include "bytes.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD _mm_crc32_u64
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_WORD __crc32cd
#define HAS_CRC true
#endif

static uint32_t crc_table[256];

__attribute__((constructor)) static void fill_crc_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78 : 0);
        crc_table[byte] = crc;
    }
}

#ifdef CRC_WORD
CRC_TARGET static uint32_t crc_of_words(uint64_t crc, const uint8_t *data, int64_t size) {
    for (int64_t at = 0; at < size; at += 8) {
        uint64_t word;
        memcpy(&word, data + at, 8);
        crc = CRC_WORD(crc, word);
    }
    return crc;
}
#endif

uint32_t sw_crc32c(const uint8_t *data, int64_t size) {
    uint32_t crc = ~0u;
    int64_t at = 0;
#ifdef CRC_WORD
    if (HAS_CRC) crc = crc_of_words(crc, data, at = size & ~(int64_t)7);
#endif
    for (; at < size; at++) crc = (crc >> 8) ^ crc_table[(crc ^ data[at]) & 255];
    return ~crc;
}

#define SWAP_ALL(bits)                                      \
    for (int64_t at = 0; at + unit <= size; at += bits / 8) { \
        uint##bits##_t number;                              \
        memcpy(&number, data + at, bits / 8);               \
        number = __builtin_bswap##bits(number);             \
        memcpy(data + at, &number, bits / 8);               \
    }

void sw_swap(uint8_t *data, int64_t size, int unit) {
    if (unit == 2) SWAP_ALL(16)
    if (unit == 4) SWAP_ALL(32)
    if (unit == 8) SWAP_ALL(64)
}

void sw_repeat(uint8_t *to, int64_t size, const uint8_t *item, int64_t itemsize) {
    if (!memcmp(item, item + 1, itemsize - 1)) {
        memset(to, item[0], size);
        return;
    }
    memcpy(to, item, itemsize);
    for (int64_t done = itemsize; done < size; done *= 2)
        memcpy(to + done, to, sw_min(done, size - done));
}

bool sw_repeats(const uint8_t *data, int64_t size, const uint8_t *item, int64_t itemsize) {
    return !memcmp(data, item, itemsize) && !memcmp(data, data + itemsize, size - itemsize);
}
