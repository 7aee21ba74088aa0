// Norms and activations, each in one pass over memory. Widths and sizes are multiples of 16.
#include "vector.h"

void rms_norm(int threads, const float *x, number *normed, float *scales, count rows, count width, double eps) {
#pragma omp parallel for num_threads(threads) schedule(guided, 16)
    for (count i = 0; i < rows; i++) {
        vector squares = all(0);
        for (count j = i * width; j < (i + 1) * width; j += LANES)
            squares += read_all(x + j) * read_all(x + j);
        float scale = scales[i] = 1 / sqrtf(sum(squares) / width + (float)eps);
        for (count j = i * width; j < (i + 1) * width; j += LANES) store(normed + j, read_all(x + j) * scale);
    }
}

void rms_norm_backward(int threads, const number *grad, const float *x, const float *scales, float *grad_x, count rows,
                       count width) {
#pragma omp parallel for num_threads(threads) schedule(guided, 16)
    for (count i = 0; i < rows; i++) {
        vector products = all(0);
        for (count j = i * width; j < (i + 1) * width; j += LANES) products += load(grad + j) * read_all(x + j);
        float scale = scales[i], along = sum(products) * scale * scale / width;
        for (count j = i * width; j < (i + 1) * width; j += LANES)
            write_all(grad_x + j, (load(grad + j) - read_all(x + j) * along) * scale);
    }
}

// GELU's tanh form is x * sigmoid(a x + b x^3).
static const float GELU_A = 1.5957691216f, GELU_B = 1.5957691216f * 0.044715f;

static inline vector gelu_gate(vector x) {
    return inverse(1 + exponential(WIDE(min)(all(60), -x * (GELU_A + GELU_B * x * x))));
}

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
