#include "reduce.h"

#include <math.h>

/* Rows are added into a strip of accumulators that stays in the first-level cache. Each has its
 * own chain of additions, so the loop is vectorised without reordering any sum. */
enum { STRIP = 512, LANES = 32 };

#define INLINE static inline __attribute__((always_inline))

/* Without FMA, so that both versions round alike. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

/* Constants in each inlined copy of the loops. */
typedef struct {
    sw_operation operation;
    bool doubles;
} variant;

INLINE void start(variant v, double *a, double *b, int64_t width) {
    for (int64_t i = 0; i < width; i++) {
        if (v.operation != SW_SPREAD) a[i] = v.operation == SW_EXTREMES ? INFINITY : 0;
        b[i] = v.operation == SW_EXTREMES ? -INFINITY : 0;
    }
}

INLINE void take(variant v, const void *values, int64_t at, double weight, double *a, double *b) {
    double x = v.doubles ? ((const double *)values)[at] : ((const float *)values)[at];
    if (v.operation == SW_SUMS) {
        double product = weight * x;
        *a += x == x ? weight : 0;
        *b += x == x ? product : 0;
    } else if (v.operation == SW_EXTREMES) {
        *a = x < *a ? x : *a;
        *b = x > *b ? x : *b;
    } else {
        double square = weight * (x - *a) * (x - *a);
        *b += x == x ? square : 0;
    }
}

INLINE void take_row(variant v, const void *restrict values, int64_t at, int64_t width,
                     const double *restrict weights, bool weights_vary, double *restrict a,
                     double *restrict b) {
    if (weights_vary)
        for (int64_t i = 0; i < width; i++) take(v, values, at + i, weights[i], a + i, b + i);
    else
        for (int64_t i = 0; i < width; i++) take(v, values, at + i, *weights, a + i, b + i);
}

/* A group whose cells follow each other is folded into rows of LANES cells. */
INLINE void reduce_run(variant v, const void *values, int64_t at, int64_t count,
                       const double *weights, int64_t step, double *a, double *b) {
    start(v, a, b, 1);
    double first = *a, second = *b;
    int64_t done = 0;
    if (count >= 2 * LANES && (step == 0 || step == 1)) {
        double as[LANES], bs[LANES];
        for (int i = 0; i < LANES; i++) as[i] = first, bs[i] = second;
        for (; done + LANES <= count; done += LANES)
            take_row(v, values, at + done, LANES, weights + done * step, step, as, bs);
        for (int i = 0; i < LANES; i++) {
            if (v.operation == SW_EXTREMES) {
                first = as[i] < first ? as[i] : first;
                second = bs[i] > second ? bs[i] : second;
            } else {
                if (v.operation == SW_SUMS) first += as[i];
                second += bs[i];
            }
        }
    }
    for (; done < count; done++) take(v, values, at + done, weights[done * step], &first, &second);
    *a = first, *b = second;
}

INLINE void reduce_group(variant v, const sw_reduction *job, int64_t outer, int64_t group) {
    const int64_t inner = job->inner, *steps = job->weight_steps;
    const int64_t rows = job->edges[group + 1] - job->edges[group];
    const int64_t at = (outer * job->length + job->edges[group]) * inner;
    const double *weights = job->weights + outer * steps[0] + job->edges[group] * steps[1];
    double *a = job->a + (outer * job->groups + group) * inner;
    double *b = job->b + (outer * job->groups + group) * inner;
    if (inner == 1) {
        reduce_run(v, job->values, at, rows, weights, steps[1], a, b);
        return;
    }
    for (int64_t column = 0; column < inner; column += STRIP) {
        int64_t width = inner - column < STRIP ? inner - column : STRIP;
        start(v, a + column, b + column, width);
        for (int64_t row = 0; row < rows; row++)
            take_row(v, job->values, at + row * inner + column, width,
                     weights + row * steps[1] + column * steps[2], steps[2], a + column,
                     b + column);
    }
}

INLINE void reduce_all(sw_operation operation, const sw_reduction *job) {
    for (int64_t outer = 0; outer < job->outer; outer++)
        for (int64_t group = 0; group < job->groups; group++) {
            if (job->doubles)
                reduce_group((variant){operation, true}, job, outer, group);
            else
                reduce_group((variant){operation, false}, job, outer, group);
        }
}

FOR_EACH_CPU void sw_reduce(const sw_reduction *job) {
    switch (job->operation) {
    case SW_SUMS: reduce_all(SW_SUMS, job); break;
    case SW_EXTREMES: reduce_all(SW_EXTREMES, job); break;
    case SW_SPREAD: reduce_all(SW_SPREAD, job); break;
    }
}
