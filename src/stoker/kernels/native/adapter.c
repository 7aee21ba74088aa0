// The gradient of a low-rank adapter's matrix. It has too few rows for the blocks of product.c.
#include "panels.h"

// So many rows of a panel stay in the first-level cache.
#define CHUNK 32

count adapter_gradient_scratch(int threads, count rows, count rank) {
    return rounded_up(rows, CHUNK) / CHUNK * packed_size(rank, CHUNK);
}

// out = narrow.T @ x, from (rows, rank) and (rows, columns). `out` has room for whole tiles of rows, and whole panels.
void adapter_gradient(int threads, const matrix *narrow, const matrix *wide, float *out, float *scratch, count rows,
                      count columns, count rank) {
    matrix x = *wide;
    count size = packed_size(rank, CHUNK), stride = rounded_up(columns, PANEL);
#pragma omp parallel num_threads(threads) firstprivate(x)
    {
#pragma omp for
        for (count start = 0; start < rows; start += CHUNK)
            pack(scratch + start / CHUNK * size, transposed(from(*narrow, start, 0)), rank,
                 smaller(CHUNK, rows - start));
        for (count start = 0; start < rows; start += CHUNK)
#pragma omp for schedule(static) nowait
            for (count j = 0; j < columns; j += PANEL) {
                count height = smaller(CHUNK, rows - start);
                word panel[CHUNK / TERMS * PANEL];
                for (count i = 0; i < height; i += TERMS) {
                    for (int t = 0; t < TERMS; t++) prefetch(x, start + i + t, j + 2 * PANEL, PANEL);
                    pack_line(panel + i / TERMS * PANEL, transposed(from(x, start + i, j)), columns - j, height - i);
                }
                multiply(out + j, stride, scratch + start / CHUNK * size, rank, panel, height, start > 0);
            }
    }
}
