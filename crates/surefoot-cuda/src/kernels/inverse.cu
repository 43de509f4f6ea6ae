// Inverts symmetric positive-definite blocks in registers. A TEAM of threads has each block, and a
// thread has ROWS elements of one column.
//
// The block is scaled to a unit diagonal and swept on each pivot in turn (Goodnight 1979):
//
//     a[k][k] = -1 / p;   a[i][k] = a[k][i] = a[i][k] / p;   a[i][j] -= a[i][k] a[j][k] / p
//
// which leaves the negated inverse. That is three times the arithmetic of the CPU's Cholesky form,
// but each pivot is one step for all threads. The pivots, and so the faults, are the same.

constexpr unsigned TEAMS = THREADS / TEAM, ROWS = SIDE * SIDE / TEAM;

KERNEL invert(u64 table) {
    __shared__ Real all_scales[TEAMS][SIDE];
    // Two columns, so that one pivot's can be written while the last one's is still being read.
    __shared__ Real all_columns[TEAMS][2][SIDE];
    __shared__ bool all_faults[TEAMS][STATUSES];

    Job job(table);
    const Real* in = job.pointer<const Real>();
    Real* out = job.pointer<Real>();
    double* statuses = job.pointer<double>();
    const u64 count = job.word();
    const unsigned n = (unsigned)job.word();
    const Real damping = job.real(), tolerance = job.real();

    const unsigned team = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    const unsigned column = member % SIDE, top = member / SIDE * ROWS;
    const u64 index = job.block * TEAMS + team;
    // Threads beyond the block, or beyond the last block, work on the identity.
    const bool inside = index < count && column < n;
    in += index * n * n;
    out += index * n * n;
    Real* scales = all_scales[team];
    bool* faults = all_faults[team];

    const Real diagonal = inside ? in[column * n + column] + damping : 1;
    const Real scale = 1 / root(magnitude(diagonal));
    if (top == 0) scales[column] = scale;
    if (member < STATUSES) faults[member] = false;
    __syncthreads();

    Real a[ROWS];
#pragma unroll
    for (unsigned r = 0; r < ROWS; ++r) {
        const unsigned row = top + r;
        const bool stored = inside && row < n && row != column;
        const Real own = stored ? in[row * n + column] : row == column ? diagonal : 0;
        const Real image = stored ? in[column * n + row] : own;
        const Real factor = scales[row] * scale;
        if (!is_finite(own)) faults[NotFinite] = true;
        if (magnitude(own - image) * factor > SYMMETRY_TOLERANCE) faults[NotSymmetric] = true;
        a[r] = (row > column ? own : image) * factor;
    }

    bool sound = true;
    for (unsigned k = 0; k < n; ++k) {
        Real* pivot_column = all_columns[team][k % 2];
        if (column == k) {
#pragma unroll
            for (unsigned r = 0; r < ROWS; ++r) pivot_column[top + r] = a[r];
        }
        __syncthreads();
        sound &= pivot_column[k] > tolerance;
        const Real reciprocal = 1 / pivot_column[k], across = column == k ? -1 : pivot_column[column];
#pragma unroll
        for (unsigned r = 0; r < ROWS; ++r) {
            // With -1 for the pivot itself, one expression covers all three cases symmetrically.
            const Real down = top + r == k ? -1 : pivot_column[top + r];
            a[r] = fused(-(down * across), reciprocal, top + r == k || column == k ? 0 : a[r]);
        }
    }

#pragma unroll
    for (unsigned r = 0; r < ROWS; ++r) {
        if (top + r == column) sound &= -a[r] * tolerance < 1;
        a[r] *= -(scales[top + r] * scale);
        sound &= is_finite(a[r]);
    }
    if (!sound) faults[NotPositiveDefinite] = true;
    __syncthreads();

    const Status status = faults[NotFinite] ? NotFinite
        : faults[NotSymmetric] ? NotSymmetric
        : faults[NotPositiveDefinite] ? NotPositiveDefinite : Done;
    if (member == 0 && index < count) statuses[index] = status;
#pragma unroll
    for (unsigned r = 0; r < ROWS; ++r) {
        if (status == Done && inside && top + r < n) out[(top + r) * n + column] = a[r];
    }
}
