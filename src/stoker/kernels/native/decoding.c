// Generation: the blocks of a Llama over any mix of prompt tokens and new ones. Reading the weights is most of the cost,
// so they are read where they lie, and not packed. No sum's order depends on the other tokens or on the threads, so a
// row gets the same bits alone, in a batch, and from a prefix that was computed earlier.
#include "panels.h"

#define INLINE static inline __attribute__((always_inline))
// Unrolled early, a loop leaves its vectors in registers.
#define EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)
#define STEP (TERMS * LANES)
// A tile of LANES dot products: so many rows by so many outputs.
#define OUTPUTS 4
#define ROWS (LANES / OUTPUTS)
// So many rows stay in the second-level cache while the weights pass by.
#define BLOCK 96

// `down` and `up` are LoRA's matrices, if the rank is not 0. Without them, `int8` may have the weight in 8 bits.
typedef struct { matrix weight, bias, down, up; count outputs, depth, rank; double scale; const void *int8; } linear;
typedef struct { matrix weight; double eps; } norm;
typedef struct {
    norm before_attention, of_query, of_key, before_gate;
    linear query, key, value, output, gate, up, down;
    count window;
} block;
// A token attends to the cache's slots from `slots[begin]` up to `slots[end - 1]`, which is its own.
typedef struct { count begin, end; } span;

static inline matrix numbers(void *data, count row) { return (matrix){data, row, 1, 0}; }

// Lane i of the result is the sum of vector i.
INLINE vector sum_each(vector sums[LANES]) {
    EACH(round, __builtin_ctz(LANES)) EACH(i, LANES / 2) if (i < LANES / 2 >> round) {
        vector mixed[2];
        interleave(mixed, sums[i], sums[i + (LANES / 2 >> round)]);
        sums[i] = mixed[0] + mixed[1];
    }
    return sums[0];
}

// Adds the next `n` terms to a tile. At an edge, the last row or output stands in for those that are missing.
INLINE void add_terms(vector tile[LANES], matrix x, count rows, matrix weight, count outputs, count k, count n) {
    vector right[OUTPUTS];
    EACH(c, OUTPUTS) right[c] = words_at(weight, smaller(c, outputs - 1), k, n);
    EACH(r, ROWS) {
        vector left = words_at(x, smaller(r, rows - 1), k, n);
        EACH(c, OUTPUTS) tile[r * OUTPUTS + c] = add_products(tile[r * OUTPUTS + c], left, right[c]);
    }
}

// The outputs from `j` on, for one block of rows. Meanwhile the next weights are fetched, at an even pace.
INLINE void tiles(const linear *l, matrix weight, matrix x, matrix narrow, matrix out, count rows, count j, float scale,
                  int adds) {
    count outputs = smaller(OUTPUTS, l->outputs - j), depth = l->depth;
    count passes = rounded_up(rows, ROWS) / ROWS, pace = (OUTPUTS * STEP * element_size(weight) + passes - 1) / passes;
    char *ahead = element(weight, j + 2 * OUTPUTS, 0);
    vector bias = l->bias.data ? get(l->bias, 0, j, first(outputs)) : all(0);
    weight = from(weight, j, 0);
    for (count i = 0; i < rows; i += ROWS) {
        vector tile[LANES];
        EACH(t, LANES) tile[t] = all(0);
        count k = 0;
        for (; k + STEP <= depth; k += STEP, ahead += pace) {
            for (count byte = 0; byte < pace; byte += 64) __builtin_prefetch(ahead + byte);
            add_terms(tile, from(x, i, 0), rows - i, weight, outputs, k, STEP);
        }
        if (k < depth) add_terms(tile, from(x, i, 0), rows - i, weight, outputs, k, depth - k);
        for (k = 0; k < l->rank; k += STEP)
            add_terms(tile, from(narrow, i, 0), rows - i, from(l->up, j, 0), outputs, k, l->rank - k);
        vector sums = sum_each(tile) * scale;
        EACH(r, ROWS) if (r < rows - i) {
            vector own = permuted(sums, LANE + r * OUTPUTS) + bias;
            if (adds) own += get(out, i + r, j, first(outputs));
            put(out, i + r, j, own, first(outputs));
        }
    }
}

// In int8.c. A row takes no more scratch memory than its terms would in fp32, or than 128 of them.
void int8_linear(matrix x, const void *slices, matrix bias, matrix out, float *scratch, count rows, count columns,
                 count depth, int adds);

// Writes a layer's result for `x` into `out`, or adds it. All threads of a team call this, and what follows, together.
static void apply(const linear *l, number *x, float *narrow, matrix out, count rows, float scale, int adds) {
    if (l->int8) return int8_linear(numbers(x, l->depth), l->int8, l->bias, out, narrow, rows, l->outputs, l->depth, adds);
    matrix adapted = floats(narrow, l->rank);
    if (l->rank) apply(&(linear){l->down, .outputs = l->rank, .depth = l->depth}, x, 0, adapted, rows, l->scale, 0);
    for (count i = 0; i < rows; i += BLOCK) {
        matrix left = numbers(x + i * l->depth, l->depth), part = from(out, i, 0), own = from(adapted, i, 0);
        count height = smaller(BLOCK, rows - i);
#pragma omp for schedule(guided, 4)
        for (count j = 0; j < l->outputs; j += OUTPUTS)  // Compiled once for each type of weight.
            if (TERMS > 1 && l->weight.is_float)
                tiles(l, floats((float *)l->weight.data, l->depth), left, own, part, height, j, scale, adds);
            else tiles(l, numbers(l->weight.data, l->depth), left, own, part, height, j, scale, adds);
    }
}

// out = x @ weight.T + bias. The rows of `x` and of `weight` are dense.
void dot_products(int threads, const matrix *x, number *weight, const matrix *bias, const matrix *out, count rows,
                  count outputs, count depth) {
    linear l = {numbers(weight, depth), *bias, .outputs = outputs, .depth = depth};
#pragma omp parallel num_threads(threads)
    apply(&l, (number *)x->data, 0, *out, rows, 1, 0);
}

void decode_head(int threads, const linear *head, number *x, float *narrow, float *logits, count rows) {
#pragma omp parallel num_threads(threads)
    apply(head, x, narrow, floats(logits, head->outputs), rows, 1, 0);
}

// One head of one token. `keys` and `values` have a row for each slot.
static void attend(matrix out, matrix query, matrix keys, matrix values, const count *slots, count length, count width,
                   float scale, float *scores) {
    vector top = all(-INFINITY), total = all(0);
    for (count j = 0; j < length; j += LANES) {
        vector sums[LANES];
        EACH(i, LANES) sums[i] = all(0);
        for (count k = 0; k < width; k += STEP) {
            vector own = words_at(query, 0, k, width - k);
            EACH(i, LANES)
                sums[i] = add_products(sums[i], own, words_at(keys, slots[smaller(j + i, length - 1)], k, width - k));
        }
        vector found = sum_each(sums) * scale;
        write_all(scores + j, found);
        top = larger(top, found);
    }
    for (int distance = LANES / 2; distance; distance /= 2) top = larger(top, permuted(top, LANE ^ distance));
    for (count j = 0; j < length; j += LANES) {
        vector weights = either(first(length - j), exponential(read_all(scores + j) - top), all(0));
        write_all(scores + j, weights);
        total += weights;
    }
    for (count k = 0; k < width; k += 4 * LANES) {
        vector mixed[4] = {all(0), all(0), all(0), all(0)};
        for (count j = 0; j < length; j++)
            EACH(c, 4) mixed[c] += scores[j] * get(values, slots[j], k + c * LANES, first(width - k - c * LANES));
        EACH(c, 4) put(out, 0, k + c * LANES, mixed[c] / sum(total), first(width - k - c * LANES));
    }
}

typedef struct { const count *slots; const span *spans; float *scores; count tokens, longest; } reading;

static void attend_all(reading r, number *out, float *query, number *keys, number *values, count heads, count key_heads,
                       count width, count window, float scale) {
    float *scores = r.scores + omp_get_thread_num() * (r.longest + LANES);
#pragma omp for schedule(guided)
    for (count i = 0; i < r.tokens * heads; i++) {
        span s = r.spans[i / heads];
        count length = smaller(s.end - s.begin, window), offset = i % heads / (heads / key_heads) * width;
        attend(numbers(out + i * width, 0), floats(query + i * width, 0), numbers(keys + offset, key_heads * width),
               numbers(values + offset, key_heads * width), r.slots + s.end - length, length, width, scale, scores);
    }
}

count decode_scratch(int threads, count longest) { return threads * (longest + LANES); }

// Attention alone, for a model whose other layers run in PyTorch.
void decode_attention(int threads, const count *slots, const span *spans, float *scores, count tokens, count longest,
                      number *out, float *query, number *keys, number *values, count heads, count key_heads,
                      count width, double scale) {
    reading r = {slots, spans, scores, tokens, longest};
#pragma omp parallel num_threads(threads)
    attend_all(r, out, query, keys, values, heads, key_heads, width, longest, scale);
}

static void normalize(const norm *n, matrix out, const float *x, count width) {
    vector squares = all(0);
    for (count k = 0; k < width; k += LANES) {
        vector some = read_some(x + k, first(width - k));
        squares += some * some;
    }
    float factor = 1 / sqrtf(sum(squares) / width + n->eps);
    for (count k = 0; k < width; k += LANES) {
        mask lanes = first(width - k);
        put(out, 0, k, read_some(x + k, lanes) * factor * get(n->weight, 0, k, lanes), lanes);
    }
}

static void normalize_all(const norm *n, number *out, const float *stream, count tokens, count width) {
#pragma omp for
    for (count t = 0; t < tokens; t++) normalize(n, numbers(out + t * width, 0), stream + t * width, width);
}

// Normalizes a token's heads, in a model that does, and turns each feature of a head's first half with its mate.
static void rotate(const norm *n, float *x, count size, count width, const float *cosines, const float *sines) {
    for (float *head = x; head < x + size; head += width) {
        if (n->weight.data) normalize(n, floats(head, 0), head, width);
        for (count k = 0; k < width / 2; k += LANES) {
            mask lanes = first(width / 2 - k);
            vector c = read_some(cosines + k, lanes), s = read_some(sines + k, lanes);
            vector a = read_some(head + k, lanes), b = read_some(head + width / 2 + k, lanes);
            write_some(head + k, a * c - b * s, lanes);
            write_some(head + width / 2 + k, b * c + a * s, lanes);
        }
    }
}

// Runs `stream` through all blocks, and leaves it in `x` after the last norm. `caches` holds keys and values by turns.
// `x` and each of the four parts of `spare` have `widest` columns for each token.
void decode_blocks(int threads, const count *slots, const span *spans, float *scores, count tokens, count longest,
                   const block *blocks, count layers, const norm *last, number **caches, float *stream,
                   const float *cosines, const float *sines, number *x, float *spare, count widest, count head_width) {
    reading r = {slots, spans, scores, tokens, longest};
    float *query = take(&spare, tokens * widest), *key = take(&spare, tokens * widest);
    float *value = take(&spare, tokens * widest), *narrow = spare, *gate = query, *up = key;
    count width = blocks->query.depth;
#pragma omp parallel num_threads(threads)
    {
        for (count layer = 0; layer < layers; layer++) {
            const block *b = blocks + layer;
            number *keys = caches[2 * layer], *values = caches[2 * layer + 1];
            count wide = b->query.outputs, slim = b->key.outputs, inner = b->gate.outputs;
            normalize_all(&b->before_attention, x, stream, tokens, width);
            apply(&b->query, x, narrow, floats(query, wide), tokens, 1, 0);
            apply(&b->key, x, narrow, floats(key, slim), tokens, 1, 0);
            apply(&b->value, x, narrow, floats(value, slim), tokens, 1, 0);
#pragma omp for
            for (count t = 0; t < tokens; t++) {
                count turn = t * head_width, slot = slots[spans[t].end - 1];
                rotate(&b->of_query, query + t * wide, wide, head_width, cosines + turn, sines + turn);
                rotate(&b->of_key, key + t * slim, slim, head_width, cosines + turn, sines + turn);
                copy(numbers(keys + slot * slim, 0), floats(key + t * slim, 0), 1, slim);
                copy(numbers(values + slot * slim, 0), floats(value + t * slim, 0), 1, slim);
            }
            attend_all(r, x, query, keys, values, wide / head_width, slim / head_width, head_width,
                       b->window ? b->window : longest, 1 / sqrtf(head_width));
            apply(&b->output, x, narrow, floats(stream, width), tokens, 1, 1);

            normalize_all(&b->before_gate, x, stream, tokens, width);
            apply(&b->gate, x, narrow, floats(gate, inner), tokens, 1, 0);
            apply(&b->up, x, narrow, floats(up, inner), tokens, 1, 0);
#pragma omp for
            for (count t = 0; t < tokens; t++)
                for (count k = t * inner; k < (t + 1) * inner; k += LANES) {
                    mask lanes = first((t + 1) * inner - k);
                    vector g = read_some(gate + k, lanes), falling = exponential(-larger(all(-60), g));
                    store_some(x + k, g / (1 + falling) * read_some(up + k, lanes), lanes);
                }
            apply(&b->down, x, narrow, floats(stream, width), tokens, 1, 1);
        }
        normalize_all(last, x, stream, tokens, width);
    }
}
