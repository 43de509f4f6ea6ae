// Sums that have the same bits in any order. `binned.rs` explains them, and has the same maths.

enum Terms { Values, DoubleSquares, SingleSquares };

constexpr unsigned STORED_SUM = 9;
constexpr double ROUNDER = 6755399441055744.0;

INLINE double power_of_two(int exponent) { return __longlong_as_double((u64)(1023 + exponent) << 52); }

INLINE int top_bin(Terms terms, double largest) {
    const int lift = largest < 1 ? 64 : 0;
    const int exponent = (int)((u64)__double_as_longlong(largest * power_of_two(lift)) >> 52) - 1022 - lift;
    // The offset makes the division round down.
    return (exponent * (terms == Values ? 1 : 2) + 64 * (int)BIN_BITS) / (int)BIN_BITS - 64;
}

// Drops the lowest of three bins so many times.
template <class T> INLINE void shift(Terms terms, T (&bins)[3], int times) {
    for (int done = 0; done < least(times, 3); ++done) bins[2] = bins[1], bins[1] = bins[0], bins[0] = 0;
    if (terms == SingleSquares) bins[2] = 0;
}

// Each bin is `high * 2^32 + low`.
struct BinnedSum {
    double largest, nonfinite;
    long long high[3], low[3];

    static INLINE BinnedSum load(const double* stored) {
        BinnedSum sum = {stored[1], stored[2]};
#pragma unroll
        for (unsigned bin = 0; bin < 3; ++bin) sum.high[bin] = stored[3 + 2 * bin], sum.low[bin] = stored[4 + 2 * bin];
        return sum;
    }

    INLINE void make_room_for(Terms terms, double to) {
        const int times = top_bin(terms, to) - top_bin(terms, largest);
        shift(terms, high, times), shift(terms, low, times), largest = to;
    }

    INLINE void merge(Terms terms, BinnedSum other) {
        const double both = most(largest, other.largest);
        make_room_for(terms, both), other.make_room_for(terms, both);
        nonfinite += other.nonfinite;
#pragma unroll
        for (unsigned bin = 0; bin < 3; ++bin) high[bin] += other.high[bin], low[bin] += other.low[bin];
    }

    INLINE void store(Terms terms, double* stored) const {
        double sum = 0;
#pragma unroll
        for (int bin = 2; bin >= 0; --bin) {
            const double upper = high[bin] + (low[bin] >> 32), lower = (u32)low[bin];
            stored[3 + 2 * bin] = upper, stored[4 + 2 * bin] = lower;
            sum = sum * power_of_two(-(int)BIN_BITS) + (upper * power_of_two(32) + lower);
        }
        const double by = power_of_two((int)BIN_BITS / 4 * top_bin(terms, largest));
        stored[0] = sum * by * by * by * by + nonfinite, stored[1] = largest, stored[2] = nonfinite;
    }

    // Stores the total of a block's threads, all of which must call this.
    INLINE void store_total(Terms terms, double* stored) {
        __shared__ BinnedSum offered[THREADS / 2];
        for (unsigned half = THREADS / 2; half > 0; half /= 2) {
            // The last round, or an earlier call, may still be reading.
            __syncthreads();
            if (threadIdx.x / half == 1) offered[threadIdx.x - half] = *this;
            __syncthreads();
            if (threadIdx.x < half) merge(terms, offered[threadIdx.x]);
        }
        if (threadIdx.x == 0) store(terms, stored);
    }
};

// One thread's part of a chunk, which is few enough terms for an f64 to hold each bin.
template <Terms TERMS> struct Accumulator {
    Real largest = 0;
    double nonfinite = 0, scale = 1;
    // Each bin starts at its rounder, and counts in the top bin's unit.
    double bins[3] = {rounder(0), rounder(1), rounder(2)};

    static INLINE double rounder(int bin) { return ROUNDER * power_of_two(-(int)BIN_BITS * bin); }

    INLINE void counts(double (&counts)[3]) const {
#pragma unroll
        for (int bin = 0; bin < 3; ++bin) counts[bin] = (bins[bin] - rounder(bin)) * power_of_two((int)BIN_BITS * bin);
    }

    INLINE void make_room_for(Real to) {
        const int top = top_bin(TERMS, to);
        double kept[3];
        counts(kept), shift(TERMS, kept, top - top_bin(TERMS, largest)), largest = to;
#pragma unroll
        for (int bin = 0; bin < 3; ++bin) bins[bin] = (kept[bin] + ROUNDER) * power_of_two(-(int)BIN_BITS * bin);
        // Only the square of an f32 can be scaled in one step.
        scale = power_of_two(-(int)BIN_BITS / (TERMS == DoubleSquares ? 4 : 2) * top);
    }

    INLINE void add(Real number) {
        if (!(magnitude(number) <= largest)) {
            // The difference is NaN unless the number is finite.
            if (number - number != 0) {
                nonfinite += TERMS == Values ? number : magnitude(number);
                return;
            }
            make_room_for(magnitude(number));
        }
        const double scaled = TERMS == SingleSquares ? number * scale : number * scale * scale;
        if (TERMS == SingleSquares) {
            const double high = fused(scaled, scaled, bins[0]);
            bins[1] += fused(scaled, scaled, bins[0] - high), bins[0] = high;
            return;
        }
        double rest = TERMS == Values ? scaled : scaled * scaled;
#pragma unroll
        for (int bin = 0; bin < 3; ++bin) {
            const double part = (rest + rounder(bin)) - rounder(bin);
            bins[bin] += part, rest -= part;
        }
    }

    INLINE BinnedSum sum() const {
        double own[3];
        counts(own);
        BinnedSum sum = {largest, nonfinite};
#pragma unroll
        for (int bin = 0; bin < 3; ++bin) sum.high[bin] = (long long)own[bin] >> 32, sum.low[bin] = (u32)(long long)own[bin];
        return sum;
    }
};
