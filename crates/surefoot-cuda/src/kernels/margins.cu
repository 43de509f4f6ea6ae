// Sums of squares along the rows and the columns of stacked matrices. `Codec` comes first.

static_assert(ROW_LANES == WARP, "a warp sums a row");

struct Margins {
    const Codec::First* from;
    double* to;
    u64 stack, rows, columns;
    // For a gradient, the most that a magnitude counts as. Otherwise it is negative.
    double bound;

    INLINE Margins(Job& job)
        : from(job.pointer<const Codec::First>()), to(job.pointer<double>()),
          stack(job.word()), rows(job.word()), columns(job.word()), bound(__longlong_as_double(job.word())) {}

    INLINE double square(u64 row, u64 column) const {
        double size = magnitude((double)Codec::decode(from[row * columns + column], 0));
        // The difference is NaN unless the size is finite.
        if (bound >= 0) size = size - size == 0 ? least(size, bound) : 0;
        return size * size;
    }
};

// A warp for each row.
KERNEL row_squares(u64 table) {
    Job job(table);
    const Margins m(job);
    const u64 row = job.thread() / WARP;
    if (row >= m.stack * m.rows) return;
    double sum = 0;
#pragma unroll 8
    for (u64 column = threadIdx.x % WARP; column < m.columns; column += WARP) sum += m.square(row, column);
    sum = merge_warp<false>(sum);
    if (threadIdx.x % WARP == 0) m.to[row] = sum;
}

// A thread for each column of each band.
KERNEL band_squares(u64 table) {
    Job job(table);
    const Margins m(job);
    const u64 bands = ceiling(m.rows, BAND), band = job.thread() / m.columns, column = job.thread() % m.columns;
    if (band >= m.stack * bands) return;
    const u64 top = band % bands * BAND, first = band / bands * m.rows + top;
    const unsigned rows = (unsigned)least<u64>(m.rows - top, BAND);
    double sum = 0;
#pragma unroll 8
    for (unsigned row = 0; row < rows; ++row) sum += m.square(first + row, column);
    m.to[job.thread()] = sum;
}

// A thread for each column of each matrix. Here `from` holds the bands' sums.
KERNEL column_totals(u64 table) {
    Job job(table);
    const Margins m(job);
    const u64 bands = ceiling(m.rows, BAND), matrix = job.thread() / m.columns, column = job.thread() % m.columns;
    if (matrix >= m.stack) return;
    double sum = 0;
#pragma unroll 8
    for (u64 band = 0; band < bands; ++band) sum += m.from[(matrix * bands + band) * m.columns + column];
    m.to[job.thread()] = sum;
}
