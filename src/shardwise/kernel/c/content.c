#include "content.h"

#include "bytes.h"

/* Costs are in these fractions of a bit. */
enum { BIT = 256 };
enum { LEAST_SIZE = 1024, MOST_SIZE = 1 << 16, SAMPLES = 1024 };
enum { STEP = 16, WINDOWS = 32, HASH_BITS = 11, LONGEST_SIDE = 64 };
enum { MATCH_COST = 28 * BIT, LEAST_GAIN = BIT / 10, RARE_COST = 6 * BIT };
/* The sample of bytes that are all equally likely costs 7.8 bits for each. */
enum { NOISE_COST = 77 * BIT / 10, FEW_VALUES_COST = 9 * BIT / 2, ONE_VALUE_COST = 7 * BIT / 5 };

/* Within 0.01 bits. */
static int log2_of(uint32_t number) {
    int whole = 31 - __builtin_clz(number), rest = (number * BIT >> whole) - BIT;
    return whole * BIT + rest + rest * (BIT - rest) * 89 / (BIT * BIT);
}

static uint16_t cost_by_count[SAMPLES + 1];

/* A Huffman code spends at least one bit on a byte. */
__attribute__((constructor)) static void fill_costs(void) {
    for (int count = 0; count <= SAMPLES; count++)
        cost_by_count[count] = sw_max(BIT, log2_of(SAMPLES) - log2_of(sw_max(count, 1)));
}

/* Count evenly spread bytes, and return the mean cost of one. */
static int count_bytes(const uint8_t *data, int64_t size, uint16_t counts[256]) {
    uint16_t apart[4][256] = {0}; /* Equal neighbours would wait for each other in one table. */
    int64_t step = (size - 4) / (SAMPLES / 4 - 1);
    step -= !(step & 1); /* An odd step meets every column of rows whose length is a power of 2. */
    for (int n = 0; n < SAMPLES / 4; n++)
        for (int k = 0; k < 4; k++) apart[k][data[n * step + k]]++;
    int total = 0;
    for (int n = 0; n < 256; n++) counts[n] = apart[0][n] + apart[1][n] + apart[2][n] + apart[3][n];
    for (int n = 0; n < 256; n++) total += counts[n] * cost_by_count[counts[n]];
    return total / SAMPLES;
}

/* Of five bytes, the shortest match that zstd takes. */
static uint64_t key_at(const uint8_t *at) { return sw_load64(at) << 24; }

static int hash_of(uint64_t key) { return key * 0x9E3779B185EBCA87u >> (64 - HASH_BITS); }

static int match_length(const uint8_t *data, int64_t size, int64_t earlier, int64_t at) {
    int after = 0, before = 0;
    uint64_t unlike = 0;
    while (!unlike && after < LONGEST_SIDE && at + after + 8 <= size) {
        unlike = sw_load64(data + earlier + after) ^ sw_load64(data + at + after);
        after += unlike ? __builtin_ctzll(unlike) / 8 : 8;
    }
    for (unlike = 0; !unlike && before < LONGEST_SIDE && before + 8 <= earlier;) {
        unlike = sw_load64(data + earlier - before - 8) ^ sw_load64(data + at - before - 8);
        before += unlike ? __builtin_clzll(unlike) / 8 : 8;
    }
    return before + after;
}

/* Whether matches would save LEAST_GAIN on each byte. Every STEP-th place is remembered, and in a
 * few windows STEP places in a row are looked up, so a long match is found at any distance. */
static bool matches_pay(const uint8_t *data, int64_t size, const uint16_t counts[256]) {
    uint16_t places[1 << HASH_BITS] = {0};
    int64_t spacing = (size - STEP - 8) / WINDOWS, remembered = 0;
    int gain = 0;
    for (int window = 1; window <= WINDOWS; window++) {
        int64_t start = window * spacing;
        for (; remembered < start; remembered += STEP)
            places[hash_of(key_at(data + remembered))] = remembered;
        int longest = 0, cost = 0;
        for (int64_t at = start; at < start + STEP && longest < LONGEST_SIDE; at++) {
            int64_t earlier = places[hash_of(key_at(data + at))];
            if (key_at(data + earlier) == key_at(data + at))
                longest = sw_max(longest, match_length(data, size, earlier, at));
        }
        if (!longest) continue;
        for (int n = 0; n < STEP; n++) cost += cost_by_count[counts[data[start + n]]];
        /* Most short matches are missed, and among rare bytes one that is found is no accident. */
        int weight = cost / STEP > RARE_COST ? STEP : 1;
        gain += weight * sw_max(0, cost / STEP - MATCH_COST / longest);
        if (gain > WINDOWS * LEAST_GAIN) return true;
    }
    return false;
}

sw_content sw_judge(const uint8_t *data, int64_t size) {
    if (size < LEAST_SIZE || size > MOST_SIZE) return SW_MATCHES;
    uint16_t counts[256];
    int cost = count_bytes(data, size, counts);
    if (cost < ONE_VALUE_COST || matches_pay(data, size, counts))
        return cost < FEW_VALUES_COST ? SW_LONG_MATCHES : SW_MATCHES;
    return cost > NOISE_COST ? SW_NOISE : SW_SKEWED;
}
