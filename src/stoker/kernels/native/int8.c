// Products with frozen weights in 8 bits, with a low-rank adapter's part added on the way. kernels/int8.py says how
// rows are rotated and rounded. The integer sums are exact, so every build gives the same ones.
#include "panels.h"

#define BLOCK 64
#define MOST_TERMS 2048
// A tile of sums takes three quarters of the registers. A thread keeps a block of rows in its second-level cache.
#define TALL 6
#define VECTORS (REGISTERS / 8)
#define ROWS (16 * TALL)
#define COLUMNS 256
// The instructions want one factor without a sign, so weights are stored with this added.
#define OFFSET 128
#define OFFSETS (int32_t)0x80808080

#ifdef __AVX512F__
typedef __m512i bits;
#define INTEGER(operation) _mm512_##operation
#else
typedef __m256i bits;
#define INTEGER(operation) _mm256_##operation
#endif

// Each lane of a vector of weights holds four terms of one output.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
typedef int8_t term;

static inline integers as_bytes(const term *values) { return (integers)read_all(values); }
static inline integers part_of(integers weights, int part) { return weights; }
static inline integers add_terms(integers sums, integers weights, int32_t terms) {
    return (integers)INTEGER(dpbusd_epi32)((bits)sums, (bits)weights, INTEGER(set1_epi32)(terms));
}
#else
// Without VNNI, the one instruction that multiplies bytes saturates at 16 bits. So they are widened, two at a time.
typedef int16_t term;

// The first two terms of a lane go to its even bytes, and the others to its odd ones.
static inline integers as_bytes(const term *values) {
    vector low = read_all(values), high = read_all(values + 2 * LANES);
    integers even = (integers)either(first(LANES / 2), permuted(low, 2 * LANE), permuted(high, 2 * LANE));
    integers odd = (integers)either(first(LANES / 2), permuted(low, 2 * LANE + 1), permuted(high, 2 * LANE + 1));
    return (even & 0x00FF00FF) | (odd & 0x00FF00FF) << 8;
}
static inline integers part_of(integers weights, int part) {
    return part ? (integers)INTEGER(srli_epi16)((bits)weights, 8) : weights & 0x00FF00FF;
}
static inline integers add_terms(integers sums, integers weights, int32_t terms) {
    bits products = INTEGER(madd_epi16)((bits)weights, INTEGER(set1_epi32)(terms));
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));  // In place. The compiler would move each sum about.
    return sums;
}
#endif

typedef term terms __attribute__((vector_size(LANES * sizeof(term)), aligned(1)));

// Bytes are (outputs / LANES, depth / 4, LANES, 4).
typedef struct { uint8_t *bytes; float *scales; } weights;
typedef struct { term *values; float scale; int32_t offset; } rounded_row;

typedef struct {
    const rounded_row *left;
    weights right;
    matrix narrow, up, bias, other, out;
    count rows, columns, depth, rank;
    word *narrow_words, *up_panels;
} problem;

static inline vector with_sign(vector x, integers is_negative) { return (vector)((integers)x ^ is_negative << 31); }

static inline void rotate(vector block[BLOCK / LANES]) {
    for (int v = 0; v < BLOCK / LANES; v++) {
        integers place = LANE + v * LANES, pairs = place & place >> 3;
        vector x = with_sign(block[v], pairs ^ pairs >> 1 ^ pairs >> 2);
#pragma GCC unroll 4
        for (int bit = 0; 1 << bit < LANES; bit++)
            x = x * with_sign(all(1), LANE >> bit) + permuted(x, LANE ^ 1 << bit);
        block[v] = x;
    }
#pragma GCC unroll 4
    for (int distance = 1; distance < BLOCK / LANES; distance *= 2)
#pragma GCC unroll 8
        for (int v = 0; v < BLOCK / LANES; v++)
            if (!(v & distance)) {
                vector low = block[v], high = block[v + distance];
                block[v] = low + high, block[v + distance] = low - high;
            }
}

static inline rounded_row round_row(term *values, matrix m, count row, count depth) {
    vector rotated[MOST_TERMS / LANES];
    bits highest = {0};  // Compared as integers, so that a NaN wins and then spoils the scale.
    for (count k = 0; k < depth; k += BLOCK) {
        vector block[BLOCK / LANES];
        prefetch(m, row + 3, k, BLOCK);
        for (int v = 0; v < BLOCK / LANES; v++) block[v] = get(m, row, k + v * LANES, first(depth - k - v * LANES));
        rotate(block);
        for (int v = 0; v < BLOCK / LANES; v++) {
            rotated[k / LANES + v] = block[v];
            highest = INTEGER(max_epi32)(highest, (bits)((integers)block[v] & INT32_MAX));
        }
    }
    for (int distance = LANES / 2; distance; distance /= 2)
        highest = INTEGER(max_epi32)(highest, (bits)permuted((vector)highest, LANE ^ distance));
    float top = ((vector)highest)[0] + 1e-30f;
    integers total = {0};
    for (count k = 0; k < rounded_up(depth, BLOCK); k += LANES) {
        integers whole = (integers)INTEGER(cvtps_epi32)(rotated[k / LANES] * (127 / top));
        *(terms *)(values + k) = __builtin_convertvector(whole, terms);
        total += whole;
    }
    return (rounded_row){values, top / (127 * 8), -OFFSET * (int32_t)sum(__builtin_convertvector(total, vector))};
}

// Rounds and stores the weights of one vector of outputs, from `output` on. They may lie in either order.
static void store_weights(weights to, matrix m, count output, count outputs, count depth) {
    count padded = rounded_up(depth, BLOCK), height = smaller(LANES, outputs - output);
    float turned[LANES][MOST_TERMS + LANES];  // Rows that are a power of two apart would compete for the cache.
    term values[LANES][MOST_TERMS + BLOCK];
    vector square[LANES];
    m = from(m, output, 0);
    if (m.column != 1) {
        for (count k = 0; k < depth; k += LANES) {
            for (int r = 0; r < LANES; r++) {
                __builtin_prefetch(element(m, 4 * LANES, k + r), 0, 2);
                square[r] = get(transposed(m), k + r, 0, first(k + r < depth ? height : 0));
            }
            transpose(square);
            for (int r = 0; r < LANES; r++) write_all(turned[r] + k, square[r]);
        }
        m = floats(turned[0], MOST_TERMS + LANES);
    }
    for (count r = 0; r < height; r++) to.scales[output + r] = round_row(values[r], m, r, depth).scale;
    for (count k = 0; k < padded; k += 4 * LANES) {
        for (int r = 0; r < LANES; r++) square[r] = (vector)(as_bytes(values[smaller(r, height - 1)] + k) ^ OFFSETS);
        transpose(square);
        for (int r = 0; r < LANES; r++) write_all(to.bytes + output * padded + (k + 4 * r) * LANES, square[r]);
    }
}

// The outputs whose corner is (i, j). Beyond the last row it repeats that one, and stores nothing.
static inline __attribute__((always_inline)) void tile(const problem *p, count i, count j, const int vectors) {
    count stream = p->depth * LANES, rows[TALL];
    const uint8_t *right = p->right.bytes + j * p->depth, *soon = right + (VECTORS + i / TALL % VECTORS) * stream;
    const int32_t *left[TALL];
    integers sums[TALL][VECTORS];
    UNROLLED for (int r = 0; r < TALL; r++) {
        rows[r] = smaller(i + r, p->rows - 1);
        left[r] = (int32_t *)p->left[rows[r]].values;
        prefetch(p->out, rows[r], j, vectors * LANES);
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (integers){0} + p->left[rows[r]].offset;
    }
    for (count k = 0; k < p->depth / 4; k++) {
        _mm_prefetch(soon + k * sizeof(bits), _MM_HINT_T1);
        UNROLLED for (int part = 0; part < (int)sizeof(term); part++) {
            integers w[VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++)
                w[v] = part_of((integers)read_all(right + v * stream + k * sizeof(bits)), part);
            UNROLLED for (int r = 0; r < TALL; r++)
                UNROLLED for (int v = 0; v < vectors; v++) {
                    sums[r][v] = add_terms(sums[r][v], w[v], left[r][k * sizeof(term) + part]);
                    __asm__("" : "+v"(sums[r][v]));  // Or else the compiler keeps some of the sums in memory.
                }
        }
    }
    vector x[TALL][VECTORS];
    mask lanes[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        lanes[v] = first(p->columns - j - v * LANES);
        vector scales = read_some(p->right.scales + j + v * LANES, lanes[v]);
        vector bias = p->bias.data ? get(p->bias, 0, j + v * LANES, lanes[v]) : all(0);
        UNROLLED for (int r = 0; r < TALL; r++)
            x[r][v] = __builtin_convertvector(sums[r][v], vector) * p->left[rows[r]].scale * scales + bias;
    }
    count words = panel_size(p->rank) / PANEL;
    for (count n = 0; n * TERMS < p->rank; n++) {
        vector up[VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            uint64_t column = j + v * LANES;
            up[v] = read_all(p->up_panels + (column / PANEL * words + n) * PANEL + column % PANEL);
        }
        UNROLLED for (int r = 0; r < TALL; r++)
            UNROLLED for (int v = 0; v < vectors; v++)
                x[r][v] = add_products(x[r][v], all(p->narrow_words[rows[r] * words + n]), up[v]);
    }
    matrix other = p->other, out = p->out;
    UNROLLED for (int r = 0; r < TALL; r++)
        if (i + r < p->rows) UNROLLED for (int v = 0; v < vectors; v++) {
            if (other.data) x[r][v] += get(other, i + r, j + v * LANES, lanes[v]);
            put(out, i + r, j + v * LANES, x[r][v], lanes[v]);
        }
}

static void multiply_block(const problem *p, count row, count height, count column, count width) {
    count end = smaller(column + width, p->columns);
    for (count j = column; j < end;) {
        int is_wide = end - j > (VECTORS - 1) * LANES;
        for (count i = row; i < smaller(row + height, p->rows); i += TALL)
            if (is_wide) tile(p, i, j, VECTORS);
            else tile(p, i, j, 1);
        j += is_wide ? VECTORS * LANES : LANES;
    }
}

// `bytes` has room for whole vectors of outputs, and for whole blocks of terms.
void int8_weights(int threads, const matrix *weight, uint8_t *bytes, float *scales, count outputs, count depth) {
#pragma omp parallel for num_threads(threads) schedule(guided, 4)
    for (count j = 0; j < outputs; j += LANES) store_weights((weights){bytes, scales}, *weight, j, outputs, depth);
}

count int8_product_scratch(int threads, count rows, count columns, count depth, count rank) {
    count padded = rounded_up(depth, BLOCK), ranks = rounded_up(rank, LANES);
    count of_adapter = packed_size(columns, rank) + packed_size(rows, rank);
    return of_adapter + ranks * (padded / 4 + 1) + rows * (sizeof(rounded_row) + padded * sizeof(term)) / 4;
}

// out = x @ right.T + narrow @ up + bias + other, having written narrow = x @ down.T. Only `narrow` must be in fp32.
// All threads of a team call this together.
static void multiply_all(problem p, matrix x, matrix down, float *scratch) {
    count rows = p.rows, depth = p.depth, padded = rounded_up(depth, BLOCK), ranks = rounded_up(p.rank, LANES);
    weights adapter = {(uint8_t *)take(&scratch, ranks * padded / 4)};
    adapter.scales = take(&scratch, ranks);
    p.up_panels = take(&scratch, packed_size(p.columns, p.rank));
    p.narrow_words = take(&scratch, packed_size(rows, p.rank));
    term *values = (term *)take(&scratch, rows * padded * sizeof(term) / 4);
    rounded_row *left = (rounded_row *)scratch;
    p.left = left, p.depth = padded;
    problem narrowing = {left, adapter, .out = p.narrow, .rows = rows, .columns = p.rank, .depth = padded};
    count width = rows > ROWS ? COLUMNS : VECTORS * LANES, words = panel_size(p.rank) / PANEL;
    if (p.rank) {
#pragma omp single nowait
        pack(p.up_panels, transposed(p.up), p.columns, p.rank);
#pragma omp for schedule(dynamic)
        for (count n = 0; n < p.rank; n += LANES) store_weights(adapter, down, n, p.rank, depth);
    }
#pragma omp for schedule(guided)
    for (count i = 0; i < rows; i += TALL) {
        for (count r = i; r < smaller(i + TALL, rows); r++) left[r] = round_row(values + r * padded, x, r, depth);
        multiply_block(&narrowing, i, TALL, 0, p.rank);
        for (count r = i; r < smaller(i + TALL, rows); r++)
            for (count n = 0; n < p.rank; n += TERMS * LANES)
                write_all(p.narrow_words + r * words + n / TERMS, words_at(p.narrow, r, n, p.rank - n));
    }
#pragma omp for collapse(2) schedule(guided)
    for (count i = 0; i < rows; i += ROWS)
        for (count j = 0; j < p.columns; j += width) multiply_block(&p, i, ROWS, j, width);
}

void int8_product(int threads, const matrix *x, uint8_t *bytes, float *scales, const matrix *down, const matrix *narrow,
                  const matrix *up, const matrix *bias, const matrix *other, const matrix *out, float *scratch,
                  count rows, count columns, count depth, count rank) {
    problem p = {NULL, {bytes, scales}, *narrow, *up, *bias, *other, *out, rows, columns, depth, rank};
#pragma omp parallel num_threads(threads)
    multiply_all(p, *x, *down, scratch);
}

void int8_linear(matrix x, const void *slices, matrix bias, matrix out, float *scratch, count rows, count columns,
                 count depth, int adds) {
    for (count k = 0; k < depth; k += MOST_TERMS) {
        problem p = {.right = ((const weights *)slices)[k / MOST_TERMS], .out = out, .rows = rows, .columns = columns};
        p.depth = smaller(MOST_TERMS, depth - k);
        if (!k) p.bias = bias;
        if (k || adds) p.other = out;
        multiply_all(p, from(x, 0, k), (matrix){0}, scratch);
    }
}
