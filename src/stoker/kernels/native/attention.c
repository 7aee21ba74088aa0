// Self-attention, one head at a time and 32 queries at a time, so that the scores never leave the cache.
// Scores are held as (keys, queries), which makes the sums of the softmax run down whole vectors.
#include "panels.h"

enum { QUERY, KEY, VALUE };
// The processor does not foresee rows that lie as far apart as a head's.
#define AHEAD 16

// The queries that see a key, or any of a panel of keys. Also a run of keys.
typedef struct { int32_t first, end; } span;

// One head, and what a thread needs to work on it.
typedef struct {
    count length, width, stride;
    const float *rotation;  // (length, 2, width / 2): cosines, then sines. NULL leaves queries and keys as they are.
    double eps;             // Above 0, they are also divided by their root mean square.
    count key_head;         // The one whose keys and values are packed, counted through the batch.
    span *of_key, *of_panel, *runs;
    count run_count, seen;  // The keys that the present block of queries looks at, in whole panels.
    word *keys, *values, *by_feature, *block, *scores;
    float *turned[2], *weights, *grad_scores, *grads[3], *end;
} head;

static head head_in(float *own, count length, count width, const float *rotation, double eps) {
    count padded = rounded_up(length, PANEL), stride = rounded_up(width, PANEL);
    head h = {length, width, stride, rotation, eps, -1};
    h.of_key = (span *)take(&own, 2 * padded);
    h.of_panel = (span *)take(&own, padded);
    h.runs = (span *)take(&own, padded);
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

// Without `spans`, attention is causal.
static head own_head(float *scratch, const span *spans, count length, count width, const float *rotation, double eps) {
    head h = head_in(scratch + attention_scratch(omp_get_thread_num(), length, width), length, width, rotation, eps);
    for (count key = 0; key < rounded_up(length, PANEL); key++) {
        span own = h.of_key[key] = key >= length ? (span){length, 0} : spans ? spans[key] : (span){key, length};
        span *any = h.of_panel + key / PANEL;
        *any = key % PANEL ? (span){smaller(any->first, own.first), any->end > own.end ? any->end : own.end} : own;
    }
    return h;
}

// Heads that share their keys and values follow each other, so a thread may have them packed already.
static inline int needs_keys(head *h, count key_head) {
    int is_other = h->key_head != key_head;
    h->key_head = key_head;
    return is_other;
}

// Finds the keys that the block of queries at `start` needs.
static void look_from(head *h, count start) {
    h->run_count = h->seen = 0;
    for (count key = 0; key < h->length; key += PANEL) {
        span any = h->of_panel[key / PANEL];
        if (any.first >= start + PANEL || any.end <= start) continue;
        if (!h->run_count || h->runs[h->run_count - 1].end != key) h->runs[h->run_count++].first = key;
        h->runs[h->run_count - 1].end = key + PANEL;
        h->seen += PANEL;
    }
}

// One head's rows in a tensor of (batch, length, heads, width).
static inline matrix rows_of(const head *h, const number *x, count example, count heads, count index) {
    return (matrix){(char *)(x + (example * h->length * heads + index) * h->width), heads * h->width, 1, 0};
}

// A query head's own rows of one part, where the queries, keys and values of a position lie side by side.
static inline matrix part_of(const head *h, const number *parts, count n, count heads, count key_heads, int part) {
    count index = part == QUERY ? n % heads : heads + (part - KEY) * key_heads + n % heads / (heads / key_heads);
    return rows_of(h, parts, n / heads, heads + 2 * key_heads, index);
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
    prefetch(direction > 0 ? x : to, i + AHEAD, 0, h->width);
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

// Turns the scores of the block of queries at `start` into their weights.
static void softmax(const head *h, count start) {
    const float scale = 1 / sqrtf(h->width);
    const integers hidden = (integers)all(-INFINITY);
    for (count half = 0; half < PANEL; half += LANES) {
        float *column = h->weights + half, *at = column;
        integers query = LANE + (int32_t)(start + half);
        vector highest = all(-INFINITY), totals = all(0);
        for (span *run = h->runs; run < h->runs + h->run_count; run++)
            for (span *key = h->of_key + run->first; key < h->of_key + run->end; key++, at += PANEL) {
                integers sees = (query >= key->first) & (query < key->end);
                vector score = (vector)(((integers)read_all(at) & sees) | (hidden & ~sees));
                write_all(at, score);
                highest = larger(highest, score);
            }
        for (count j = 0; j < h->seen * PANEL; j += PANEL) {
            vector score = read_all(column + j);
            vector odds = (vector)((integers)exponential((score - highest) * scale) & ((integers)score != hidden));
            write_all(column + j, odds);
            totals += odds;
        }
        vector share = 1 / totals;
        for (count j = 0; j < h->seen * PANEL; j += PANEL) write_all(column + j, read_all(column + j) * share);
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

// The dot products of the block of rows at `start` with the packed rows that it sees.
static void dots(const head *h, float *out, const word *packed, matrix rows, count start) {
    pack(h->block, from(rows, start, 0), smaller(PANEL, h->length - start), h->width);
    for (span *run = h->runs; run < h->runs + h->run_count; out += (run->end - run->first) * PANEL, run++)
        multiply(out, PANEL, packed + packed_size(run->first, h->width), run->end - run->first, h->block, h->width, 0);
}

// Writes, for each query of the block, the sum of the rows in `by_feature` under its weights.
static void gather(const head *h, float *out, float *weights, count start) {
    for (span *run = h->runs; run < h->runs + h->run_count; weights += (run->end - run->first) * PANEL, run++) {
        count keys = smaller(run->end, h->length) - run->first;
        pack(h->scores, transposed(floats(weights, PANEL)), PANEL, keys);
        for (count j = 0; j < h->width; j += PANEL) {
            const word *panel = h->by_feature + packed_size(j, h->length) + panel_size(run->first);
            multiply(out + start * h->stride + j, h->stride, h->scores, PANEL, panel, keys, run > h->runs);
        }
    }
}

// Adds, for each key, the sum of the block's rows under its weights.
static void spread(const head *h, float *total, float *weights, matrix rows, count start) {
    count queries = smaller(PANEL, h->length - start);
    pack(h->block, transposed(from(rows, start, 0)), h->width, queries);
    for (span *run = h->runs; run < h->runs + h->run_count; weights += (run->end - run->first) * PANEL, run++) {
        pack(h->scores, floats(weights, PANEL), run->end - run->first, queries);
        for (count j = 0; j < h->width; j += PANEL)
            multiply(total + run->first * h->stride + j, h->stride, h->scores, run->end - run->first,
                     h->block + packed_size(j, queries), queries, 1);
    }
}

// `parts` is (batch, length, heads + 2 * key_heads, width), and `out` (batch, length, heads, width).
void attention(int threads, const number *parts, number *out, const float *rotation, const span *spans, float *scratch,
               count batch, count length, count heads, count key_heads, count width, double eps) {
#pragma omp parallel num_threads(threads)
    {
        head h = own_head(scratch, spans, length, width, rotation, eps);
#pragma omp for schedule(guided) nowait
        for (count n = 0; n < batch * heads; n++) {
            matrix queries = positioned(&h, part_of(&h, parts, n, heads, key_heads, QUERY), QUERY);
            if (needs_keys(&h, n / (heads / key_heads))) {
                pack(h.keys, positioned(&h, part_of(&h, parts, n, heads, key_heads, KEY), KEY), length, width);
                pack(h.by_feature, transposed(part_of(&h, parts, n, heads, key_heads, VALUE)), width, length);
            }
            float *mixed = h.grads[VALUE];
            for (count start = 0; start < length; start += PANEL) {
                look_from(&h, start);
                dots(&h, h.weights, h.keys, queries, start);
                softmax(&h, start);
                gather(&h, mixed, h.weights, start);
            }
            copy(rows_of(&h, out, n / heads, heads, n % heads), floats(mixed, h.stride), length, width);
        }
    }
}

// Computes the weights again, which is faster than reading them from memory. Where heads share their keys, each first
// writes its gradients to `by_head`, which is (batch, length, 3 * heads, width).
void attention_backward(int threads, const number *grad, const number *parts, number *grad_parts, number *by_head,
                        const float *rotation, const span *spans, float *scratch, count batch, count length,
                        count heads, count key_heads, count width, double eps) {
#pragma omp parallel num_threads(threads)
    {
        head h = own_head(scratch, spans, length, width, rotation, eps);
#pragma omp for schedule(guided)
        for (count n = 0; n < batch * heads; n++) {
            matrix queries = positioned(&h, part_of(&h, parts, n, heads, key_heads, QUERY), QUERY);
            matrix grads = rows_of(&h, grad, n / heads, heads, n % heads);
            if (needs_keys(&h, n / (heads / key_heads))) {
                matrix keys = positioned(&h, part_of(&h, parts, n, heads, key_heads, KEY), KEY);
                pack(h.keys, keys, length, width);
                pack(h.by_feature, transposed(keys), width, length);
                pack(h.values, part_of(&h, parts, n, heads, key_heads, VALUE), length, width);
            }
            memset(h.grads[KEY], 0, (h.end - h.grads[KEY]) * sizeof(float));
            for (count start = 0; start < length; start += PANEL) {
                look_from(&h, start);
                for (count i = 0; i < PANEL; i++) prefetch(grads, start + i, 0, width);
                dots(&h, h.weights, h.keys, queries, start);
                softmax(&h, start);
                spread(&h, h.grads[VALUE], h.weights, grads, start);
                dots(&h, h.grad_scores, h.values, grads, start);
                softmax_backward(h.grad_scores, h.weights, h.seen, 1 / sqrtf(width));
                spread(&h, h.grads[KEY], h.grad_scores, queries, start);
                gather(&h, h.grads[QUERY], h.grad_scores, start);
            }
            for (int part = QUERY; part <= VALUE; part++) {
                matrix out = by_head && part != QUERY ? part_of(&h, by_head, n, heads, heads, part)
                                                      : part_of(&h, grad_parts, n, heads, key_heads, part);
                positioned_backward(&h, out, part_of(&h, parts, n, heads, key_heads, part), part);
            }
        }
        count group = heads / key_heads;
#pragma omp for nowait
        for (count i = 0; i < (by_head ? batch * length : 0); i++)
            for (count n = 0; n < 2 * key_heads; n++)
                for (count j = 0; j < width; j += LANES) {
                    const number *shares = by_head + (i * 3 * heads + heads + n * group) * width + j;
                    vector total = all(0);
                    for (count g = 0; g < group; g++) total += load_some(shares + g * width, first(width - j));
                    store_some(grad_parts + (i * (heads + 2 * key_heads) + heads + n) * width + j, total,
                               first(width - j));
                }
    }
}
