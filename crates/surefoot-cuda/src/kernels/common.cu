// What every kernel starts with. `Real`, `THREADS` and the sizes of the reduction order come first.
//
// The kernels use no header, no atomic and no approximate instruction, and are compiled with
// --fmad=false, so a multiply-add is fused exactly where it says `fused`.

typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)

constexpr unsigned WARP = 32;

INLINE float root(float x) { return sqrtf(x); }
INLINE double root(double x) { return sqrt(x); }
INLINE float magnitude(float x) { return fabsf(x); }
INLINE double magnitude(double x) { return fabs(x); }
INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }

template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return b > a ? b : a; }
template <class T> INLINE bool is_finite(T x) { return x - x == 0; }
INLINE u64 ceiling(u64 count, u64 step) { return (count + step - 1) / step; }

template <class T> INLINE T* global(u64 address) {
    return (T*)__cvta_global_to_generic(address);
}

// The codec that needs no more than a cast. The others are generated.
template <class T> struct Cast {
    typedef T First;
    typedef u32 Second;
    static INLINE Real decode(T x, u32) { return (Real)x; }
    static INLINE T encode_first(Real x, u32, u32) { return (T)x; }
    static INLINE u32 encode_second(Real, u32, u32) { return 0; }
};

// This block's job, and a cursor in its record. `launch.rs` describes the table.
struct Job {
    const u64* cursor;
    // Which of the job's blocks this is.
    u64 block;

    INLINE Job(u64 address) {
        const u64* table = global<const u64>(address);
        const u32 jobs = (u32)table[0];
        const u64* first_blocks = table + 1;
        u32 job = 0;
        for (u32 after = jobs; after - job > 1;) {
            const u32 middle = (job + after) / 2;
            if (first_blocks[middle] <= blockIdx.x) job = middle; else after = middle;
        }
        block = blockIdx.x - first_blocks[job];
        cursor = table + 1 + 2 * jobs + table[1 + jobs + job];
    }

    INLINE u64 word() { return *cursor++; }
    template <class T> INLINE T* pointer() { return global<T>(word()); }

    INLINE Real real() {
        const u64 bits = word();
        return sizeof(Real) == 8 ? (Real)__longlong_as_double(bits) : (Real)__uint_as_float((u32)bits);
    }

    // The index of this thread among all of the job's.
    INLINE u64 thread() const { return block * THREADS + threadIdx.x; }
};

template <bool MAX> INLINE double merge(double a, double b) { return MAX ? most(a, b) : a + b; }

// Merges neighbours in pairs until lanes[0] has the result.
template <bool MAX, unsigned N> INLINE double merge_lanes(double (&lanes)[N]) {
#pragma unroll
    for (unsigned gap = 1; gap < N; gap *= 2) {
#pragma unroll
        for (unsigned lane = 0; lane < N; lane += 2 * gap) lanes[lane] = merge<MAX>(lanes[lane], lanes[lane + gap]);
    }
    return lanes[0];
}

// The same tree over the threads of a warp.
template <bool MAX> INLINE double merge_warp(double value) {
#pragma unroll
    for (unsigned gap = 1; gap < WARP; gap *= 2) value = merge<MAX>(value, __shfl_xor_sync(~0u, value, gap));
    return value;
}

// The same tree over the threads of a block, all of which must call this. Thread 0 stores the result.
template <bool MAX> INLINE void merge_block(double value, double* result) {
    __shared__ double of_warps[THREADS / WARP];
    value = merge_warp<MAX>(value);
    // An earlier call may still be reading.
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    if (threadIdx.x == 0) *result = merge_lanes<MAX>(of_warps);
}
