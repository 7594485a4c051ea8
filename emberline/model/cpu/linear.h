/* output = input x weights^T + bias, with the weights read in place, in the dtype that they are stored in.
 *
 * Each element of the output is one dot product, summed in the same order whatever tile it falls in. */
#pragma once

#include "simd.h"

/* A tile's sums, one vector of input and a vector of each weight row must fit in the registers. */
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 6
#define TILE_COLUMNS 4
#else
#define TILE_ROWS 4
#define TILE_COLUMNS 3
#endif
#define PANEL_COLUMNS 24 /* their weights stay in L2 while the tiles of input pass through L1 */

typedef struct {
    const char *weights; /* [outputs][inputs] */
    const float *bias;   /* or NULL */
    count outputs, inputs;
    Format format;
} Linear;

typedef enum { REPLACE, ADD } Mode;

/* Prefetches the next panel while this one is used, so that memory reads overlap with arithmetic. */
typedef struct {
    uintptr_t at;
    count stride;
} Lookahead;

INLINE void multiply_tile(int rows, int columns, Format format, const Linear *linear, count column,
                          const float *input, float *output, Mode mode, Lookahead *lookahead) {
    const count inputs = linear->inputs, width = width_of(format), stride = lookahead->stride;
    const char *weights = linear->weights + column * inputs * width;
    uintptr_t ahead = lookahead->at;
    vec sums[TILE_ROWS][TILE_COLUMNS], w[TILE_COLUMNS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < columns; c++) sums[r][c] = (vec){0};
    count k = 0;
    for (; k + LANES <= inputs; k += LANES, ahead += stride) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        UNROLL for (int c = 0; c < columns; c++) w[c] = widen(weights + (c * inputs + k) * width, format);
        UNROLL for (int r = 0; r < rows; r++) {
            vec x = load(input + r * inputs + k);
            UNROLL for (int c = 0; c < columns; c++) sums[r][c] = multiply_add(x, w[c], sums[r][c]);
        }
    }
    lookahead->at = ahead;
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < columns; c++) {
        float *to = output + r * linear->outputs + column + c;
        *to = mode == ADD ? *to + add_lanes(sums[r][c]) : add_lanes(sums[r][c]);
    }
}

INLINE void multiply_strip(int rows, Format format, const Linear *linear, count column, count end,
                           const float *input, float *output, Mode mode, Lookahead *lookahead) {
    for (; column + TILE_COLUMNS <= end; column += TILE_COLUMNS)
        multiply_tile(rows, TILE_COLUMNS, format, linear, column, input, output, mode, lookahead);
    for (; column < end; column++) multiply_tile(rows, 1, format, linear, column, input, output, mode, lookahead);
}

/* Adds the bias, and the products of the last inputs, which do not fill a whole vector. */
static void add_remainder(const Linear *linear, count start, count end, const float *input, float *output) {
    const count odd = linear->inputs % LANES, k = linear->inputs - odd;
    for (count column = start; odd && column < end; column++) {
        const char *weights = linear->weights + (column * linear->inputs + k) * width_of(linear->format);
        output[column] += add_lanes(widen_some(input + k, odd, FLOAT32) * widen_some(weights, odd, linear->format));
    }
    for (count column = start; linear->bias && column < end; column++) output[column] += linear->bias[column];
}

INLINE void multiply_panel(Format format, const Linear *linear, count start, count rows, const float *input,
                           float *output, Mode mode) {
    const count end = MIN(start + PANEL_COLUMNS, linear->outputs), row_bytes = linear->inputs * width_of(format);
    Lookahead lookahead = {(uintptr_t)linear->weights + end * row_bytes,
                           DIVIDE_UP(TILE_COLUMNS * LANES * width_of(format), DIVIDE_UP(rows, TILE_ROWS))};
    for (count row = 0; row < rows; row += TILE_ROWS) {
        const float *x = input + row * linear->inputs;
        float *y = output + row * linear->outputs;
        /* Unrolling gives each tile height its own code, which keeps its sums in registers. */
        UNROLL for (int height = 1; height <= TILE_ROWS; height++)
            if (height == MIN(TILE_ROWS, rows - row))
                multiply_strip(height, format, linear, start, end, x, y, mode, &lookahead);
    }
    for (count row = 0; (linear->bias || linear->inputs % LANES) && row < rows; row++)
        add_remainder(linear, start, end, input + row * linear->inputs, output + row * linear->outputs);
}

/* Every thread of the OpenMP team must call this. There is no barrier at the end. */
static void multiply(const Linear *linear, count rows, const float *input, float *output, Mode mode) {
    if (!rows) return;
#pragma omp for schedule(guided) nowait
    for (count start = 0; start < linear->outputs; start += PANEL_COLUMNS) {
        if (linear->format == BFLOAT16) multiply_panel(BFLOAT16, linear, start, rows, input, output, mode);
        else if (linear->format == FLOAT16) multiply_panel(FLOAT16, linear, start, rows, input, output, mode);
        else multiply_panel(FLOAT32, linear, start, rows, input, output, mode);
    }
}
