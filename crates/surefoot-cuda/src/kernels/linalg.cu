// What comes before and after cuSOLVER and cuBLAS, so that a routine means what it does on the CPU.
//
// A matrix is `count` vectors of `len` elements. Unless a kernel says otherwise, each thread block
// takes one vector. cuSOLVER works on a copy, which is scaled and finite, so a failure spoils nothing.

// The record of every kernel here. `linalg.rs` writes it.
struct Matrix {
    Real* out;
    const Real* input;
    double *numbers, *status;
    // cuSOLVER's `info`, and then a flag for each other `Status`. They start at zero.
    int* faults;
    // One for each vector.
    Real* values;
    double* notes;
    // The copy, vector after vector, and room for a product.
    Real *copy, *product;
    u64 count, len, vector_stride, element_stride, vector;
    double first, second;

    INLINE Matrix(u64 table) {
        Job job(table);
        out = job.pointer<Real>(), input = job.pointer<const Real>();
        numbers = job.pointer<double>(), status = job.pointer<double>();
        faults = job.pointer<int>(), values = job.pointer<Real>(), notes = job.pointer<double>();
        copy = job.pointer<Real>(), product = job.pointer<Real>();
        count = job.word(), len = job.word(), vector_stride = job.word(), element_stride = job.word();
        first = __longlong_as_double(job.word()), second = __longlong_as_double(job.word());
        vector = job.block;
    }

    INLINE u64 at(u64 vector, u64 element) const { return vector * vector_stride + element * element_stride; }
    INLINE Real& own(u64 element) const { return copy[vector * len + element]; }

    // Reports the status, and tells whether the result may be stored.
    INLINE bool conclude() const {
        const Status found = faults[NotFinite] ? NotFinite : faults[NotSymmetric] ? NotSymmetric
            : faults[NotPositiveDefinite] || faults[0] ? NotPositiveDefinite : Done;
        if (vector == 0 && threadIdx.x == 0) *status = found;
        return found == Done;
    }
};

#define EACH(index, count) for (u64 index = threadIdx.x; index < (count); index += THREADS)

// The largest or the sum over a block's threads, all of which must call this, and get it.
template <bool MAX> INLINE double reduce(double value) {
    __shared__ double result;
    merge_block<MAX>(value, &result);
    __syncthreads();
    return result;
}

// The largest finite magnitude, or 1 if that is 0.
INLINE double unit_of(const Real* first, u64 count, u64 stride) {
    double largest = 0;
    EACH(i, count) if (is_finite(first[i * stride])) largest = most<double>(largest, magnitude(first[i * stride]));
    largest = reduce<true>(largest);
    return largest > 0 ? largest : 1;
}

// The first position at which a magnitude is at least `bound`, or 0.
INLINE u64 first_at_least(const Real* first, u64 count, u64 stride, double bound) {
    double from_end = 0;
    EACH(i, count) if (magnitude(first[i * stride]) >= bound) from_end = most<double>(from_end, count - i);
    return (count - (u64)reduce<true>(from_end)) % count;
}

INLINE Real admitted(const Matrix& m, double value) {
    if (is_finite((Real)value)) return (Real)value;
    m.faults[NotFinite] = 1;
    return 0;
}

// QR.

KERNEL rayleigh_quotients(u64 table) {
    const Matrix m(table);
    double sum = 0;
    EACH(i, m.len) sum += (double)m.out[m.at(m.vector, i)] * m.input[m.at(m.vector, i)];
    sum = reduce<false>(sum);
    if (threadIdx.x == 0) m.notes[m.vector] = sum == sum ? sum : 0;
}

KERNEL sort_by_quotient(u64 table) {
    const Matrix m(table);
    const double own = m.notes[m.vector];
    double ahead = 0;
    EACH(i, m.count) ahead += m.notes[i] > own || (m.notes[i] == own && i < m.vector);
    ahead = reduce<false>(ahead);
    if (threadIdx.x == 0) m.numbers[(u64)ahead] = m.vector;
}

// `first` says whether the vectors have been sorted.
KERNEL load_vectors(u64 table) {
    const Matrix m(table);
    const Real* source = m.input + m.at(m.first ? (u64)m.numbers[m.vector] : m.vector, 0);
    const double unit = unit_of(source, m.len, m.element_stride);
    EACH(i, m.len) m.own(i) = admitted(m, source[i * m.element_stride] / unit);
}

KERNEL note_signs(u64 table) {
    const Matrix m(table);
    if (threadIdx.x == 0) m.notes[m.vector] = m.own(m.vector) < 0 ? -1 : 1;
}

KERNEL store_vectors(u64 table) {
    const Matrix m(table);
    if (m.conclude()) EACH(i, m.len) m.out[m.at(m.vector, i)] = m.own(i) * (Real)m.notes[m.vector];
    else if (m.first && threadIdx.x == 0) m.numbers[m.vector] = m.vector;
}

// Eigendecompositions.

KERNEL load_symmetric(u64 table) {
    const Matrix m(table);
    const double unit = unit_of(m.input, m.len, m.len + 1);
    EACH(i, m.len) {
        const double own = m.input[m.at(m.vector, i)] / unit, image = m.input[m.at(i, m.vector)] / unit;
        if (magnitude(own - image) > SYMMETRY_TOLERANCE) m.faults[NotSymmetric] = 1;
        m.own(i) = admitted(m, own);
    }
}

KERNEL store_eigenvectors(u64 table) {
    const Matrix m(table);
    if (!m.conclude()) return;
    const double large = (1 - SIGN_TIE) * unit_of(&m.own(0), m.len, 1);
    const Real sign = m.own(first_at_least(&m.own(0), m.len, 1, large)) < 0 ? -1 : 1;
    EACH(i, m.len) m.out[m.at(m.vector, i)] = m.own(i) * sign;
}

// Multiplies each eigenvector by half of its power, so that the root is the copy's Gram matrix.
// `first` is that exponent, and `second` the ridge.
KERNEL weigh_eigenvectors(u64 table) {
    const Matrix m(table);
    const double lowest = m.values[0], highest = m.values[m.count - 1];
    if (!(highest > 0 && lowest >= -NEGATIVE_TOLERANCE * highest && (m.second > 0 || lowest > EPSILON * highest))) {
        m.faults[NotPositiveDefinite] = 1;
        return;
    }
    const double ridge = m.second * highest, own = most<double>(m.values[m.vector], 0) + ridge;
    // No weight is above 1, so nothing overflows.
    const Real weight = (Real)exp2(m.first * log2(own / (most<double>(lowest, 0) + ridge)));
    EACH(i, m.len) m.own(i) *= weight;
}

KERNEL store_root(u64 table) {
    const Matrix m(table);
    if (!m.conclude()) return;
    const double unit = unit_of(m.product, m.len, m.len + 1);
    EACH(i, m.len) m.out[m.at(m.vector, i)] = (Real)(m.product[m.at(most(i, m.vector), least(i, m.vector))] / unit);
}

// Inverses, of a block that is scaled to a unit diagonal. `first` is the damping, and `second` the
// least pivot.

INLINE Real scale_of(const Matrix& m, u64 i) { return 1 / root(magnitude(m.input[m.at(i, i)] + (Real)m.first)); }

KERNEL load_block(u64 table) {
    const Matrix m(table);
    EACH(i, m.len) {
        const Real damping = i == m.vector ? (Real)m.first : 0, factor = scale_of(m, i) * scale_of(m, m.vector);
        const Real own = m.input[m.at(m.vector, i)] + damping, image = m.input[m.at(i, m.vector)] + damping;
        if (!is_finite(own)) m.faults[NotFinite] = 1;
        if (magnitude(own - image) * factor > SYMMETRY_TOLERANCE) m.faults[NotSymmetric] = 1;
        const Real scaled = (i < m.vector ? own : image) * factor;
        m.own(i) = is_finite(scaled) ? scaled : 0;
    }
}

KERNEL check_pivots(u64 table) {
    const Matrix m(table);
    const Real pivot = m.own(m.vector) * m.own(m.vector);
    if (threadIdx.x == 0 && (m.faults[0] || !(pivot > m.second))) m.faults[NotPositiveDefinite] = 1;
}

INLINE Real inverse_at(const Matrix& m, u64 i) {
    return m.copy[m.at(least(i, m.vector), most(i, m.vector))] * (scale_of(m, i) * scale_of(m, m.vector));
}

KERNEL check_inverse(u64 table) {
    const Matrix m(table);
    EACH(i, m.len) if (!is_finite(inverse_at(m, i)) || !(m.own(m.vector) * m.second < 1)) m.faults[NotPositiveDefinite] = 1;
}

KERNEL store_inverse(u64 table) {
    const Matrix m(table);
    if (m.conclude()) EACH(i, m.len) m.out[m.at(m.vector, i)] = inverse_at(m, i);
}

// The power method, in one thread block. The copy holds a unit vector, and the product its image.

INLINE double normalise(const Matrix& m, const Real* vector) {
    const double unit = unit_of(vector, m.len, 1);
    double sum = 0;
    EACH(i, m.len) sum += (vector[i] / unit) * (vector[i] / unit);
    const double norm = root(reduce<false>(sum)) * unit;
    EACH(i, m.len) m.copy[i] = (Real)(vector[i] / norm);
    return norm;
}

INLINE void store_norm(const Matrix& m, double norm) {
    const bool is_usable = is_finite(norm) && norm >= 2.2250738585072014e-308;
    if (threadIdx.x == 0) *m.numbers = is_usable ? norm : 0, *m.status = is_usable ? Done : NotFinite;
}

KERNEL start_power_method(u64 table) {
    const Matrix m(table);
    normalise(m, m.input + m.len * first_at_least(m.input, m.len, m.len + 1, unit_of(m.input, m.len, m.len + 1)));
}

KERNEL continue_power_method(u64 table) {
    const Matrix m(table);
    store_norm(m, normalise(m, m.product));
}

KERNEL norm_of_diagonal(u64 table) {
    const Matrix m(table);
    double largest = 0, poison = 0;
    EACH(i, m.count) largest = most<double>(largest, magnitude(m.input[i])), poison += m.input[i] - m.input[i];
    largest = reduce<true>(largest);
    store_norm(m, largest + reduce<false>(poison));
}

// For these, each thread takes one element of a whole stack.

// The stack is `[.., before, count, len]`, with `vector_stride` elements in all and `element_stride`
// in each matrix.
KERNEL permute(u64 table) {
    const Matrix m(table);
    const u64 at = m.vector * THREADS + threadIdx.x, position = at / m.len % m.count;
    if (at >= m.vector_stride) return;
    const u64 source = least((u64)m.numbers[at / m.element_stride * m.count + position], m.count - 1);
    m.out[at] = m.input[at + (source - position) * m.len];
}

KERNEL upper_triangle(u64 table) {
    const Matrix m(table);
    const u64 at = m.vector * THREADS + threadIdx.x;
    if (at < m.vector_stride && at % m.len < at / m.len % m.count) m.out[at] = 0;
}
