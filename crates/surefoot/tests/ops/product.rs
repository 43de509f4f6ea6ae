use surefoot::ErrorKind::InvalidInput;
use surefoot::ops::{dot, matvec, vecmat};
use surefoot_kernels::testing::uniform;

use crate::{AWKWARD_LENGTHS, assert_refused, output, within};

/// Rows, columns and stride.
fn shapes() -> impl Iterator<Item = (usize, usize, usize)> {
    let small = AWKWARD_LENGTHS.into_iter().flat_map(|n| [(n, 19, 19), (6, n, n + 3)]);
    small.chain([(37, 9001, 9001), (1001, 300, 301)])
}

/// NaN lies between the rows, and nothing after the last.
fn matrix(rows: usize, columns: usize, stride: usize) -> Vec<f32> {
    let mut w = uniform(1, (rows - 1) * stride + columns);
    w.chunks_mut(stride).for_each(|row| row[columns..].fill(f32::NAN));
    w
}

/// The sum of the products, and of their magnitudes.
fn sums(pairs: impl Iterator<Item = (f32, f32)>) -> (f64, f64) {
    let products = pairs.map(|(a, b)| f64::from(a) * f64::from(b));
    products.fold((0.0, 0.0), |(sum, size), product| (sum + product, size + product.abs()))
}

#[test]
fn dot_meets_its_bound_at_any_length() {
    for len in AWKWARD_LENGTHS.into_iter().chain([4097, 2_000_003]) {
        // Equal terms round the same way each time, which is the worst case for a running sum.
        for (a, b) in [(uniform(1, len), uniform(2, len)), (vec![0.1; len], vec![1.0; len])] {
            let (exact, size) = sums(a.iter().copied().zip(b.iter().copied()));
            assert!(within(dot(&a, &b).unwrap(), exact, 258.0 * size), "{len}");
        }
    }
}

#[test]
fn matvec_is_a_dot_for_each_row() {
    for (rows, columns, stride) in shapes() {
        let (w, x, bias) = (matrix(rows, columns, stride), uniform(2, columns), uniform(3, rows));
        let dots: Vec<_> = w.chunks(stride).map(|row| dot(&row[..columns], &x).unwrap()).collect();
        assert_eq!(output(rows, |out| matvec(out, &w, stride, &x, None)), dots);
        let biased: Vec<f32> = dots.iter().zip(&bias).map(|(dot, bias)| dot + bias).collect();
        assert_eq!(output(rows, |out| matvec(out, &w, stride, &x, Some(&bias))), biased);
    }
}

#[test]
fn vecmat_is_one_fused_chain_for_each_column() {
    for (rows, columns, stride) in shapes() {
        let (w, x, bias) = (matrix(rows, columns, stride), uniform(2, rows), uniform(3, columns));
        for bias in [None, Some(&bias[..])] {
            let y = output(columns, |out| vecmat(out, &x, &w, stride, bias));
            for (column, y) in y.into_iter().enumerate() {
                let start = bias.map_or(0.0, |bias| bias[column]);
                let pairs = || x.iter().copied().zip(w[column..].iter().copied().step_by(stride));
                assert_eq!(y, pairs().fold(start, |sum, (x, w)| x.mul_add(w, sum)));
                let (exact, size) = sums(pairs().chain([(start, 1.0)]));
                assert!(within(y, exact, rows as f64 * size));
            }
        }
    }
}

#[test]
fn two_threads_may_call_vecmat_at_once() {
    let (w, bias) = (uniform(1, 300 * 1000), uniform(2, 1000));
    let product = |x: &[f32]| output(1000, |out| vecmat(out, x, &w, 1000, Some(&bias)));
    let cases = [3, 4].map(|seed| uniform(seed, 300)).map(|x| (product(&x), x));
    std::thread::scope(|scope| {
        for (expected, x) in &cases {
            scope.spawn(|| (0..50).for_each(|_| assert_eq!(product(x), *expected)));
        }
    });
}

#[test]
fn an_empty_sum_is_the_bias() {
    assert_eq!(dot(&[], &[]), Ok(0.0));
    assert_eq!(output(2, |out| matvec(out, &[], 0, &[], Some(&[1.0, 2.0]))), [1.0, 2.0]);
    assert_eq!(output(2, |out| vecmat(out, &[], &[], 2, None)), [0.0, 0.0]);
    matvec(&mut [], &[], 2, &[1.0, 2.0], None).unwrap();
    vecmat(&mut [], &[1.0, 2.0], &[], 0, None).unwrap();
}

#[test]
fn bad_shapes_are_refused() {
    let (w, x) = ([1.0; 7], [1.0; 3]);
    assert_eq!(dot(&w, &x).unwrap_err().to_string(), "dot: b has 3 elements, expected 7");
    for (len, stride) in [(5, 3), (7, 3), (6, 4), (6, usize::MAX)] {
        let w = &w[..len];
        assert_refused(2, InvalidInput, "2 rows of 3", |out| matvec(out, w, stride, &x, None));
        assert_refused(3, InvalidInput, "2 rows of 3", |out| vecmat(out, &x[..2], w, stride, None));
    }
    assert_refused(2, InvalidInput, "stride is 2", |out| matvec(out, &w[..5], 2, &x, None));
    assert_refused(2, InvalidInput, "bias has 3", |out| matvec(out, &w[..6], 3, &x, Some(&x)));
    assert_refused(2, InvalidInput, "bias has 3", |out| vecmat(out, &x, &w[..6], 2, Some(&x)));
}
