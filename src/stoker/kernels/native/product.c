// Matrix products, with sums in fp32. Each operand may be stored in fp32 too, and in either order, so nothing
// is cast or transposed beforehand. The order of the sums does not depend on the threads.
#include "panels.h"

// A thread works on so many rows, columns and terms at a time. They fit in its second-level cache.
#define ROWS 128
#define COLUMNS 512
#define DEPTH (128 * TERMS)
#define OWN (ROWS * DEPTH / TERMS + ROWS * COLUMNS)
#define CACHE_LINE 64

typedef struct {
    matrix left, bias, other, out;
    word *right;
    count ending, rows, columns, depth;
} problem;

// The right operand is packed once. Its slices of DEPTH terms follow each other, and hold their panels in order.
static inline word *panel_at(const problem *p, count column, count term) {
    return p->right + packed_size(p->columns, term) + packed_size(column, smaller(DEPTH, p->depth - term));
}

// A part of a matrix that will soon be needed. It is fetched in `steps`, while the processor multiplies.
typedef struct { char *start; count stride, bytes, rows, done, per_step; } ahead;

static inline ahead ahead_of(matrix m, count rows, count columns, count steps) {
    if (m.column != 1) return ahead_of(transposed(m), columns, rows, steps);
    count size = element_size(m), bytes = columns * size;
    return (ahead){m.data, m.row * size, bytes, rows, 0, rows * (bytes / CACHE_LINE + 1) / steps + 1};
}

static inline void fetch(ahead *a) {
    for (count n = 0; n < a->per_step && a->rows > 0; n++) {
        _mm_prefetch(a->start + a->done, _MM_HINT_T1);
        if ((a->done += CACHE_LINE) >= a->bytes) a->start += a->stride, a->rows--, a->done = 0;
    }
}

static inline void finish(const problem *p, const float *tile, count row, count column) {
    matrix out = p->out, other = p->other;
    count rows = smaller(TILE_ROWS, p->rows - row), ending = p->ending;
    for (count j = column; j < smaller(column + PANEL, p->columns); j += LANES) {
        mask lanes = first(p->columns - j);
        vector bias = p->bias.data ? get(p->bias, 0, j, lanes) : all(0);
        for (count r = 0; r < rows; r++) {
            vector x = read_all(tile + r * PANEL + j - column) + bias;
            if (ending == SQUARED_RELU) x = relu(x) * relu(x);
            else if (ending == TIMES_SLOPE) x *= 2 * WIDE(sqrt)(get(other, row + r, j, lanes));
            else if (other.data) x += get(other, row + r, j, lanes);
            put(out, row + r, j, x, lanes);
        }
    }
}

// Adds one slice of terms to the block of `height` rows whose corner is (i, j).
static void add_slice(const problem *p, float *own, count i, count j, count k, count height) {
    word *left = take(&own, ROWS * DEPTH / TERMS);
    count tall = smaller(height, p->rows - i), wide = smaller(COLUMNS, p->columns - j);
    count deep = smaller(DEPTH, p->depth - k), is_last = k + deep == p->depth;
    count tiles = rounded_up(tall, TILE_ROWS) / TILE_ROWS, panels = rounded_up(wide, PANEL) / PANEL;
    count next_i = is_last ? i + height : i, next_k = is_last ? 0 : k + DEPTH;
    ahead next_left = ahead_of(from(p->left, next_i, next_k), smaller(height, p->rows - next_i),
                               smaller(DEPTH, p->depth - next_k), tiles * panels);
    pack(left, from(p->left, i, k), tall, deep);
    for (count c = 0; c < wide; c += PANEL) {
        word *panel = panel_at(p, j + c, k);
        word *next = c + PANEL < wide ? panel + panel_size(deep) : panel_at(p, j, next_k);
        ahead next_panel = ahead_of(floats(next, 0), 1, panel_size(deep), tiles);
        for (count r = 0; r < tall; r += TILE_ROWS) {
            float *tile = p->depth > DEPTH ? own + c * ROWS + r * PANEL : own;
            fetch(&next_left);
            fetch(&next_panel);
            for (count row = i + r; is_last && row < i + r + TILE_ROWS; row++) {
                __builtin_prefetch(element(p->out, row, j + c), 1);
                if (p->other.data) __builtin_prefetch(element(p->other, row, j + c));
            }
            multiply(tile, PANEL, left + packed_size(r - r % PANEL, deep) + r % PANEL, TILE_ROWS, panel, deep, k > 0);
            if (is_last) finish(p, tile, i + r, j + c);
        }
    }
}

count product_scratch(int threads, count columns, count depth) { return threads * OWN + packed_size(columns, depth); }

void product(int threads, const matrix *left, const matrix *right, const matrix *bias, const matrix *other,
             const matrix *out, float *scratch, count ending, count rows, count columns, count depth) {
    problem p = {*left, *bias, *other, *out, scratch + threads * OWN, ending, rows, columns, depth};
    count height = ROWS, across = rounded_up(columns, COLUMNS) / COLUMNS;
    while (height > PANEL && rounded_up(rows, height) / height * across < threads) height /= 2;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(guided)
        for (count k = 0; k < depth; k += DEPTH)
            for (count j = 0; j < columns; j += COLUMNS)
                pack(panel_at(&p, j, k), transposed(from(*right, k, j)), smaller(COLUMNS, columns - j),
                     smaller(DEPTH, depth - k));
#pragma omp for collapse(2) schedule(guided) nowait
        for (count j = 0; j < columns; j += COLUMNS)
            for (count i = 0; i < rows; i += height)
                for (count k = 0; k < depth; k += DEPTH)
                    add_slice(&p, scratch + omp_get_thread_num() * OWN, i, j, k, height);
    }
}
