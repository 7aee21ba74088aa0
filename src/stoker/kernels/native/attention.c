// Causal self-attention, one head at a time and 32 queries at a time, so that the scores never leave the cache.
// Scores are held as (keys, queries), which makes the sums of the softmax run down whole vectors.
#include "panels.h"

enum { QUERY, KEY, VALUE };

// One head, and what a thread needs to work on it.
typedef struct {
    count length, width, stride;
    const float *rotation;  // (length, 2, width / 2): cosines, then sines. NULL leaves queries and keys as they are.
    double eps;             // Above 0, they are also divided by their root mean square.
    word *keys, *values, *by_feature, *block, *scores;
    float *turned[2], *weights, *grad_scores, *grads[3], *end;
} head;

static head head_in(float *own, count length, count width, const float *rotation, double eps) {
    count padded = rounded_up(length, PANEL), stride = rounded_up(width, PANEL);
    head h = {length, width, stride, rotation, eps};
    h.keys = take(&own, packed_size(length, width));
    h.values = take(&own, packed_size(length, width));
    h.by_feature = take(&own, packed_size(width, length));
    h.block = take(&own, packed_size(width, PANEL));
    h.scores = take(&own, packed_size(length, PANEL));
    for (int part = QUERY; part <= KEY; part++) h.turned[part] = take(&own, padded * stride);
    h.weights = take(&own, padded * PANEL);
    h.grad_scores = take(&own, padded * PANEL);
    for (int part = QUERY; part <= VALUE; part++) h.grads[part] = take(&own, padded * stride);
    h.end = own;
    return h;
}

count attention_scratch(int threads, count length, count width) {
    return threads * (head_in(NULL, length, width, NULL, 0).end - (float *)NULL);
}

// One head's rows in a tensor of (batch, length, parts, heads, width).
static inline matrix rows_of(const head *h, const number *x, count index, count heads, count part, count parts) {
    count stride = parts * heads * h->width;
    x += index / heads * h->length * stride + (part * heads + index % heads) * h->width;
    return (matrix){(char *)x, stride, 1, 0};
}

static inline float dot(matrix a, matrix b, count i, count width) {
    vector total = all(0);
    for (count j = 0; j < width; j += LANES) total += get(a, i, j, first(width - j)) * get(b, i, j, first(width - j));
    return sum(total);
}

static inline float scale_of(const head *h, matrix x, count i) {
    return h->eps ? 1 / sqrtf(dot(x, x, i, h->width) / h->width + (float)h->eps) : 1;
}

// Turns each feature of a row's first half with its mate in the second: forwards, or with a `direction` of -1 back.
static inline void turn(const head *h, matrix to, matrix x, count i, float scale, float direction) {
    count half = h->width / 2;
    matrix angles = floats((float *)h->rotation, h->width);
    for (count j = 0; j < half; j += LANES) {
        mask lanes = first(half - j);
        vector cos = get(angles, i, j, lanes) * scale, sin = get(angles, i, half + j, lanes) * (scale * direction);
        vector real = get(x, i, j, lanes), imaginary = get(x, i, half + j, lanes);
        put(to, i, j, real * cos - imaginary * sin, lanes);
        put(to, i, half + j, real * sin + imaginary * cos, lanes);
    }
}

static matrix positioned(const head *h, matrix x, int part) {
    if (!h->rotation) return x;
    matrix turned = floats(h->turned[part], h->stride);
    for (count i = 0; i < h->length; i++) turn(h, turned, x, i, scale_of(h, x, i), 1);
    return turned;
}

static void positioned_backward(const head *h, matrix out, matrix x, int part) {
    matrix grad = floats(h->grads[part], h->stride);
    if (!h->rotation || part == VALUE) return copy(out, grad, h->length, h->width);
    matrix turned = floats(h->turned[part], h->stride);
    for (count i = 0; i < h->length; i++) {
        float along = h->eps ? dot(grad, turned, i, h->width) / h->width : 0;
        for (count j = 0; j < h->width; j += LANES) {
            mask lanes = first(h->width - j);
            put(grad, i, j, get(grad, i, j, lanes) - get(turned, i, j, lanes) * along, lanes);
        }
        turn(h, out, grad, i, scale_of(h, x, i), -1);
    }
}

// Turns the scores of the last 32 of `seen` positions into their weights.
static void softmax(float *scores, count seen, float scale) {
    for (count half = 0; half < PANEL; half += LANES) {
        float *column = scores + half;
        count query = seen - PANEL + half;
        vector highest = all(-INFINITY), totals = all(0);
        for (count key = 0; key < seen; key++)
            highest = either(first(key - query), highest, larger(highest, read_all(column + key * PANEL)));
        for (count key = 0; key < seen; key++) {
            vector odds = exponential((read_all(column + key * PANEL) - highest) * scale);
            odds = either(first(key - query), all(0), odds);
            write_all(column + key * PANEL, odds);
            totals += odds;
        }
        vector share = 1 / totals;
        for (count j = 0; j < seen * PANEL; j += PANEL) write_all(column + j, read_all(column + j) * share);
    }
}

// Turns the gradient of the weights into that of the scores.
static void softmax_backward(float *grad, const float *weights, count seen, float scale) {
    for (count half = 0; half < PANEL; half += LANES) {
        vector mean = all(0);
        for (count j = half; j < seen * PANEL; j += PANEL)
            mean += read_all(grad + j) * read_all(weights + j);
        for (count j = half; j < seen * PANEL; j += PANEL)
            write_all(grad + j, (read_all(grad + j) - mean) * read_all(weights + j) * scale);
    }
}

// The dot products of the block of rows at `start` with all packed rows up to its end.
static void dots(const head *h, float *out, const word *packed, matrix rows, count start) {
    pack(h->block, from(rows, start, 0), smaller(PANEL, h->length - start), h->width);
    multiply(out, PANEL, packed, start + PANEL, h->block, h->width, 0);
}

// Writes, for each query of the block, the sum of the rows in `by_feature` under its weights.
static void gather(const head *h, float *out, float *weights, count start) {
    count seen = smaller(start + PANEL, h->length);
    pack(h->scores, transposed(floats(weights, PANEL)), PANEL, seen);
    for (count j = 0; j < h->width; j += PANEL)
        multiply(out + start * h->stride + j, h->stride, h->scores, PANEL, h->by_feature + packed_size(j, h->length),
                 seen, 0);
}

// Adds, for each key, the sum of the block's rows under its weights.
static void spread(const head *h, float *total, float *weights, matrix rows, count start) {
    count queries = smaller(PANEL, h->length - start);
    pack(h->scores, floats(weights, PANEL), start + PANEL, queries);
    pack(h->block, transposed(from(rows, start, 0)), h->width, queries);
    for (count j = 0; j < h->width; j += PANEL)
        multiply(total + j, h->stride, h->scores, start + PANEL, h->block + packed_size(j, queries), queries, 1);
}

// `parts` is (batch, length, 3, heads, width), and `out` (batch, length, heads, width).
void attention(int threads, const number *parts, number *out, const float *rotation, float *scratch, count batch,
               count length, count heads, count width, double eps) {
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (count n = 0; n < batch * heads; n++) {
        float *own = scratch + attention_scratch(omp_get_thread_num(), length, width);
        head h = head_in(own, length, width, rotation, eps);
        matrix queries = positioned(&h, rows_of(&h, parts, n, heads, QUERY, 3), QUERY);
        pack(h.keys, positioned(&h, rows_of(&h, parts, n, heads, KEY, 3), KEY), length, width);
        pack(h.by_feature, transposed(rows_of(&h, parts, n, heads, VALUE, 3)), width, length);
        float *mixed = h.grads[VALUE];
        for (count start = 0; start < length; start += PANEL) {
            dots(&h, h.weights, h.keys, queries, start);
            softmax(h.weights, start + PANEL, 1 / sqrtf(width));
            gather(&h, mixed, h.weights, start);
        }
        copy(rows_of(&h, out, n, heads, 0, 1), floats(mixed, h.stride), length, width);
    }
}

// Computes the weights again, which is faster than reading them from memory.
void attention_backward(int threads, const number *grad, const number *parts, number *grad_parts, const float *rotation,
                        float *scratch, count batch, count length, count heads, count width, double eps) {
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (count n = 0; n < batch * heads; n++) {
        float *own = scratch + attention_scratch(omp_get_thread_num(), length, width);
        head h = head_in(own, length, width, rotation, eps);
        matrix queries = positioned(&h, rows_of(&h, parts, n, heads, QUERY, 3), QUERY);
        matrix keys = positioned(&h, rows_of(&h, parts, n, heads, KEY, 3), KEY);
        matrix grads = rows_of(&h, grad, n, heads, 0, 1);
        pack(h.keys, keys, length, width);
        pack(h.by_feature, transposed(keys), width, length);
        pack(h.values, rows_of(&h, parts, n, heads, VALUE, 3), length, width);
        memset(h.grads[KEY], 0, (h.end - h.grads[KEY]) * sizeof(float));
        for (count start = 0; start < length; start += PANEL) {
            dots(&h, h.weights, h.keys, queries, start);
            softmax(h.weights, start + PANEL, 1 / sqrtf(width));
            spread(&h, h.grads[VALUE], h.weights, grads, start);
            dots(&h, h.grad_scores, h.values, grads, start);
            softmax_backward(h.grad_scores, h.weights, start + PANEL, 1 / sqrtf(width));
            spread(&h, h.grads[KEY], h.grad_scores, queries, start);
            gather(&h, h.grads[QUERY], h.grad_scores, start);
        }
        for (int part = QUERY; part <= VALUE; part++)
            positioned_backward(&h, rows_of(&h, grad_parts, n, heads, part, 3),
                                rows_of(&h, parts, n, heads, part, 3), part);
    }
}
