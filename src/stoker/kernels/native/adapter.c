// The gradient of a low-rank adapter's matrix. It has too few rows to repay the packing that product.c does.
#include "panels.h"

#define STRIP (2 * LANES)
// So many rows of a strip stay in the first-level cache.
#define CHUNK 64

// out = narrow.T @ x, from (rows, rank) in fp32 and (rows, columns). The rank is a multiple of 4.
void adapter_gradient(int threads, const float *narrow, const matrix *wide, float *out, count rows, count columns,
                      count rank) {
    matrix x = *wide;
    memset(out, 0, rank * columns * sizeof(float));
#pragma omp parallel num_threads(threads) firstprivate(x)
    for (count start = 0; start < rows; start += CHUNK)
#pragma omp for schedule(static) nowait
        for (count j = 0; j < columns; j += STRIP) {
            count height = smaller(CHUNK, rows - start);
            mask lanes[2] = {first(columns - j), first(columns - j - LANES)};
            vector strip[CHUNK][2];
            for (count i = 0; i < height; i++)
                for (int h = 0; h < 2; h++) {
                    __builtin_prefetch(element(x, start + i + CHUNK, j + h * LANES), 0, 2);
                    strip[i][h] = get(x, start + i, j + h * LANES, lanes[h]);
                }
            for (count n = 0; n < rank; n += 4) {
                vector tile[4][2];
                for (int r = 0; r < 4; r++)
                    for (int h = 0; h < 2; h++) tile[r][h] = read_some(out + (n + r) * columns + j + h * LANES, lanes[h]);
                for (count i = 0; i < height; i++)
                    for (int r = 0; r < 4; r++)
                        for (int h = 0; h < 2; h++) tile[r][h] += narrow[(start + i) * rank + n + r] * strip[i][h];
                for (int r = 0; r < 4; r++)
                    for (int h = 0; h < 2; h++) write_some(out + (n + r) * columns + j + h * LANES, tile[r][h], lanes[h]);
            }
        }
}
