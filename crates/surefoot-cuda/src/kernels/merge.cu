// Finishes sums: a block adds up the parts of one tensor's chunks.

KERNEL merge_chunks(u64 table) {
    Job job(table);
    const double* partials = job.pointer<const double>();
    const u64 count = job.word();
    double* result = job.pointer<double>();
    const Terms terms = (Terms)job.word();
    BinnedSum sum = {};
    for (u64 chunk = threadIdx.x; chunk < count; chunk += THREADS) sum.merge(terms, BinnedSum::load(partials + chunk * STORED_SUM));
    sum.store_total(terms, result);
}
