// Norms and activations, each in one pass over memory. Widths and sizes are multiples of 16.
#include "panels.h"

#define WHOLE first(LANES)

// The `weight` may be NULL.
void rms_norm(int threads, const matrix *in, const float *weight, const matrix *out, float *scales, count rows,
              count width, double eps) {
    matrix x = *in, normed = *out;
#pragma omp parallel for num_threads(threads) schedule(guided, 16) firstprivate(x, normed)
    for (count i = 0; i < rows; i++) {
        vector squares = all(0);
        for (count j = 0; j < width; j += LANES) squares += get(x, i, j, WHOLE) * get(x, i, j, WHOLE);
        float scale = scales[i] = 1 / sqrtf(sum(squares) / width + (float)eps);
        for (count j = 0; j < width; j += LANES)
            put(normed, i, j, get(x, i, j, WHOLE) * scale * (weight ? read_all(weight + j) : all(1)), WHOLE);
    }
}

// Each `chunk` of rows adds its share of the weight's gradient to a row of `shares`, whichever thread takes it.
void rms_norm_backward(int threads, const matrix *grad_out, const matrix *in, const float *weight, const float *scales,
                       const matrix *grad_in, float *shares, count rows, count width, count chunk) {
    matrix grad = *grad_out, x = *in, grad_x = *grad_in;
#pragma omp parallel for num_threads(threads) schedule(dynamic, chunk) firstprivate(grad, x, grad_x)
    for (count i = 0; i < rows; i++) {
        vector products = all(0);
        for (count j = 0; j < width; j += LANES)
            products += get(grad, i, j, WHOLE) * (weight ? read_all(weight + j) : all(1)) * get(x, i, j, WHOLE);
        float scale = scales[i], along = sum(products) * scale * scale / width;
        for (count j = 0; j < width; j += LANES) {
            vector outer = get(grad, i, j, WHOLE), own = get(x, i, j, WHOLE);
            put(grad_x, i, j, (outer * (weight ? read_all(weight + j) : all(1)) - own * along) * scale, WHOLE);
            if (!shares) continue;
            float *share = shares + i / chunk * width + j;
            write_all(share, read_all(share) + outer * own * scale);
        }
    }
}

static inline vector sigmoid(vector x) { return inverse(1 + exponential(WIDE(min)(all(60), -x))); }

// out = silu(gate) * x. Those two have the same strides, and can be the halves of one matrix.
void swiglu(int threads, const matrix *gate, const matrix *x, number *out, count rows, count width) {
    const number *gates = (number *)gate->data, *values = (number *)x->data;
    count stride = x->row;
#pragma omp parallel for num_threads(threads) schedule(guided, 16)
    for (count i = 0; i < rows; i++)
        for (count j = 0; j < width; j += LANES) {
            vector opening = load(gates + i * stride + j);
            store(out + i * width + j, opening * sigmoid(opening) * load(values + i * stride + j));
        }
}

// `grads` is (rows, 2, width): of the gate, then of x. The result is computed again into `out`, unless that is NULL.
void swiglu_backward(int threads, const number *grad, const matrix *gate, const matrix *x, number *grads, number *out,
                     count rows, count width) {
    const number *gates = (number *)gate->data, *values = (number *)x->data;
    count stride = x->row;
#pragma omp parallel for num_threads(threads) schedule(guided, 16)
    for (count i = 0; i < rows; i++)
        for (count j = 0; j < width; j += LANES) {
            vector opening = load(gates + i * stride + j), value = load(values + i * stride + j);
            vector outer = load(grad + i * width + j), share = sigmoid(opening);
            store(grads + 2 * i * width + j, outer * value * share * (1 + opening * (1 - share)));
            store(grads + (2 * i + 1) * width + j, outer * opening * share);
            if (out) store(out + i * width + j, opening * share * value);
        }
}

// GELU's tanh form is x * sigmoid(a x + b x^3).
static const float GELU_A = 1.5957691216f, GELU_B = 1.5957691216f * 0.044715f;

static inline vector gelu_gate(vector x) { return sigmoid(x * (GELU_A + GELU_B * x * x)); }

void gelu(int threads, const number *x, number *out, count size) {
#pragma omp parallel for num_threads(threads) schedule(guided, 16)
    for (count i = 0; i < size; i += LANES) store(out + i, load(x + i) * gelu_gate(load(x + i)));
}

void gelu_backward(int threads, const number *grad, const number *x, number *grad_x, count size) {
#pragma omp parallel for num_threads(threads) schedule(guided, 16)
    for (count i = 0; i < size; i += LANES) {
        vector in = load(x + i), gate = gelu_gate(in);
        store(grad_x + i, load(grad + i) * gate * (1 + in * (1 - gate) * (GELU_A + 3 * GELU_B * in * in)));
    }
}
