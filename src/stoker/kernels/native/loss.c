// Cross-entropy over rows of logits.
#include "vector.h"

count cross_entropy_scratch(int threads, count vocabulary) { return threads * rounded_up(vocabulary, LANES); }

// Writes each row's loss. With `with_gradient`, the logits are overwritten by their gradient.
void cross_entropy(int threads, number *logits, const int64_t *targets, float *losses, float *scratch, count rows,
                   count vocabulary, count stride, count with_gradient) {
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (count i = 0; i < rows; i++) {
        number *row = logits + i * stride;
        float *odds = scratch + cross_entropy_scratch(omp_get_thread_num(), vocabulary);
        vector highest = all(-INFINITY);
        for (count j = 0; j < vocabulary; j += LANES) {
            mask lanes = first(vocabulary - j);
            highest = either(lanes, larger(highest, load_some(row + j, lanes)), highest);
        }
        float top = highest[0];
        for (int lane = 1; lane < LANES; lane++) top = highest[lane] > top ? highest[lane] : top;

        vector totals = all(0);
        for (count j = 0; j < vocabulary; j += LANES) {
            mask lanes = first(vocabulary - j);
            vector x = either(lanes, exponential(load_some(row + j, lanes) - top), all(0));
            write_all(odds + j, x);
            totals += x;
        }
        float total = sum(totals);
        losses[i] = logf(total) + (top - load_some(row + targets[i], first(1))[0]);
        if (!with_gradient) continue;

        odds[targets[i]] -= total;
        for (count j = 0; j < vocabulary; j += LANES)
            store_some(row + j, read_all(odds + j) * (1 / total), first(vocabulary - j));
    }
}
