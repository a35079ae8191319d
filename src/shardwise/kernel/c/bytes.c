#include "bytes.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD _mm_crc32_u64
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__linux__)
/* The instruction is optional in Armv8.0, for which Linux wheels are built. */
#include <sys/auxv.h>
static inline uint32_t arm_crc_word(uint32_t crc, uint64_t word) {
    __asm__(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    return crc;
}
#define CRC_TARGET
#define CRC_WORD arm_crc_word
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define CRC_TARGET
#define CRC_WORD __crc32cd
#define HAS_CRC true
#endif

/* The instruction takes three cycles, so three lanes of this many bytes are summed side by side. */
enum { LANE = 512 };

static uint32_t crc_table[256];
static uint32_t lane_tables[4][256]; /* What each byte of a sum becomes over a lane of zeros. */

static uint32_t crc_of_byte(uint32_t crc, uint8_t byte) {
    return (crc >> 8) ^ crc_table[(crc ^ byte) & 255];
}

__attribute__((constructor)) static void fill_crc_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78 : 0);
        crc_table[byte] = crc;
    }
    for (int bit = 0; bit < 32; bit++) {
        uint32_t crc = 1u << bit, *table = lane_tables[bit / 8], place = 1u << bit % 8;
        for (int n = 0; n < LANE; n++) crc = crc_of_byte(crc, 0);
        for (uint32_t lower = 0; lower < place; lower++) table[place + lower] = table[lower] ^ crc;
    }
}

#ifdef CRC_WORD
static uint32_t past_a_lane(uint32_t crc) {
    return lane_tables[0][crc & 255] ^ lane_tables[1][crc >> 8 & 255] ^
           lane_tables[2][crc >> 16 & 255] ^ lane_tables[3][crc >> 24];
}

CRC_TARGET static uint32_t crc_of_words(uint64_t crc, const uint8_t *data, int64_t size) {
    for (; size >= 3 * LANE; data += 3 * LANE, size -= 3 * LANE) {
        uint64_t second = 0, third = 0;
        for (int at = 0; at < LANE; at += 8) {
            crc = CRC_WORD(crc, sw_load64(data + at));
            second = CRC_WORD(second, sw_load64(data + LANE + at));
            third = CRC_WORD(third, sw_load64(data + 2 * LANE + at));
        }
        crc = past_a_lane(past_a_lane(crc) ^ second) ^ third;
    }
    for (int64_t at = 0; at < size; at += 8) crc = CRC_WORD(crc, sw_load64(data + at));
    return crc;
}
#endif

uint32_t sw_crc32c(const uint8_t *data, int64_t size) {
    uint32_t crc = ~0u;
    int64_t at = 0;
#ifdef CRC_WORD
    if (HAS_CRC) crc = crc_of_words(crc, data, at = size & ~(int64_t)7);
#endif
    for (; at < size; at++) crc = crc_of_byte(crc, data[at]);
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
