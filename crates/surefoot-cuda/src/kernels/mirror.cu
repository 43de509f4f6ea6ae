// Copies the lower triangle of each matrix over its upper one. A block moves one square through
// shared memory, so that both its reads and its writes run along rows.

KERNEL mirror(u64 table) {
    __shared__ Real square[WARP][WARP + 1];
    Job job(table);
    Real* matrix = job.pointer<Real>();
    const u64 side = job.word(), squares = ceiling(side, WARP);
    matrix += job.block / (squares * squares) * job.word();
    const u64 row_stride = job.word(), column_stride = job.word();
    const u64 top = job.block / squares % squares * WARP, left = job.block % squares * WARP;
    if (left > top) return;

    const unsigned x = threadIdx.x % WARP;
    for (unsigned y = threadIdx.x / WARP; y < WARP; y += THREADS / WARP) {
        const u64 row = top + y, column = left + x;
        if (column < row && row < side) square[y][x] = matrix[row * row_stride + column * column_stride];
    }
    __syncthreads();
    for (unsigned y = threadIdx.x / WARP; y < WARP; y += THREADS / WARP) {
        const u64 row = left + y, column = top + x;
        if (row < column && column < side) matrix[row * row_stride + column * column_stride] = square[x][y];
    }
}
