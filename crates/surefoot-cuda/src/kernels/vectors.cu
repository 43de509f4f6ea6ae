// The vector operations of L-BFGS. In a sum, a block takes one chunk and a thread one lane of one span.

constexpr unsigned SPANS = CHUNK / SPAN;
static_assert(SPANS * SPAN_LANES == THREADS && SPAN % THREADS == 0, "a thread for each lane");

// This thread's elements of a chunk: `count` of them, SPAN_LANES apart.
struct Lane {
    u64 first;
    unsigned count;

    INLINE Lane(u64 chunk, u64 len) : first(chunk * CHUNK + threadIdx.x / SPAN_LANES * SPAN + threadIdx.x % SPAN_LANES) {
        count = first < len ? (unsigned)least<u64>(ceiling(len - first, SPAN_LANES), SPAN / SPAN_LANES) : 0;
    }
};

// Folds a span's lanes in halves, and leaves the result in `of_spans`.
template <bool MAX> INLINE void fold_span(double value, double* of_spans) {
#pragma unroll
    for (unsigned half = SPAN_LANES / 2; half > 0; half /= 2) value = merge<MAX>(value, __shfl_xor_sync(~0u, value, half));
    if (threadIdx.x % SPAN_LANES == 0) of_spans[threadIdx.x / SPAN_LANES] = value;
}

template <bool MAX> INLINE double in_order(const double* values, u64 count, u64 stride) {
    double total = 0;
#pragma unroll 16
    for (u64 index = 0; index < count; ++index) total = merge<MAX>(total, values[index * stride]);
    return total;
}

// A block has up to ROWS x COLUMNS products. Blocks of one chunk are neighbours, so that they run
// together and find each other's vectors in the cache.
KERNEL dots(u64 table) {
    __shared__ double of_spans[ROWS * COLUMNS][SPANS];
    Job job(table);
    const u64 len = job.word();
    double* partials = job.pointer<double>();
    const unsigned all_rows = (unsigned)job.word(), all_columns = (unsigned)job.word();
    const unsigned across = (unsigned)ceiling(all_columns, COLUMNS), tiles = across * (unsigned)ceiling(all_rows, ROWS);
    const u64 chunk = job.block / tiles;
    const unsigned top = job.block % tiles / across * ROWS, left = job.block % across * COLUMNS;
    const Lane lane(chunk, len);

    // A tile that is not full repeats its last vector, which costs no memory traffic.
    const Real *rows[ROWS], *columns[COLUMNS];
#pragma unroll
    for (unsigned r = 0; r < ROWS; ++r) rows[r] = global<const Real>(job.cursor[least(top + r, all_rows - 1)]) + lane.first;
#pragma unroll
    for (unsigned c = 0; c < COLUMNS; ++c) {
        columns[c] = global<const Real>(job.cursor[all_rows + least(left + c, all_columns - 1)]) + lane.first;
    }

    double sums[ROWS][COLUMNS] = {};
#pragma unroll 4
    for (unsigned at = 0; at < lane.count * SPAN_LANES; at += SPAN_LANES) {
#pragma unroll
        for (unsigned r = 0; r < ROWS; ++r) {
#pragma unroll
            for (unsigned c = 0; c < COLUMNS; ++c) sums[r][c] = fused((double)rows[r][at], (double)columns[c][at], sums[r][c]);
        }
    }
#pragma unroll
    for (unsigned product = 0; product < ROWS * COLUMNS; ++product) {
        fold_span<false>(sums[product / COLUMNS][product % COLUMNS], of_spans[product]);
    }
    __syncthreads();
    const unsigned row = top + threadIdx.x / COLUMNS, column = left + threadIdx.x % COLUMNS;
    if (threadIdx.x < ROWS * COLUMNS && row < all_rows && column < all_columns) {
        partials[(chunk * all_rows + row) * all_columns + column] = in_order<false>(of_spans[threadIdx.x], SPANS, 1);
    }
}

KERNEL norms(u64 table) {
    __shared__ double sums[SPANS], maxima[SPANS];
    Job job(table);
    const Lane lane(job.block, job.word());
    double* partials = job.pointer<double>() + 2 * job.block;
    const Real* vector = job.pointer<const Real>() + lane.first;
    double sum = 0, largest = 0;
#pragma unroll 8
    for (unsigned index = 0; index < lane.count; ++index) {
        const double size = magnitude(vector[index * SPAN_LANES]);
        sum += size;
        largest = most(largest, size);
    }
    fold_span<false>(sum, sums);
    fold_span<true>(largest, maxima);
    __syncthreads();
    if (threadIdx.x == 0) partials[0] = in_order<false>(sums, SPANS, 1);
    if (threadIdx.x == 1) partials[1] = in_order<true>(maxima, SPANS, 1);
}

// A thread for each result. Those from `sums` on are maxima.
KERNEL add_chunks(u64 table) {
    Job job(table);
    const double* partials = job.pointer<const double>() + job.thread();
    double* total = job.pointer<double>() + job.thread();
    const u64 chunks = job.word(), count = job.word(), sums = job.word();
    if (job.thread() >= count) return;
    *total = job.thread() < sums ? in_order<false>(partials, chunks, count) : in_order<true>(partials, chunks, count);
}

// A block for each span.
KERNEL combine(u64 table) {
    constexpr unsigned WIDTH = SPAN / THREADS;
    Job job(table);
    const u64 len = job.word(), first = job.block * SPAN + threadIdx.x;
    Real* out = job.pointer<Real>();
    const unsigned terms = (unsigned)job.word();
    double sums[WIDTH];
#pragma unroll
    for (unsigned e = 0; e < WIDTH; ++e) sums[e] = -0.0;
#pragma unroll 4
    for (unsigned term = 0; term < terms; ++term) {
        const double coefficient = __longlong_as_double(job.word());
        const Real* vector = job.pointer<const Real>();
#pragma unroll
        for (unsigned e = 0; e < WIDTH; ++e) sums[e] = fused(coefficient, (double)vector[least(first + e * THREADS, len - 1)], sums[e]);
    }
#pragma unroll
    for (unsigned e = 0; e < WIDTH; ++e) {
        if (first + e * THREADS < len) out[first + e * THREADS] = (Real)sums[e];
    }
}
