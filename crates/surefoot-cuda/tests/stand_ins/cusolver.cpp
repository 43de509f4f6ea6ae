// cuSOLVER, with LAPACK's conventions and the plainest algorithms. Only lower triangles are taken.

#include <cusolverDn.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "gpu.h"

struct cusolverDnContext : Handle {};

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t* handle) {
    if (!current_gpu()) return CUSOLVER_STATUS_NOT_INITIALIZED;
    if (current_gpu()->fails_to_allocate()) return CUSOLVER_STATUS_ALLOC_FAILED;
    return *handle = new cusolverDnContext{find_stream(nullptr)}, CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnDestroy(cusolverDnHandle_t handle) { return delete handle, CUSOLVER_STATUS_SUCCESS; }

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
    if (!handle->is_current() || !find_stream(stream)) return CUSOLVER_STATUS_INVALID_VALUE;
    return handle->stream = find_stream(stream), CUSOLVER_STATUS_SUCCESS;
}

// Each routine takes a matrix, its sizes and a number for each column, and returns LAPACK's `info`.

// Applies `1 - tau v v'`, with `v` from column `k`, to the columns after that.
template <class T> static void reflect(Matrix<T> a, int m, int n, int k, double tau) {
    for (int column = k + 1; column < n; ++column) {
        double dot = a(k, column);
        for (int row = k + 1; row < m; ++row) dot += double(a(row, k)) * a(row, column);
        a(k, column) -= tau * dot;
        for (int row = k + 1; row < m; ++row) a(row, column) -= tau * dot * a(row, k);
    }
}

template <class T> static int geqrf(Matrix<T> a, int m, int n, Matrix<T> tau) {
    for (int k = 0; k < n; ++k) {
        double below = 0;
        for (int row = k + 1; row < m; ++row) below = std::hypot(below, a(row, k));
        tau(k) = 0;
        if (below == 0) continue;
        const double alpha = a(k, k), beta = -std::copysign(std::hypot(alpha, below), alpha);
        for (int row = k + 1; row < m; ++row) a(row, k) /= alpha - beta;
        a(k, k) = beta;
        reflect(a, m, n, k, tau(k) = (beta - alpha) / beta);
    }
    return 0;
}

template <class T> static int orgqr(Matrix<T> a, int m, int n, Matrix<T> tau) {
    for (int k = n - 1; k >= 0; --k) {
        reflect(a, m, n, k, tau(k));
        for (int row = 0; row < m; ++row) a(row, k) = row < k ? 0 : row == k ? 1 - tau(k) : -tau(k) * a(row, k);
    }
    return 0;
}

// By Jacobi's rotations. The eigenvalues ascend.
template <class T> static int syevd(Matrix<T> a, int, int n, Matrix<T> values) {
    std::vector s(n, std::vector<double>(n)), vectors = s;
    double norm = 0;
    for (int i = 0; i < n; ++i) {
        vectors[i][i] = 1;
        for (int j = 0; j <= i; ++j) norm = std::hypot(norm, s[i][j] = s[j][i] = a(i, j));
    }
    require(std::isfinite(norm), "syevd of a matrix that is not finite, on which it may never end");
    for (bool has_rotated = true; std::exchange(has_rotated, false);) {
        for (int p = 0; p < n; ++p) {
            for (int q = 0; q < p; ++q) {
                if (std::abs(s[p][q]) <= 1e-17 * norm) continue;
                const double angle = std::atan(2 * s[p][q] / (s[q][q] - s[p][p])) / 2, cos = std::cos(angle), sin = std::sin(angle);
                const auto rotate = [=](double& x, double& y) { std::tie(x, y) = std::pair(cos * x - sin * y, sin * x + cos * y); };
                for (int k = 0; k < n; ++k) rotate(s[p][k], s[q][k]), rotate(vectors[p][k], vectors[q][k]);
                for (int k = 0; k < n; ++k) rotate(s[k][p], s[k][q]);
                s[p][q] = s[q][p] = 0;
                has_rotated = true;
            }
        }
    }
    std::vector<int> order(n);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int i) { return s[i][i]; });
    for (int column = 0; column < n; ++column) {
        values(column) = s[order[column]][order[column]];
        for (int row = 0; row < n; ++row) a(row, column) = vectors[order[column]][row];
    }
    return 0;
}

template <class T> static int potrf(Matrix<T> a, int, int n, Matrix<T>) {
    for (int column = 0; column < n; ++column) {
        for (int row = column; row < n; ++row) {
            T rest = a(row, column);
            for (int k = 0; k < column; ++k) rest -= a(row, k) * a(column, k);
            if (row == column && !(rest > 0)) return column + 1;
            a(row, column) = row == column ? std::sqrt(rest) : rest / a(column, column);
        }
    }
    return 0;
}

template <class T> static int potri(Matrix<T> a, int, int n, Matrix<T>) {
    // The columns of the factor's inverse.
    std::vector columns(n, std::vector<double>(n));
    for (int column = 0; column < n; ++column) {
        if (a(column, column) == 0) return column + 1;
        for (int row = column; row < n; ++row) {
            double rest = row == column;
            for (int k = column; k < row; ++k) rest -= a(row, k) * columns[column][k];
            columns[column][row] = rest / a(row, row);
        }
    }
    for (int column = 0; column < n; ++column) {
        for (int row = column; row < n; ++row) {
            a(row, column) = std::inner_product(columns[row].begin(), columns[row].end(), columns[column].begin(), 0.0);
        }
    }
    return 0;
}

// More than a matrix, as the real ones ask for.
static int workspace_len(int m, int n) { return 2 * m * n + 99; }

static cusolverStatus_t size(cusolverDnHandle_t handle, int m, int n, int* len) {
    return handle->is_current() ? (*len = workspace_len(m, n), CUSOLVER_STATUS_SUCCESS) : CUSOLVER_STATUS_NOT_INITIALIZED;
}

template <class T>
static cusolverStatus_t queue(cusolverDnHandle_t handle, int (*routine)(Matrix<T>, int, int, Matrix<T>), bool is_supported,
                              int m, int n, T* a, int lda, const T* numbers, T* work, int len, int* info) {
    if (!handle->is_current()) return CUSOLVER_STATUS_EXECUTION_FAILED;
    if (!is_supported || n < 0 || m < n || lda < std::max(m, 1) || len < workspace_len(m, n)) return CUSOLVER_STATUS_INVALID_VALUE;
    Gpu& gpu = handle->stream->gpu;
    ++gpu["decompositions"];
    handle->stream->queue([=, &gpu] {
        memset(gpu.host(uintptr_t(work), len * sizeof(T)), 0xff, len * sizeof(T));
        Matrix<int>(gpu, info, 1, 1, 1)(0) = routine({gpu, a, m, n, lda}, m, n, {gpu, numbers, numbers ? n : 0, 1, n});
    });
    return CUSOLVER_STATUS_SUCCESS;
}

using H = cusolverDnHandle_t;
constexpr auto LOWER = CUBLAS_FILL_MODE_LOWER;

#define CHOLESKY(P, T, routine)                                                                                         \
    cusolverStatus_t cusolverDn##P##routine##_bufferSize(H h, cublasFillMode_t, int n, T*, int, int* len) {             \
        return size(h, n, n, len);                                                                                      \
    }                                                                                                                   \
    cusolverStatus_t cusolverDn##P##routine(H h, cublasFillMode_t fill, int n, T* a, int lda, T* work, int len, int* info) { \
        return queue<T>(h, routine, fill == LOWER, n, n, a, lda, nullptr, work, len, info);                             \
    }

#define ROUTINES(P, T)                                                                                                  \
    CHOLESKY(P, T, potrf)                                                                                               \
    CHOLESKY(P, T, potri)                                                                                               \
    cusolverStatus_t cusolverDn##P##geqrf_bufferSize(H h, int m, int n, T*, int, int* len) { return size(h, m, n, len); } \
    cusolverStatus_t cusolverDn##P##geqrf(H h, int m, int n, T* a, int lda, T* tau, T* work, int len, int* info) {      \
        return queue<T>(h, geqrf, true, m, n, a, lda, tau, work, len, info);                                            \
    }                                                                                                                   \
    cusolverStatus_t cusolverDn##P##orgqr_bufferSize(H h, int m, int n, int, const T*, int, const T*, int* len) {       \
        return size(h, m, n, len);                                                                                      \
    }                                                                                                                   \
    cusolverStatus_t cusolverDn##P##orgqr(H h, int m, int n, int k, T* a, int lda, const T* tau, T* work, int len, int* info) { \
        return queue<T>(h, orgqr, k == n, m, n, a, lda, tau, work, len, info);                                          \
    }                                                                                                                   \
    cusolverStatus_t cusolverDn##P##syevd_bufferSize(H h, cusolverEigMode_t, cublasFillMode_t, int n, const T*, int, const T*, int* len) { \
        return size(h, n, n, len);                                                                                      \
    }                                                                                                                   \
    cusolverStatus_t cusolverDn##P##syevd(H h, cusolverEigMode_t mode, cublasFillMode_t fill, int n, T* a, int lda, T* values, T* work, int len, int* info) { \
        return queue<T>(h, syevd, mode == CUSOLVER_EIG_MODE_VECTOR && fill == LOWER, n, n, a, lda, values, work, len, info); \
    }
ROUTINES(S, float)
ROUTINES(D, double)
