// cuBLAS, by the textbook's loops. A product is rounded as Surefoot's CPU device rounds it.

#include <cublas_v2.h>

#include <bit>
#include <cmath>
#include <vector>

#include "gpu.h"

struct cublasContext : Handle {
    bool may_sum_in_halves = true;
};

const char* cublasGetStatusString(cublasStatus_t) { return "refused by the stand-in"; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    if (!current_gpu()) return CUBLAS_STATUS_NOT_INITIALIZED;
    if (current_gpu()->fails_to_allocate()) return CUBLAS_STATUS_ALLOC_FAILED;
    return *handle = new cublasContext{find_stream(nullptr)}, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    if (!handle->is_current() || !find_stream(stream)) return CUBLAS_STATUS_INVALID_VALUE;
    return handle->stream = find_stream(stream), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    if (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) return CUBLAS_STATUS_NOT_SUPPORTED;
    return handle->may_sum_in_halves = !mode, CUBLAS_STATUS_SUCCESS;
}

// A stack of matrices that are `rows` by `columns` once transposed as asked.
struct Operand {
    const void* address;
    bool is_transposed;
    long rows, columns, leading, stride;

    long stored_rows() const { return is_transposed ? columns : rows; }
    bool is_valid() const { return rows >= 0 && columns >= 0 && leading >= std::max(stored_rows(), 1L); }

    template <class T> auto at(Gpu& gpu, long index) const {
        const T* first = static_cast<const T*>(address) + index * stride;
        const Matrix<T> stored(gpu, first, stored_rows(), is_transposed ? rows : columns, leading);
        return [stored, this](long row, long column) -> T& { return is_transposed ? stored(column, row) : stored(row, column); };
    }
};

static float to_tf32(float value) { return std::bit_cast<float>((std::bit_cast<unsigned>(value) + 0x1000) & ~0x1fffu); }

template <class In, class Out, class Sum>
static void multiply(Stream& stream, Operand a, Operand b, Operand c, int count, const void* alphas, const void* betas, bool tf32) {
    stream.queue([=, &gpu = stream.gpu, alpha = *static_cast<const Sum*>(alphas), beta = *static_cast<const Sum*>(betas)] {
        const auto input = [=](In value) { return tf32 ? to_tf32(value) : Sum(value); };
        for (int index = 0; index < count; ++index) {
            const auto left = a.at<In>(gpu, index), right = b.at<In>(gpu, index);
            const auto out = c.at<Out>(gpu, index);
            // Written from the start, so that an output which overlaps an input goes wrong.
            for (long column = 0; column < c.columns; ++column) {
                std::vector<Sum> sums(c.rows);
                for (long k = 0; k < a.columns; ++k) {
                    const Sum factor = input(right(k, column));
                    for (long row = 0; row < c.rows; ++row) sums[row] = std::fma(input(left(row, k)), factor, sums[row]);
                }
                for (long row = 0; row < c.rows; ++row) {
                    out(row, column) = beta == 0 ? alpha * sums[row] : std::fma(alpha, sums[row], beta * Sum(out(row, column)));
                }
            }
        }
    });
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k, const void* alpha,
    const void* a, cudaDataType type_a, int lda, long long stride_a, const void* b, cudaDataType type_b, int ldb, long long stride_b,
    const void* beta, void* c, cudaDataType type_c, int ldc, long long stride_c, int count, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    const Operand left{a, op_a == CUBLAS_OP_T, m, k, lda, stride_a}, right{b, op_b == CUBLAS_OP_T, k, n, ldb, stride_b};
    const Operand out{c, false, m, n, ldc, stride_c};
    if (!handle->is_current()) return CUBLAS_STATUS_EXECUTION_FAILED;
    if (!left.is_valid() || !right.is_valid() || !out.is_valid() || count < 0) return CUBLAS_STATUS_INVALID_VALUE;
    const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32, is_half = type_a == CUDA_R_16F;
    const auto is = [&](cudaDataType input, cudaDataType output, cublasComputeType_t sum) {
        return type_a == input && type_b == input && type_c == output && compute == sum && algorithm == CUBLAS_GEMM_DEFAULT;
    };
    const auto product = is(CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F)             ? multiply<double, double, double>
                         : is(CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F)           ? multiply<float, float, float>
                         : is(CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32) ? multiply<float, float, float>
                         : is(CUDA_R_16F, CUDA_R_32F, CUBLAS_COMPUTE_32F)           ? multiply<__half, float, float>
                         : is(CUDA_R_16F, CUDA_R_16F, CUBLAS_COMPUTE_32F)           ? multiply<__half, __half, float>
                                                                                    : nullptr;
    if (!product) return CUBLAS_STATUS_NOT_SUPPORTED;
    require(!is_half || !handle->may_sum_in_halves, "a product whose partial sums cuBLAS may round to f16");
    Gpu& gpu = handle->stream->gpu;
    ++gpu["products"];
    gpu["half_products"] += is_half;
    product(*handle->stream, left, right, out, count, alpha, beta, tf32);
    return CUBLAS_STATUS_SUCCESS;
}

template <class T>
static cublasStatus_t solve(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t fill, cublasOperation_t op,
                            cublasDiagType_t diagonal, int m, int n, const T* alphas, const T* a, int lda, T* b, int ldb) {
    // `x op(a) = b` is `op(a)' x' = b'`.
    const bool is_right = side == CUBLAS_SIDE_RIGHT, is_transposed = (op == CUBLAS_OP_T) != is_right;
    const int size = is_right ? n : m;
    const Operand triangle{a, is_transposed, size, size, lda}, vectors{b, is_right, size, is_right ? m : n, ldb};
    if (!handle->is_current()) return CUBLAS_STATUS_EXECUTION_FAILED;
    if (!triangle.is_valid() || !vectors.is_valid()) return CUBLAS_STATUS_INVALID_VALUE;
    handle->stream->queue([=, &gpu = handle->stream->gpu, alpha = *alphas] {
        const auto t = triangle.at<T>(gpu, 0), x = vectors.at<T>(gpu, 0);
        const auto nth = [&](int i) { return (fill == CUBLAS_FILL_MODE_LOWER) != is_transposed ? i : size - 1 - i; };
        for (int column = 0; column < vectors.columns; ++column) {
            for (int i = 0; i < size; ++i) {
                T rest = alpha * x(nth(i), column);
                for (int j = 0; j < i; ++j) rest -= t(nth(i), nth(j)) * x(nth(j), column);
                x(nth(i), column) = diagonal == CUBLAS_DIAG_UNIT ? rest : rest / t(nth(i), nth(i));
            }
        }
    });
    return CUBLAS_STATUS_SUCCESS;
}

#define TRSM(name, T)                                                                                              \
    cublasStatus_t name(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t fill, cublasOperation_t op, \
                        cublasDiagType_t diagonal, int m, int n, const T* alpha, const T* a, int lda, T* b, int ldb) { \
        return solve(handle, side, fill, op, diagonal, m, n, alpha, a, lda, b, ldb);                               \
    }
TRSM(cublasStrsm, float)
TRSM(cublasDtrsm, double)
