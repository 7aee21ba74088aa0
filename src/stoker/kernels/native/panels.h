// The steps of a matrix product: pack both operands into panels, multiply those, and put the fp32 sums away.
#pragma once

#include "vector.h"

#define PANEL 32
// A tile of sums takes half of the registers: so many rows of two vectors.
#define TILE_ROWS (REGISTERS / 4)

// Panels are made of words of 32 bits. In bf16 a word holds two terms of a sum, which the processor takes at once.
typedef float word;
#define TERMS ((count)(sizeof(word) / sizeof(number)))

// Of numbers or of floats. One of its strides is 1.
typedef struct { char *data; count row, column, is_float; } matrix;

static inline matrix floats(float *data, count row) { return (matrix){(char *)data, row, 1, 1}; }
static inline matrix transposed(matrix m) { return (matrix){m.data, m.column, m.row, m.is_float}; }
static inline count element_size(matrix m) { return m.is_float ? sizeof(float) : sizeof(number); }

static inline void *element(matrix m, count row, count column) {
    return m.data + (row * m.row + column * m.column) * element_size(m);
}

static inline matrix from(matrix m, count row, count column) {
    return (matrix){element(m, row, column), m.row, m.column, m.is_float};
}

// Asks for a part of a dense row early. Activations come from memory or from another core, and a miss stalls a kernel.
static inline void prefetch(matrix m, count row, count column, count n) {
    char *at = element(m, row, column);
    for (count byte = 0; byte < n * element_size(m); byte += 64) __builtin_prefetch(at + byte);
}

// `words_at` gives the numbers that lie in memory from an element on. Those after the first `n` are 0, and not read.
// `pack_line` stores one line of a panel, from a matrix whose columns are dense.
#ifdef __AVX512BF16__
static inline vector words_at(matrix m, count row, count column, count n) {
    float *at = element(m, row, column);
    __mmask32 wanted = n >= 32 ? ~0u : n <= 0 ? 0 : (1u << n) - 1;
    if (!m.is_float) return (vector)_mm512_maskz_loadu_epi16(wanted, at);
    return (vector)_mm512_cvtne2ps_pbh(read_some(at + LANES, wanted >> LANES), read_some(at, wanted));
}

static inline void pack_line(word *line, matrix m, count rows, count depth) {
    __m512i even = (__m512i)words_at(m, 0, 0, rows), odd = (__m512i)words_at(m, 0, 1, depth > 1 ? rows : 0);
    for (int i = 0; i < PANEL; i += LANES) {
        integers mates = (LANE + i) | (LANE + i + PANEL) << 16;
        write_all(line + i, (vector)_mm512_permutex2var_epi16(even, (__m512i)mates, odd));
    }
}

static inline vector add_products(vector x, vector a, vector b) {
    return _mm512_dpbf16_ps(x, (__m512bh)a, (__m512bh)b);
}
#else
static inline vector words_at(matrix m, count row, count column, count n) {
    return read_some(element(m, row, column), first(n));
}

static inline void pack_line(word *line, matrix m, count rows, count depth) {
    for (int i = 0; i < PANEL; i += LANES) write_all(line + i, words_at(m, i, 0, rows - i));
}

static inline vector add_products(vector x, vector a, vector b) { return WIDE(fmadd)(a, b, x); }
#endif

// Perfect shuffles, as many as LANES has halvings, transpose a square.
static inline void transpose(vector rows[LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        vector mixed[LANES];
        for (int i = 0; i < LANES / 2; i++) interleave(mixed + 2 * i, rows[i], rows[i + LANES / 2]);
        for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

// The words in one panel. Scratch memory is counted in words too.
static inline count panel_size(count depth) { return rounded_up(depth, TERMS * LANES) / TERMS * PANEL; }
static inline count packed_size(count rows, count depth) { return rounded_up(rows, PANEL) / PANEL * panel_size(depth); }

// Stores (rows, depth) as panels of (depth / TERMS, 32 rows), filled up with zeros. Memory is read in its own order.
static inline void pack(word *to, matrix m, count rows, count depth) {
    count size = panel_size(depth);
    if (m.column != 1) {
        for (count k = 0; k < depth; k += TERMS)
            for (count i = 0; i < rows; i += PANEL)
                pack_line(to + i / PANEL * size + k / TERMS * PANEL, from(m, i, k), rows - i, depth - k);
        return;
    }
    for (count i = 0; i < rounded_up(rows, PANEL); i += LANES)
        for (count k = 0; k < depth; k += TERMS * LANES) {
            vector square[LANES];
            for (int r = 0; r < LANES; r++) square[r] = words_at(m, i + r, k, i + r < rows ? depth - k : 0);
            transpose(square);
            word *corner = to + i / PANEL * size + k / TERMS * PANEL + i % PANEL;
            for (int r = 0; r < LANES; r++) write_all(corner + r * PANEL, square[r]);
        }
}

// The dot products of `rows` packed rows with the 32 of one panel: written to `sums`, or added to them.
static inline void multiply(float *sums, count stride, const word *left, count rows, const word *panel, count depth,
                            int accumulate) {
    for (count i = 0; i < rows; i += TILE_ROWS)
        for (count j = 0; j < PANEL; j += 2 * LANES) {
            const word *a = left + i / PANEL * panel_size(depth) + i % PANEL, *b = panel + j;
            float *corner = sums + i * stride + j;
            vector tile[TILE_ROWS][2];
            for (int r = 0; r < TILE_ROWS; r++)
                for (int h = 0; h < 2; h++)
                    tile[r][h] = accumulate ? read_all(corner + r * stride + h * LANES) : all(0);
            for (count k = 0; k < rounded_up(depth, TERMS) / TERMS * PANEL; k += PANEL)
                for (int r = 0; r < TILE_ROWS; r++)
                    for (int h = 0; h < 2; h++)
                        tile[r][h] = add_products(tile[r][h], all(a[k + r]), read_all(b + k + h * LANES));
            for (int r = 0; r < TILE_ROWS; r++)
                for (int h = 0; h < 2; h++) write_all(corner + r * stride + h * LANES, tile[r][h]);
        }
}

// Up to LANES neighbours in a row, which must be dense.
static inline vector get(matrix m, count row, count column, mask lanes) {
    void *at = element(m, row, column);
    return m.is_float ? read_some(at, lanes) : load_some(at, lanes);
}

static inline void put(matrix m, count row, count column, vector x, mask lanes) {
    if (m.is_float) write_some(element(m, row, column), x, lanes);
    else store_some(element(m, row, column), x, lanes);
}

static inline void copy(matrix to, matrix m, count rows, count columns) {
    for (count i = 0; i < rows; i++) {
        prefetch(to, i + 16, 0, columns);
        for (count j = 0; j < columns; j += LANES) put(to, i, j, get(m, i, j, first(columns - j)), first(columns - j));
    }
}

// Cuts the next `size` words from a thread's scratch memory.
static inline float *take(float **scratch, count size) { return (*scratch += size) - size; }

// What becomes of the sums of a product, after its bias is added.
enum { PLUS_OTHER, SQUARED_RELU, TIMES_SLOPE };

count product_scratch(int threads, count columns, count depth);
void product(int threads, const matrix *left, const matrix *right, const matrix *bias, const matrix *other,
             const matrix *out, float *scratch, count ending, count rows, count columns, count depth);
