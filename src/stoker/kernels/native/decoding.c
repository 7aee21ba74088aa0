// A linear layer for a few rows, as in a step of decoding. Reading the weights is all the cost, so they are read
// once, in their own order, and not packed.
#include "panels.h"

// So many bytes ahead. The processor's own prefetching stops at the end of each page.
#define LOOKAHEAD 4096

// out = x @ weight.T + bias. The rows of `x` and of `weight` are dense.
void dot_products(int threads, const matrix *x, const number *weight, const matrix *bias, const matrix *out, count rows,
                  count outputs, count depth) {
    matrix left = *x, right = {(char *)weight, depth, 1, 0};
#pragma omp parallel for num_threads(threads) schedule(guided, 64)
    for (count j = 0; j < outputs; j++)
        for (count i = 0; i < rows; i++) {
            vector total = bias->data ? get(*bias, 0, j, first(1)) : all(0);
            for (count k = 0; k < depth; k += TERMS * LANES) {
                __builtin_prefetch((char *)element(right, j, k) + LOOKAHEAD);
                total = add_products(total, words_at(left, i, k, depth - k), words_at(right, j, k, depth - k));
            }
            put(*out, i, j, all(sum(total)), first(1));
        }
}
