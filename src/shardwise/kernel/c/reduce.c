#include "reduce.h"

#include <math.h>

#include "bytes.h"

/* Rows are added into a strip of accumulators that stays in the first-level cache. Each has its
 * own chain of additions, so the loop is vectorised without reordering any sum. */
enum { STRIP = 512, LANES = 32, AT_ONCE = 4 };

#define INLINE static inline __attribute__((always_inline))

/* Sums are made in doubles, of which only AVX-512 takes as many at once as memory can bring. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_WIDTH
#endif

/* Constants in each inlined copy of the loops. */
typedef struct {
    sw_operation operation;
    bool doubles, counts; /* It `counts` if it sums floats, and all weights are 1. */
} variant;

INLINE void start(variant v, double *a, double *b, int64_t width) {
    for (int64_t i = 0; i < width; i++) {
        if (v.operation != SW_SPREAD) a[i] = v.operation == SW_EXTREMES ? INFINITY : 0;
        b[i] = v.operation == SW_EXTREMES ? -INFINITY : 0;
    }
}

/* A mask, since compilers turn a condition into branches or masked stores, which are slow. */
INLINE double unless_nan(double x, double term) {
    union {
        double number;
        int64_t bits;
    } result = {term};
    result.bits &= -(int64_t)(x == x);
    return result.number;
}

INLINE void take(variant v, const void *values, int64_t at, double weight, double *a, double *b) {
    double x = v.doubles ? ((const double *)values)[at] : ((const float *)values)[at];
    if (v.operation == SW_SUMS) {
        *a += unless_nan(x, weight);
        *b += unless_nan(x, weight * x);
    } else if (v.operation == SW_EXTREMES) {
        *a = x < *a ? x : *a;
        *b = x > *b ? x : *b;
    } else {
        *b += unless_nan(x, weight * (x - *a) * (x - *a));
    }
}

/* Rows of `width` cells, which lie `stride` apart. Their weights lie `step` apart. */
typedef struct {
    const void *values;
    int64_t at, width, stride;
    const double *weights;
    int64_t step;
} rows;

/* The commonest case gives the same sums in half the time, by masking and counting in 32 bits. */
INLINE void count_some(rows r, int count, double *restrict a, double *restrict b) {
    for (int64_t i = 0; i < r.width; i++) {
        double total = b[i];
        int32_t present = 0;
        for (int n = 0; n < count; n++) {
            union {
                float number;
                int32_t bits;
            } x = {((const float *)r.values)[r.at + n * r.stride + i]};
            int32_t mask = -(x.number == x.number);
            x.bits &= mask;
            present -= mask, total += x.number;
        }
        a[i] += present, b[i] = total;
    }
}

INLINE void take_some(variant v, rows r, int count, bool varying, double *restrict a,
                      double *restrict b) {
    if (v.counts) return count_some(r, count, a, b);
    double constant[AT_ONCE];
    for (int n = 0; n < count; n++) constant[n] = r.weights[n * r.step];
    for (int64_t i = 0; i < r.width; i++) {
        double first = a[i], second = b[i];
        for (int n = 0; n < count; n++) {
            double weight = varying ? r.weights[n * r.step + i] : constant[n];
            take(v, r.values, r.at + n * r.stride + i, weight, &first, &second);
        }
        a[i] = first, b[i] = second;
    }
}

INLINE void take_all(variant v, rows r, int64_t count, bool varying, double *a, double *b) {
    for (; count >= AT_ONCE; count -= AT_ONCE) {
        take_some(v, r, AT_ONCE, varying, a, b);
        r.at += AT_ONCE * r.stride, r.weights += AT_ONCE * r.step;
    }
    for (; count; count--) {
        take_some(v, r, 1, varying, a, b);
        r.at += r.stride, r.weights += r.step;
    }
}

/* The weights are `varying` along each row, or else constant. */
INLINE void take_rows(variant v, rows r, int64_t count, bool varying, double *a, double *b) {
    if (varying && !v.counts)
        take_all(v, r, count, true, a, b);
    else
        take_all(v, r, count, false, a, b);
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
        rows folded = {values, at, LANES, LANES, weights, LANES * step};
        take_rows(v, folded, count / LANES, step, as, bs);
        done = count / LANES * LANES;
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
    const int64_t count = job->edges[group + 1] - job->edges[group];
    const int64_t at = (outer * job->length + job->edges[group]) * inner;
    const double *weights = job->weights + outer * steps[0] + job->edges[group] * steps[1];
    double *a = job->a + (outer * job->groups + group) * inner;
    double *b = job->b + (outer * job->groups + group) * inner;
    if (inner == 1) {
        reduce_run(v, job->values, at, count, weights, steps[1], a, b);
        return;
    }
    for (int64_t column = 0; column < inner; column += STRIP) {
        int64_t width = inner - column < STRIP ? inner - column : STRIP;
        start(v, a + column, b + column, width);
        rows strip = {job->values, at + column, width, inner, weights + column * steps[2], steps[1]};
        take_rows(v, strip, count, steps[2], a + column, b + column);
    }
}

INLINE void reduce_all(sw_operation operation, const sw_reduction *job) {
    const int64_t *steps = job->weight_steps;
    bool counts = operation == SW_SUMS && !(steps[0] | steps[1] | steps[2]) && *job->weights == 1;
    for (int64_t outer = 0; outer < job->outer; outer++)
        for (int64_t group = 0; group < job->groups; group++) {
            if (job->doubles)
                reduce_group((variant){operation, true, false}, job, outer, group);
            else if (counts)
                reduce_group((variant){operation, false, true}, job, outer, group);
            else
                reduce_group((variant){operation, false, false}, job, outer, group);
        }
}

FOR_EACH_WIDTH void sw_reduce(const sw_reduction *job) {
    switch (job->operation) {
    case SW_SUMS: reduce_all(SW_SUMS, job); break;
    case SW_EXTREMES: reduce_all(SW_EXTREMES, job); break;
    case SW_SPREAD: reduce_all(SW_SPREAD, job); break;
    }
}
