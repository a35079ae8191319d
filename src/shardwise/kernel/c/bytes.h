/* Small operations on bytes. The kernel runs on little-endian machines only. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Compile a function twice, and choose when it is loaded. Without FMA, so that both round alike. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define SW_FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define SW_FOR_EACH_CPU
#endif

static inline int64_t sw_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t sw_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t sw_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline uint32_t sw_load32(const uint8_t *from) {
    uint32_t value;
    memcpy(&value, from, 4);
    return value;
}

static inline uint64_t sw_load64(const uint8_t *from) {
    uint64_t value;
    memcpy(&value, from, 8);
    return value;
}

static inline void sw_store32(uint8_t *to, uint32_t value) { memcpy(to, &value, 4); }

uint32_t sw_crc32c(const uint8_t *data, int64_t size);

/* Reverse the bytes of each number of `unit` bytes. */
void sw_swap(uint8_t *data, int64_t size, int unit);

void sw_repeat(uint8_t *to, int64_t size, const uint8_t *item, int64_t itemsize);
bool sw_repeats(const uint8_t *data, int64_t size, const uint8_t *item, int64_t itemsize);
