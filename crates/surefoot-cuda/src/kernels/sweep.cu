// A formula over many tensors. A block takes one chunk, and a thread WIDTH consecutive elements of
// every LANES. If an operand has 8-bit blocks, each warp takes one of those at a time.
//
// Generated before this: `formula`, the codecs, the noise, and OPERANDS, which calls its
// argument with each operand's index, whether it is read, whether it is stored, and its class.

typedef Real Elements[WIDTH];

// The elements that a thread is working on.
struct Group {
    u64 position;
    // WIDTH, except at the end of a tensor or of an 8-bit block, where it may even be 0.
    unsigned count;
    // The number of that block.
    u64 block;
    // Each element's scrambled index, for random numbers.
    u32 numbers[WIDTH];
    // What the formula leaves for stochastic rounding to mix into them.
    const Real* salts;
};

// A layout of one axis or more, as lengths and strides from the innermost axis out.
struct Walk {
    const u64* axes;
    unsigned rank;

    INLINE void read(Job& job) {
        rank = (unsigned)job.word();
        axes = job.cursor;
        job.cursor += 2 * rank;
    }

    INLINE u64 offset(u64 position) const {
        u64 offset = 0;
#pragma unroll 1
        for (unsigned axis = 0; axis < rank; ++axis) {
            const u64 len = axes[2 * axis], outer = axis + 1 < rank ? position / len : 0;
            offset += (position - outer * len) * axes[2 * axis + 1];
            position = outer;
        }
        return offset;
    }

    // Divides once for the group, unless it runs over the end of a row.
    INLINE void offsets(const Group& group, u64 (&offsets)[WIDTH]) const {
        const u64 first = offset(group.position);
        const u64 len = axes[0], stride = axes[1], left = len - group.position % len;
#pragma unroll
        for (unsigned e = 0; e < WIDTH; ++e) offsets[e] = e < left ? first + e * stride : offset(group.position + e);
    }
};

enum Access { Packed, Contiguous, Uniform, Strided, Listed, Unused };

template <class T> struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Pack {
    T at[WIDTH];
};

template <class T, Access ACCESS> struct Plane {
    T* first;
    Walk walk;
    // The address of the listed rows' numbers, the length of a row, and the plane's count of rows.
    const u64* rows;

    INLINE Plane(Job& job) : first(ACCESS == Unused ? nullptr : job.pointer<T>()) {
        if (ACCESS == Strided || ACCESS == Listed) walk.read(job);
        rows = job.cursor;
        if (ACCESS == Listed) job.cursor += 3;
    }

    // For any access but Strided.
    INLINE u64 offset(u64 position) const {
        if (ACCESS != Listed) return ACCESS == Uniform ? 0 : position;
        const u64 row = position / rows[1], number = least((u64)global<const double>(rows[0])[row], rows[2] - 1);
        return walk.offset(position + (number - row) * rows[1]);
    }

    INLINE void locate(const Group& group, u64 (&offsets)[WIDTH]) const {
        if (ACCESS == Strided) return walk.offsets(group, offsets);
#pragma unroll
        for (unsigned e = 0; e < WIDTH; ++e) offsets[e] = e < group.count ? offset(group.position + e) : 0;
    }

    INLINE Pack<T> read(const Group& group) const {
        if (ACCESS == Unused) return {};
        if (ACCESS == Packed && group.count == WIDTH) return *(const Pack<T>*)(first + group.position);
        u64 offsets[WIDTH];
        locate(group, offsets);
        Pack<T> pack;
#pragma unroll
        for (unsigned e = 0; e < WIDTH; ++e) pack.at[e] = e < group.count ? first[offsets[e]] : (T)0;
        return pack;
    }

    INLINE void write(const Group& group, const Pack<T>& pack) const {
        if (ACCESS == Unused) return;
        if (ACCESS == Packed && group.count == WIDTH) {
            *(Pack<T>*)(first + group.position) = pack;
            return;
        }
        u64 offsets[WIDTH];
        locate(group, offsets);
#pragma unroll
        for (unsigned e = 0; e < WIDTH; ++e) {
            if (e < group.count) first[offsets[e]] = pack.at[e];
        }
    }
};

#define EACH_ELEMENT _Pragma("unroll") for (unsigned e = 0; e < WIDTH; ++e)

// The classes of operands. Each reads its own part of the record, and replaces what it needs of these.
struct Absent {
    INLINE Absent(Job&) {}
    INLINE void load(const Group&, Elements& x) const { EACH_ELEMENT x[e] = 0; }
    INLINE void store(const Group&, const Elements&) {}
    INLINE void finish(u64) {}
};

struct Noise : Absent {
    u32 key;
    INLINE Noise(Job& job) : Absent(job), key((u32)job.word()) {}
    INLINE void load(const Group& group, Elements& x) const { EACH_ELEMENT x[e] = signed_uniform(draw(group.numbers[e], key)); }
};

template <class Codec, Access OF_FIRST, Access OF_SECOND, bool SALTED> struct Array : Absent {
    Plane<typename Codec::First, OF_FIRST> first;
    Plane<typename Codec::Second, OF_SECOND> second;
    u32 key;
    INLINE Array(Job& job) : Absent(job), first(job), second(job), key((u32)job.word()) {}

    INLINE void load(const Group& group, Elements& x) const {
        const auto firsts = first.read(group);
        const auto seconds = second.read(group);
        EACH_ELEMENT x[e] = Codec::decode(firsts.at[e], seconds.at[e]);
    }

    INLINE u32 random(const Group& group, unsigned e) const {
        const u32 plain = draw(group.numbers[e], key);
        return SALTED ? salted(plain, (float)group.salts[e]) : plain;
    }

    INLINE void store(const Group& group, const Elements& x) {
        Pack<typename Codec::First> firsts;
        Pack<typename Codec::Second> seconds;
        EACH_ELEMENT {
            const u32 word = random(group, e);
            firsts.at[e] = Codec::encode_first(x[e], word, 0);
            seconds.at[e] = Codec::encode_second(x[e], word, 0);
        }
        first.write(group, firsts);
        second.write(group, seconds);
    }
};

// Its second plane has a scale for each 8-bit block.
template <class Codec, Access OF_CODES, Access OF_SCALES, bool SALTED> struct ScaledArray : Array<Codec, OF_CODES, OF_SCALES, SALTED> {
    INLINE ScaledArray(Job& job) : Array<Codec, OF_CODES, OF_SCALES, SALTED>(job) {}
    INLINE unsigned char& scale_of(const Group& group) const { return this->second.first[this->second.offset(group.block)]; }

    INLINE void load(const Group& group, Elements& x) const {
        const auto codes = this->first.read(group);
        const u32 scale = scale_of(group);
        EACH_ELEMENT x[e] = Codec::decode(codes.at[e], scale);
    }

    INLINE void store(const Group& group, const Elements& x) {
        u32 largest = 0;
        EACH_ELEMENT if (e < group.count) largest = most(largest, Codec::magnitude(x[e], this->random(group, e)));
#pragma unroll
        for (unsigned gap = 1; gap < WARP; gap *= 2) largest = most(largest, __shfl_xor_sync(~0u, largest, gap));
        // The new scale depends on every thread's values, so all have read the old one.
        const u32 scale = Codec::scale(largest);
        if (threadIdx.x % WARP == 0) scale_of(group) = scale;
        Pack<unsigned char> codes;
        EACH_ELEMENT codes.at[e] = Codec::encode_first(x[e], this->random(group, e), scale);
        this->first.write(group, codes);
    }
};

template <Terms TERMS> struct Sum : Absent {
    double* partials;
    Accumulator<TERMS> own;
    INLINE Sum(Job& job) : Absent(job), partials(job.pointer<double>()) {}

    INLINE void store(const Group& group, const Elements& x) {
        EACH_ELEMENT if (e < group.count) own.add(x[e]);
    }

    INLINE void finish(u64 chunk) { own.sum().store_total(TERMS, partials + chunk * STORED_SUM); }
};

#define DECLARE(index, read, stored, ...) __VA_ARGS__ operand##index(job);
#define LOAD(index, read, stored, ...) if (read) operand##index.load(group, x[index]);
#define STORE(index, read, stored, ...) if (stored) operand##index.store(group, x[index]);
#define FINISH(index, read, stored, ...) operand##index.finish(job.block);

// A macro, so that it is certain to be compiled twice: once knowing that the count is WIDTH.
#define SWEEP_GROUP(count) { \
    Group group = {position, count, block}; \
    u64 offsets[WIDTH]; \
    if (NUMBERED) numbering.offsets(group, offsets); \
    EACH_ELEMENT group.numbers[e] = NUMBERED ? scramble((u32)(first_number + offsets[e])) \
                                             : column_factor(own + e) * row_factor((u32)position); \
    Real x[OPERAND_COUNT + 1][WIDTH]; \
    group.salts = x[OPERAND_COUNT]; \
    OPERANDS(LOAD) \
    EACH_ELEMENT is_finite &= formula(k, x, e); \
    OPERANDS(STORE) \
}

// With the 1, the assembler never spills a register to fit one more block on a multiprocessor.
extern "C" __global__ void __launch_bounds__(THREADS, 1) sweep(u64 table) {
    Job job(table);
    const u64 elements = job.word();
    Real k[COEFFICIENTS];
#pragma unroll
    for (unsigned index = 0; index < COEFFICIENTS; ++index) k[index] = job.real();
    if (const u64 control = job.word()) {
        const double clip = *global<const double>(control);
        if (clip < 0) return;
        k[1] *= (Real)clip;
    }
    const u64 nonfinite = job.word();
    bool is_finite = true;
    const u64 first_number = NUMBERED ? job.word() : 0;
    Walk numbering;
    if (NUMBERED) numbering.read(job);
    const u64 row_len = HAS_BLOCKS ? job.word() : 0;
    OPERANDS(DECLARE)

    const unsigned own = threadIdx.x * WIDTH;
    if (HAS_BLOCKS) {
        const u64 per_row = ceiling(row_len, BLOCK), end = least((job.block + 1) * (CHUNK / BLOCK), elements / row_len * per_row);
        for (u64 block = (job.block * CHUNK + own) / BLOCK; block < end; block += LANES / BLOCK) {
            const u64 row = block < per_row ? 0 : block / per_row, column = (block - row * per_row) * BLOCK + own % BLOCK;
            const u64 position = row * row_len + column;
            // The threads of a warp must all come to the same shuffle.
            if (column - own % BLOCK + BLOCK <= row_len) SWEEP_GROUP(WIDTH)
            else SWEEP_GROUP((unsigned)least<u64>(row_len - least(column, row_len), WIDTH))
        }
    } else {
        const u64 start = job.block * CHUNK, block = 0;
        const unsigned len = (unsigned)least<u64>(elements - start, CHUNK), whole_groups = (len + LANES - WIDTH - own) / LANES;
        u64 position = start + own;
#pragma unroll UNROLL
        for (unsigned done = 0; done < whole_groups; ++done, position += LANES) SWEEP_GROUP(WIDTH)
        if (position < start + len) SWEEP_GROUP((unsigned)(start + len - position))
    }
    // Every thread that writes the flag writes the same word, so their order does not matter.
    if (!is_finite && nonfinite) *global<u32>(nonfinite) = 1;
    OPERANDS(FINISH)
}
