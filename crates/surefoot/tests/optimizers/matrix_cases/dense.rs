//! Textbook linear algebra in `f64`, with no code in common with the library.

/// A list of rows.
pub type Matrix = Vec<Vec<f64>>;

pub fn matrix(rows: usize, columns: usize, entry: impl Fn(usize, usize) -> f64) -> Matrix {
    (0..rows).map(|i| (0..columns).map(|j| entry(i, j)).collect()).collect()
}

pub fn identity(n: usize) -> Matrix {
    matrix(n, n, |i, j| f64::from(i == j))
}

pub fn transpose(a: &Matrix) -> Matrix {
    matrix(a[0].len(), a.len(), |i, j| a[j][i])
}

pub fn dot(x: &[f64], y: &[f64]) -> f64 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

pub fn norm(x: &[f64]) -> f64 {
    dot(x, x).sqrt()
}

pub fn product(a: &Matrix, b: &Matrix) -> Matrix {
    matrix(a.len(), b[0].len(), |i, j| (0..b.len()).map(|k| a[i][k] * b[k][j]).sum())
}

/// `p * a + q * b`.
pub fn mix(p: f64, a: &Matrix, q: f64, b: &Matrix) -> Matrix {
    matrix(a.len(), a[0].len(), |i, j| p * a[i][j] + q * b[i][j])
}

/// A tensor with one row for each position of an axis.
pub fn unfold(x: &[f64], shape: &[usize], axis: usize) -> Matrix {
    let (side, after): (usize, usize) = (shape[axis], shape[axis + 1..].iter().product());
    matrix(side, x.len() / side, |i, j| x[(j / after * side + i) * after + j % after])
}

/// A tensor, multiplied along each axis by a matrix.
pub fn along_axes(x: &[f64], shape: &[usize], factors: &[Matrix]) -> Vec<f64> {
    factors.iter().enumerate().fold(x.to_vec(), |x, (axis, factor)| {
        let (side, after): (usize, usize) = (shape[axis], shape[axis + 1..].iter().product());
        let y = product(factor, &unfold(&x, shape, axis));
        (0..x.len())
            .map(|at| y[at / after % side][at / after / side * after + at % after])
            .collect()
    })
}

pub fn gram(x: &[f64], shape: &[usize], axis: usize) -> Matrix {
    let rows = unfold(x, shape, axis);
    product(&rows, &transpose(&rows))
}

/// Gram-Schmidt, with each projection done twice.
pub fn orthonormal_rows(mut a: Matrix) -> Matrix {
    for i in 0..a.len() {
        for j in (0..i).chain(0..i) {
            let overlap = dot(&a[i], &a[j]);
            a[i] = a[i].iter().zip(&a[j]).map(|(x, y)| x - overlap * y).collect();
        }
        let length = norm(&a[i]);
        a[i].iter_mut().for_each(|x| *x /= length);
    }
    a
}

/// Jacobi's method: the eigenvalues of a symmetric matrix, and its eigenvectors as rows.
pub fn eigen(a: &Matrix) -> (Vec<f64>, Matrix) {
    let (n, mut a, mut vectors) = (a.len(), a.clone(), identity(a.len()));
    for (p, q) in (0..12).flat_map(|_| (0..n).flat_map(|p| (0..p).map(move |q| (p, q)))) {
        let angle = 0.5 * (2.0 * a[p][q] / (a[p][p] - a[q][q])).atan();
        let (sin, cos) = if angle.is_nan() { (0.0, 1.0) } else { angle.sin_cos() };
        let mut turn = identity(n);
        (turn[p][p], turn[p][q], turn[q][p], turn[q][q]) = (cos, sin, -sin, cos);
        a = product(&product(&turn, &a), &transpose(&turn));
        vectors = product(&turn, &vectors);
    }
    ((0..n).map(|i| a[i][i]).collect(), vectors)
}

/// The inverse of an upper triangle, by back substitution.
pub fn invert_upper(a: &Matrix) -> Matrix {
    let mut inverse = identity(a.len());
    for i in (0..a.len()).rev() {
        let known = |j: usize| (i + 1..a.len()).map(|k| a[i][k] * inverse[k][j]).sum::<f64>();
        inverse[i] = (0..a.len()).map(|j| (inverse[i][j] - known(j)) / a[i][i]).collect();
    }
    inverse
}
