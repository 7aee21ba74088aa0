// The three bf16 instructions in plain AVX-512, so that a processor without them can test the kernels that use them.
#include <immintrin.h>

static inline __m256i rounded(__m512 x) {
    __v16su bits = (__v16su)x, nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
    __mmask16 is_nan = _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q);
    return _mm512_cvtepi32_epi16(_mm512_mask_set1_epi32((__m512i)(nearest_even >> 16), is_nan, 0x7FC0));
}

#define LOW(x) ((__m512)((__v16su)(x) << 16))
#define HIGH(x) ((__m512)((__v16su)(x) >> 16 << 16))

#define __AVX512BF16__ 1
#define __m512bh __m512
#define _mm512_cvtneps_pbh rounded
#define _mm512_cvtne2ps_pbh(high, low) _mm512_inserti64x4(_mm512_castsi256_si512(rounded(low)), rounded(high), 1)
#define _mm512_dpbf16_ps(sums, a, b) ((sums) + HIGH(a) * HIGH(b) + LOW(a) * LOW(b))
