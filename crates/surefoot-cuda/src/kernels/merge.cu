// Finishes reductions: a block merges one tensor's partial results as if they were a chunk.

template <bool MAX> INLINE void merge_partials(const double* partials, u64 count, double* result) {
    constexpr unsigned WIDTH = LANES / THREADS;
    double lanes[WIDTH] = {};
    for (u64 first = threadIdx.x * WIDTH; first < count; first += LANES) {
#pragma unroll
        for (unsigned e = 0; e < WIDTH; ++e) {
            if (first + e < count) lanes[e] = merge<MAX>(lanes[e], partials[first + e]);
        }
    }
    merge_block<MAX>(merge_lanes<MAX>(lanes), result);
}

KERNEL merge_chunks(u64 table) {
    Job job(table);
    const double* partials = job.pointer<const double>();
    const u64 count = job.word();
    double* result = job.pointer<double>();
    if (job.word()) merge_partials<true>(partials, count, result);
    else merge_partials<false>(partials, count, result);
}
