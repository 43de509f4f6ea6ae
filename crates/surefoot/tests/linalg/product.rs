use surefoot::ErrorKind;
use surefoot::linalg::{MatMut, MatRef, matmul, symmetric_matmul};
use surefoot_kernels::pool;
use surefoot_kernels::testing::{fingerprint, same_on_every_path, uniform};
use surefoot_kernels::vector::Real;

/// A matrix inside a wider buffer, stored by rows or by columns.
#[derive(Clone)]
struct Stored<T> {
    data: Vec<T>,
    outer: usize,
    inner: usize,
    transposed: bool,
}

const GAP: usize = 3;

impl<T: Real> Stored<T> {
    fn random(seed: u64, rows: usize, cols: usize, transposed: bool) -> Self {
        let (outer, inner) = if transposed { (cols, rows) } else { (rows, cols) };
        Self { data: uniform(seed, outer * (inner + GAP)), outer, inner, transposed }
    }

    fn index(&self, row: usize, col: usize) -> usize {
        let (outer, inner) = if self.transposed { (col, row) } else { (row, col) };
        outer * (self.inner + GAP) + inner
    }

    fn view(&self) -> MatRef<'_, T> {
        let view = MatRef::with_row_stride(&self.data, self.outer, self.inner, self.inner + GAP);
        if self.transposed { view.unwrap().t() } else { view.unwrap() }
    }

    fn view_mut(&mut self) -> MatMut<'_, T> {
        let stride = self.inner + GAP;
        let view = MatMut::with_row_stride(&mut self.data, self.outer, self.inner, stride);
        if self.transposed { view.unwrap().t() } else { view.unwrap() }
    }
}

/// Checks one product against the naive loop, gaps included. The bits of `layout` transpose A, B
/// and C.
fn check<T: Real>(fma: fn(T, T, T) -> T, [m, k, n]: [usize; 3], layout: u8, symmetric: bool) {
    let a = Stored::<T>::random(1, m, k, layout & 1 != 0);
    let b = Stored::<T>::random(2, k, n, layout & 2 != 0);
    for (alpha, beta) in [(1.0, 0.0), (-0.3, 0.7)] {
        let (alpha, beta) = (T::from_double(alpha), T::from_double(beta));
        let mut before = Stored::<T>::random(3, m, n, layout & 4 != 0);
        let mut expected = before.clone();
        for (row, col) in (0..m).flat_map(|row| (0..n).map(move |col| (row, col))) {
            let (i, j) = if symmetric { (row.max(col), row.min(col)) } else { (row, col) };
            let term = |sum, step| fma(a.data[a.index(i, step)], b.data[b.index(step, j)], sum);
            let (sum, old) = ((0..k).fold(T::default(), term), before.data[before.index(i, j)]);
            let place = before.index(row, col);
            let fresh = beta == T::default();
            expected.data[place] = if fresh { alpha * sum } else { fma(alpha, sum, beta * old) };
            if fresh || (i, j) != (row, col) {
                before.data[place] = T::from_double(f64::NAN);
            }
        }
        let what = format!("{m} x {k} x {n}, layout {layout}, beta {beta}");
        let result = same_on_every_path(&what, || {
            let mut c = before.clone();
            let product = if symmetric { symmetric_matmul } else { matmul };
            product(c.view_mut(), alpha, a.view(), b.view(), beta).unwrap();
            fingerprint(&c.data)
        });
        assert_eq!(result, fingerprint(&expected.data), "{what}");
    }
}

#[test]
fn small_products_equal_the_naive_loop_in_every_layout() {
    let empty = [[0, 3, 4], [3, 0, 4], [3, 4, 0]];
    let ragged =
        [[1, 1, 1], [1, 40, 64], [64, 9, 1], [6, 8, 16], [9, 7, 24], [13, 17, 41], [55, 33, 70]];
    for shape in empty.into_iter().chain(ragged).chain([[7, 800, 19]]) {
        for layout in 0..8 {
            check(f32::mul_add, shape, layout, false);
            check(f64::mul_add, shape, layout, false);
        }
    }
}

#[test]
fn a_single_row_or_column_equals_the_naive_loop() {
    for (k, n) in [(0, 40), (5, 32), (16, 33), (53, 111), (600, 2100)] {
        for layout in if n > 1000 { 0..4 } else { 0..8 } {
            check(f32::mul_add, [1, k, n], layout, false);
            check(f32::mul_add, [n, k, 1], layout, false);
            check(f64::mul_add, [1, k.min(53), n], layout, false);
        }
    }
}

#[test]
fn products_of_many_blocks_equal_the_naive_loop() {
    check(f32::mul_add, [101, 401, 277], 1, false);
    check(f32::mul_add, [790, 390, 21], 2, false);
    check(f32::mul_add, [5, 40, 2000], 0, false);
    check(f32::mul_add, [2, 50, 1024], 0, false);
    check(f64::mul_add, [70, 400, 160], 3, false);
}

#[test]
fn symmetric_products_mirror_the_lower_triangle() {
    for (n, k) in [(0, 2), (1, 1), (5, 0), (17, 3), (33, 400), (70, 20)] {
        for layout in 0..8 {
            check(f32::mul_add, [n, k, n], layout, true);
            check(f64::mul_add, [n, k, n], layout, true);
        }
    }
    check(f32::mul_add, [170, 390, 170], 2, true);
    check(f32::mul_add, [801, 9, 801], 1, true);
}

#[test]
fn parallel_products_nest_in_parallel_tasks() {
    let n = 170;
    let data = uniform::<f32>(4, n * n);
    let x = MatRef::new(&data, n, n).unwrap();
    let square = |c: &mut [f32]| matmul(MatMut::new(c, n, n).unwrap(), 1.0, x, x, 0.0).unwrap();
    let (mut alone, mut nested) = (vec![0.0; n * n], vec![0.0; 9 * n * n]);
    square(&mut alone);
    pool::for_each(nested.chunks_mut(n * n), square);
    assert!(nested.chunks(n * n).all(|result| result == alone));
}

#[test]
fn blocks_and_splits_address_the_right_elements() {
    let data: Vec<f32> = (0..12u8).map(f32::from).collect();
    let block = MatRef::new(&data, 3, 4).unwrap().block(1..3, 2..4).unwrap();
    let identity = MatRef::new(&[1.0, 0.0, 0.0, 1.0], 2, 2).unwrap();
    let mut out = [-1.0; 12];
    let (_, bottom) = MatMut::new(&mut out, 3, 4).unwrap().split_at_row(1).unwrap();
    let (left, right) = bottom.split_at_col(2).unwrap();
    matmul(left, 1.0, block, identity, 0.0).unwrap();
    matmul(right, 1.0, block.t(), identity, 0.0).unwrap();
    assert_eq!(out, [-1.0, -1.0, -1.0, -1.0, 6.0, 7.0, 6.0, 10.0, 10.0, 11.0, 7.0, 11.0]);
}

#[test]
fn shapes_that_do_not_fit_are_errors() {
    let (data, mut out) = ([0.0f32; 6], [1.0f32; 6]);
    let x = MatRef::new(&data, 2, 3).unwrap();
    let square = x.block(0..2, 0..2).unwrap();
    let mut c = MatMut::new(&mut out, 2, 3).unwrap();
    let errors = [
        MatRef::new(&data, 2, 2).err(),
        MatRef::new(&data, usize::MAX, 2).err(),
        MatRef::with_row_stride(&data, 2, 3, 2).err(),
        MatRef::with_row_stride(&data, 2, 3, 4).err(),
        MatRef::with_row_stride(&data, 3, 1, usize::MAX).err(),
        x.block(0..3, 0..1).err(),
        c.reborrow().split_at_col(4).err(),
        matmul(c.reborrow(), 1.0, x, x, 0.0).err(),
        matmul(c.reborrow(), 1.0, x, x.t(), 0.0).err(),
        symmetric_matmul(c, 1.0, square, x, 0.0).err(),
    ];
    for (case, error) in errors.into_iter().enumerate() {
        assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::InvalidInput), "case {case}");
    }
    assert_eq!(out, [1.0; 6]);
}

#[test]
fn golden_products() {
    for layout in [0, 3] {
        check(f32::mul_add, [13, 9, 37], layout, false);
        check(f64::mul_add, [19, 5, 19], layout, true);
    }
}
