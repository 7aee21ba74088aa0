// Muon's update, as optim/muon.py describes it. A thread takes one matrix at a time, which mostly stays in its cache.
#include "panels.h"

#define TINY 1e-30f

typedef struct { float *weight, *grad, *momentum; count rows, columns; } parameter;

count muon_scratch(int threads, count shorter, count longer) {
    count for_products = product_scratch(1, longer, shorter) + packed_size(shorter, longer);
    return threads * rounded_up(for_products + 2 * shorter * (shorter + longer) + longer, LANES);
}

static void multiply_to(float *out, matrix left, matrix right, count rows, count columns, count depth, float *scratch) {
    matrix none = {0}, result = floats(out, columns);
    product(1, &left, &right, &none, &none, &result, scratch, PLUS_OTHER, rows, columns, depth);
}

// Nesterov's momentum, with each neuron's part brought to length 1. The neurons lie along the longer side.
static void find_direction(float *x, parameter p, float beta, float *squares) {
    int is_wide = p.rows < p.columns;
    for (count n = 0; n < (is_wide ? p.columns : p.rows); n++) squares[n] = TINY;
    for (count i = 0; i < p.rows; i++) {
        float *row = x + i * p.columns, *grad = p.grad + i * p.columns, *momentum = p.momentum + i * p.columns;
        float total = 0;
#pragma omp simd reduction(+ : total)
        for (count j = 0; j < p.columns; j++) {
            momentum[j] += (1 - beta) * (grad[j] - momentum[j]);
            row[j] = grad[j] + beta * (momentum[j] - grad[j]);
            total += row[j] * row[j];
        }
        if (is_wide) for (count j = 0; j < p.columns; j++) squares[j] += row[j] * row[j];
        else squares[i] += total;
    }
    for (count n = 0; n < (is_wide ? p.columns : p.rows); n++) squares[n] = 1 / sqrtf(squares[n]);
    for (count i = 0; i < p.rows; i++)
        for (count j = 0; j < p.columns; j++) x[i * p.columns + j] *= squares[is_wide ? j : i];
}

static float norm(const float *x, count size) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (count n = 0; n < size; n++) total += x[n] * x[n];
    return sqrtf(total);
}

// All parameters have the same two sides. Each quintic is three coefficients. weight = kept * weight - step * update.
void muon(int threads, const parameter *parameters, const float *quintics, float *scratch, count total, count steps,
          double beta, double kept, double step) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (count index = 0; index < total; index++) {
        parameter p = parameters[index];
        count size = p.rows * p.columns, shorter = smaller(p.rows, p.columns), longer = size / shorter;
        float *own = scratch + muon_scratch(omp_get_thread_num(), shorter, longer);
        float *x = take(&own, size), *next = take(&own, size), *squares = take(&own, longer);
        float *gram = take(&own, shorter * shorter), *factor = take(&own, shorter * shorter);
        int is_wide = p.rows < p.columns;
        find_direction(x, p, beta, squares);
        for (const float *q = quintics; q < quintics + 3 * steps; q += 3) {
            matrix stored = floats(x, p.columns), wide = is_wide ? stored : transposed(stored);
            multiply_to(gram, wide, transposed(wide), shorter, shorter, longer, own);
            float shrink = q == quintics ? 1 / fmaxf(norm(gram, shorter * shorter), sqrtf(TINY)) : 1;
            matrix square = floats(gram, shorter);
            multiply_to(factor, transposed(square), square, shorter, shorter, shorter, own);
            float scale = sqrtf(shrink), linear = q[1] * shrink * scale, quadratic = q[2] * shrink;
            for (count n = 0; n < shorter * shorter; n++)
                factor[n] = linear * gram[n] + quadratic * factor[n] * shrink * scale;
            for (count n = 0; n < shorter; n++) factor[n * shorter + n] += q[0] * scale;
            square = floats(factor, shorter);
            if (is_wide) multiply_to(next, transposed(square), stored, shorter, longer, shorter, own);
            else multiply_to(next, stored, square, longer, shorter, shorter, own);
            float *old = x;
            x = next, next = old;
        }
        for (count n = 0; n < size; n++) p.weight[n] = (float)kept * p.weight[n] - (float)step * x[n];
    }
}
