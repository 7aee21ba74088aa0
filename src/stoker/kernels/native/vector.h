// All that differs between the builds: the width of a vector, and whether numbers are stored in bf16 or in fp32.
// Arithmetic is in fp32 in each.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

typedef int64_t count;

#define UNROLLED _Pragma("GCC unroll 16")

static inline count smaller(count a, count b) { return a < b ? a : b; }
static inline count rounded_up(count n, count multiple) { return (n + multiple - 1) / multiple * multiple; }

// A mask chooses the `first` n lanes: none if that is negative, and all if it is LANES or more.
#ifdef __AVX512F__
#define LANES 16
#define REGISTERS 32
#define WIDE(operation) _mm512_##operation##_ps
typedef __m512 vector;
typedef __v16si integers;
typedef __mmask16 mask;
static const integers LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

static inline mask first(count n) { return n >= LANES ? 0xFFFF : n <= 0 ? 0 : (1 << n) - 1; }
static inline vector either(mask lanes, vector in, vector out) { return _mm512_mask_mov_ps(out, lanes, in); }
static inline vector read_some(const void *from, mask lanes) { return _mm512_maskz_loadu_ps(lanes, from); }
static inline void write_some(void *to, vector x, mask lanes) { _mm512_mask_storeu_ps(to, lanes, x); }
static inline float sum(vector x) { return _mm512_reduce_add_ps(x); }
static inline vector nearest(vector x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
static inline vector times_two_to(vector x, vector n) { return _mm512_scalef_ps(x, n); }
static inline vector permuted(vector x, integers from) { return _mm512_permutexvar_ps((__m512i)from, x); }

static inline void interleave(vector to[2], vector a, vector b) {
    for (int half = 0; half < 2; half++)
        to[half] = _mm512_permutex2var_ps(a, (__m512i)(LANE / 2 + LANE % 2 * LANES + half * 8), b);
}
#else
#define LANES 8
#define REGISTERS 16
#define WIDE(operation) _mm256_##operation##_ps
typedef __m256 vector;
typedef __v8si integers;
typedef int mask;  // A number, so that whole vectors can avoid masked moves, which are slow here.
static const integers LANE = {0, 1, 2, 3, 4, 5, 6, 7};

static inline mask first(count n) { return n >= LANES ? LANES : n <= 0 ? 0 : n; }
static inline vector either(mask lanes, vector in, vector out) {
    return lanes == LANES ? in : _mm256_blendv_ps(out, in, (vector)(LANE < lanes));
}
static inline vector read_some(const void *from, mask lanes) {
    return lanes == LANES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, (__m256i)(LANE < lanes));
}
static inline void write_some(void *to, vector x, mask lanes) {
    lanes == LANES ? _mm256_storeu_ps(to, x) : _mm256_maskstore_ps(to, (__m256i)(LANE < lanes), x);
}
static inline vector permuted(vector x, integers from) { return _mm256_permutevar8x32_ps(x, (__m256i)from); }
static inline float sum(vector x) {
    for (int distance = LANES / 2; distance; distance /= 2) x += permuted(x, LANE ^ distance);
    return x[0];
}
static inline vector nearest(vector x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
static inline vector times_two_to(vector x, vector n) {
    return x * (vector)(((integers)_mm256_cvtps_epi32(n) + 127) << 23);
}

static inline void interleave(vector to[2], vector a, vector b) {
    vector low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    to[0] = _mm256_permute2f128_ps(low, high, 0x20), to[1] = _mm256_permute2f128_ps(low, high, 0x31);
}
#endif

// To `read` and `write` is for floats, and to `load` and `store` for numbers.
static inline vector read_all(const void *from) { return WIDE(loadu)(from); }
static inline void write_all(void *to, vector x) { WIDE(storeu)(to, x); }
static inline vector all(float x) { return WIDE(set1)(x); }
static inline vector larger(vector a, vector b) { return WIDE(max)(a, b); }  // A NaN in `b` stays.
static inline vector relu(vector x) { return larger(all(0), x); }

#ifdef __AVX512BF16__
typedef uint16_t number;

static inline vector load_some(const number *from, mask lanes) {
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, from)), 16);
}
static inline void store_some(number *to, vector x, mask lanes) {
    _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(x));
}
static inline vector inverse(vector x) { return _mm512_rcp14_ps(x); }
#else
typedef float number;

static inline vector load_some(const number *from, mask lanes) { return read_some(from, lanes); }
static inline void store_some(number *to, vector x, mask lanes) { write_some(to, x, lanes); }
static inline vector inverse(vector x) { return 1 / x; }
#endif

static inline vector load(const number *from) { return load_some(from, first(LANES)); }
static inline void store(number *to, vector x) { store_some(to, x, first(LANES)); }

// e^x = 2^n e^r for x up to 60, with as much of Taylor's series for r as a number can hold. NaN stays NaN.
static inline vector exponential(vector x) {
    x = larger(all(-60), x);  // Smaller results would soon be denormal, and slow.
    vector n = nearest(x * all(M_LOG2E)), r = x - n * all(M_LN2);
    vector rest = all(1 / 120.f);
    if (sizeof(number) == sizeof(float)) rest += r * (1 / 720.f + r * (1 / 5040.f));
    return times_two_to(1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * rest)))), n);
}
