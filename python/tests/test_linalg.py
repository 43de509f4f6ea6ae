"""`surefoot.linalg` against NumPy. Hard matrices are tested in Rust."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from surefoot import linalg


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    assert_allclose(actual, expected, rtol=0, atol=100 * np.finfo(dtype).eps * abs(expected).max())


def test_matmul_in_any_layout(dtype):
    a, b = normal(dtype, 13, 29), normal(dtype, 29, 17)
    product = linalg.matmul(a, b)
    assert_close(product, a.astype(float) @ b, dtype)
    for form in (np.asfortranarray, lambda it: np.repeat(it, 2, axis=1)[:, ::2]):
        assert_array_equal(linalg.matmul(form(a), b), product)
        assert_array_equal(linalg.matmul(a, form(b)), product)


def test_matmul_of_nothing_and_of_mixed_dtypes():
    assert_array_equal(linalg.matmul(np.ones((2, 0)), np.ones((0, 3))), np.zeros((2, 3)))
    assert_array_equal(linalg.matmul([[2]], np.ones((1, 1), np.float32)), [[2.0]], strict=True)


def test_symmetric_matmul_mirrors_the_lower_triangle(dtype):
    a, b = normal(dtype, 13, 29), normal(dtype, 29, 13)
    lower = np.tril(linalg.matmul(a, b))
    assert_array_equal(linalg.symmetric_matmul(a, b), lower + np.tril(lower, -1).T, strict=True)


@pytest.mark.parametrize("shape", [(30,), (30, 4)])
def test_triangular_solves_read_one_triangle_and_spare_b(shape, dtype):
    a, b = normal(dtype, 30, 30) + 10 * np.eye(30, dtype=dtype), normal(dtype, *shape)
    for solve, triangle in [(linalg.solve_lower, np.tril), (linalg.solve_upper, np.triu)]:
        for form in (np.ascontiguousarray, np.asfortranarray):
            assert_close(solve(form(a), form(b)), np.linalg.solve(triangle(a), b), dtype)
    assert_array_equal(b, normal(dtype, *shape))


def test_cholesky_and_inverse_root(dtype):
    factor = normal(dtype, 12, 40)
    values, vectors = np.linalg.eigh((a := factor @ factor.T).astype(float))
    assert_close(linalg.cholesky(a), np.linalg.cholesky(a.astype(float)), dtype)
    root = vectors * (values + 0.1 * values[-1]) ** -0.25 @ vectors.T
    assert_close(linalg.inverse_root(a, 4, ridge=0.1), root, dtype)


@pytest.mark.parametrize("shape", [(20, 7), (7, 20)])
def test_qr(shape, dtype):
    q, r = linalg.qr(a := normal(dtype, *shape))
    expected_q, expected_r = np.linalg.qr(a.astype(float))
    signs = np.sign(np.diag(expected_r))
    assert_close(q, expected_q * signs, dtype)
    assert_close(r, expected_r * signs[:, None], dtype)


def test_eigh(dtype):
    a = normal(dtype, 12, 12)
    values, vectors = linalg.eigh(a := a + a.T)
    assert_close(values, np.linalg.eigvalsh(a.astype(float)), dtype)
    assert_close(vectors * values @ vectors.T, a, dtype)


@pytest.mark.parametrize("shape", [(20, 7), (7, 20)])
def test_orthogonalize(shape, dtype):
    a = normal(dtype, *shape)
    u, values, vt = np.linalg.svd(a.astype(float), full_matrices=False)
    assert_close(linalg.orthogonalize(a, 12, polar_express=True), u @ vt, dtype)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert_allclose(linalg.orthogonalize(a), u * values @ vt, atol=1e-4)


def test_block_inverse_and_solve(dtype):
    factors = normal(dtype, 5, 4, 9)
    blocks = factors @ factors.transpose(0, 2, 1)
    assert_close(linalg.block_inverse(blocks, 0.5), np.linalg.inv(blocks + np.eye(4) / 2), dtype)
    vectors = normal(dtype, 5, 4)
    solutions = np.linalg.solve(blocks + np.eye(4) / 2, vectors[..., None])[..., 0]
    assert_close(linalg.block_solve(blocks, vectors, 0.5), solutions, dtype)
    blocks[3] *= -1
    with pytest.raises(np.linalg.LinAlgError, match="block 3"):
        linalg.block_inverse(blocks)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.matmul(np.ones((2, 3)), np.ones((2, 3))), ValueError, "shapes"),
        (lambda: linalg.symmetric_matmul([[1]], [[1, 2]]), ValueError, "symmetric"),
        (lambda: linalg.solve_lower(np.eye(2), [1, 2, 3]), ValueError, "right-hand side"),
        (lambda: linalg.solve_upper([[0]], [1]), np.linalg.LinAlgError, "diagonal"),
        (lambda: linalg.cholesky([[-1]]), np.linalg.LinAlgError, "positive definite"),
        (lambda: linalg.inverse_root([[1]], 0), ValueError, "at least 1"),
        (lambda: linalg.inverse_root(np.ones((2, 2)), 2), np.linalg.LinAlgError, "singular"),
        (lambda: linalg.block_solve(np.ones((1, 2, 2)), [[1], [2]]), ValueError, "shape"),
        (lambda: linalg.qr([1.0]), ValueError, "2-dimensional"),
        (lambda: linalg.qr([[1j]]), TypeError, "real numbers"),
        (lambda: linalg.qr([[np.nan]]), np.linalg.LinAlgError, "finite"),
        (lambda: linalg.eigh(np.ones((2, 3))), ValueError, "square"),
        (lambda: linalg.eigh([[1, 5], [0, 1]]), np.linalg.LinAlgError, "symmetric"),
        (lambda: linalg.block_inverse(np.ones((1, 8, 2))), ValueError, "square"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
