use surefoot::ErrorKind::{InvalidInput, InvalidOption, Numerical, OutOfMemory};
use surefoot::linalg::{Workspace, block_inverse, block_solve};
use surefoot_kernels::linalg::{BlockStatus, block_inverse_with_status};
use surefoot_kernels::testing::{fingerprint, same_on_every_path, uniform};
use surefoot_kernels::vector::Real;

use crate::dense::{Dense, assert_refused};

fn join<T: Real>(blocks: &[Dense]) -> Vec<T> {
    blocks.iter().flat_map(|block| block.cast::<T>().data).collect()
}

fn nth<T: Real>(data: &[T], index: usize, rows: usize, cols: usize) -> Dense {
    Dense::from_fn(rows, cols, |row, col| data[(index * rows + row) * cols + col].to_double())
}

/// Inverts and solves `count` blocks of varied condition and scale.
fn check<T: Real>(n: usize, count: usize, conditions: [f64; 3], workspace: &mut Workspace<T>) {
    let block = |index: usize| {
        let scale = [1.0, 1e-8, 1e19, 3.0][index % 4];
        Dense::with_condition(index as u64, n, conditions[index % 3]).times(scale)
    };
    let blocks = join::<T>(&(0..count).map(block).collect::<Vec<_>>());
    let vector = uniform::<T>(1, count * n);
    let (mut inverses, mut solutions) = (blocks.clone(), vector.clone());
    block_inverse(&mut inverses, &blocks, n, 0.0, workspace).unwrap();
    block_solve(&mut solutions, &blocks, &vector, n, 0.0, workspace).unwrap();
    for index in 0..count {
        let what = format!("block {index} of {count}, n = {n}, {}", T::DTYPE);
        let bound = 4.0 * T::LIMITS.epsilon * (conditions[index % 3] + (n as f64).sqrt());
        let (a, inverse) = (nth(&blocks, index, n, n), nth(&inverses, index, n, n));
        assert_eq!(inverse, inverse.t(), "{what}");
        (&a * &inverse).assert_near(&Dense::identity(n), bound, &what);
        (&a * &nth(&solutions, index, n, 1)).assert_near(&nth(&vector, index, n, 1), bound, &what);
    }
}

#[test]
fn a_block_times_its_inverse_is_the_identity() {
    // Shared by every case, so what one call leaves behind must not reach the next.
    let (mut single, mut double) = (Workspace::<f32>::new(), Workspace::<f64>::new());
    let small = (1..=70).map(|n| (n, [3, 5, 7, 9, 19][n % 5]));
    for (n, count) in small.chain([(1, 1), (8, 1100), (64, 35), (128, 5), (255, 3), (333, 3)]) {
        check(n, count, [1e4, 2.0, 100.0], &mut single);
        check(n, count, [1e12, 2.0, 1e6], &mut double);
    }
    check(768, 1, [1e4; 3], &mut single);
    check(1030, 1, [100.0; 3], &mut single);
}

#[test]
fn damping_is_added_to_the_diagonal() {
    for n in [5, 70] {
        let (ones, mut workspace) = (Dense::from_fn(n, n, |_, _| 1.0), Workspace::new());
        let damped = ones.map(|i, j, value| if i == j { value + 0.5 } else { value });
        let (mut inverse, mut x, b) = (ones.clone(), Dense::sevens(n, 1), Dense::random(2, n, 1));
        block_inverse(&mut inverse.data, &ones.data, n, 0.5, &mut workspace).unwrap();
        block_solve(&mut x.data, &ones.data, &b.data, n, 0.5, &mut workspace).unwrap();
        (&damped * &inverse).assert_near(&Dense::identity(n), 1e-12, "inverse");
        (&damped * &x).assert_near(&b, 1e-12, "solve");
    }
}

fn check_faults<T: Real>(n: usize) {
    use BlockStatus::{Done, NotFinite, NotPositiveDefinite, NotSymmetric};
    let (good, last) = (Dense::with_condition(3, n, 10.0), n - 1);
    let slightly_skew = good.with(0, last, good.at(0, last) + 1e-6);
    let mut cases = vec![
        (good.clone(), Done),
        (good.map(|_, _, _| 1.0), NotPositiveDefinite),
        (good.times(0.0), NotPositiveDefinite),
        (good.times(-1.0), NotPositiveDefinite),
        (good.with(0, last, 2.0).with(last, 0, 2.0), NotPositiveDefinite),
        (good.times(T::LIMITS.min_normal / 64.0), NotPositiveDefinite),
        (slightly_skew, Done),
        (good.with(0, last, good.at(0, last) + 0.01), NotSymmetric),
        (good.with(0, last, f64::NAN), NotFinite),
        (good.with(last, 0, f64::INFINITY), NotFinite),
        (good.with(last, last, f64::INFINITY), NotFinite),
        (good.clone(), Done),
    ];
    // Short of full rank by one, where rounding often leaves every pivot positive.
    let thin = (0..20).map(|seed| Dense::random(seed, n, last));
    cases.extend(thin.map(|x| (&x * &x.t(), NotPositiveDefinite)));
    let (blocks, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let (blocks, mut workspace) = (join::<T>(&blocks), Workspace::new());

    let mut alone = Dense::<T>::sevens(n, n);
    block_inverse(&mut alone.data, &blocks[..n * n], n, 0.0, &mut workspace).unwrap();
    let (mut out, mut statuses) = (Dense::<T>::sevens(32 * n, n).data, [Done; 32]);
    let report = |index, status| statuses[index] = status;
    block_inverse_with_status(&mut out, &blocks, n, 0.0, &mut workspace, report).unwrap();
    assert_eq!(statuses[..], expected, "n = {n}, {}", T::DTYPE);
    for (out, status) in out.chunks(n * n).zip(statuses) {
        assert_eq!(out, if status == Done { alone.clone() } else { Dense::sevens(n, n) }.data);
    }

    let cause = "block 1 is singular or not positive definite (the first of 29 bad blocks)";
    assert_refused(block_inverse(&mut out, &blocks, n, 0.0, &mut workspace), Numerical, cause);
    let (blocks, vector) = (&blocks[6 * n * n..8 * n * n], uniform(4, 2 * n));
    let result = block_solve(&mut out[..2 * n], blocks, &vector, n, 0.0, &mut workspace);
    assert_refused(result, Numerical, "block 1 is not symmetric");
}

#[test]
fn bad_blocks_are_named_and_spare_their_neighbours() {
    for n in [2, 8, 33, 64, 65, 130] {
        check_faults::<f32>(n);
        check_faults::<f64>(n);
    }
}

#[test]
fn bad_sizes_and_options_are_refused() {
    let (blocks, mut out, mut workspace) = ([1.0f32, 0.0, 0.0, 1.0], [7.0; 4], Workspace::new());
    let mut invert = |len, blocks, n, damping| {
        block_inverse(&mut out[..len], blocks, n, damping, &mut workspace)
    };
    assert_refused(invert(0, &[], 2, 0.0), InvalidInput, "no blocks");
    assert_refused(invert(4, &blocks, 0, 0.0), InvalidInput, "at least 1");
    assert_refused(invert(4, &blocks, usize::MAX, 0.0), InvalidInput, "overflows");
    assert_refused(invert(4, &blocks, 3, 0.0), InvalidInput, "not whole 3 x 3 blocks");
    assert_refused(invert(3, &blocks, 2, 0.0), InvalidInput, "4 elements, not 3");
    for damping in [-1.0, f64::NAN, 1e39] {
        assert_refused(invert(4, &blocks, 2, damping), InvalidOption, "damping");
    }
    let mut solve =
        |blocks, vector| block_solve(&mut out[..2], blocks, vector, 2, 0.0, &mut workspace);
    assert_refused(solve(&blocks, &[1.0; 3]), InvalidInput, "3 elements");
    assert_refused(solve(&blocks, &[1.0, f32::NAN]), Numerical, "not finite at block 0");
    assert_refused(solve(&[1e-30, 0.0, 0.0, 1e-30], &[1e30; 2]), Numerical, "block 0");
    assert_eq!(out, [7.0; 4]);
    assert_refused(workspace.reserve_blocks(2, usize::MAX), OutOfMemory, "workspace");
}

fn hash<T: Real>(n: usize, count: u64) -> u64 {
    let blocks: Vec<_> = (0..count).map(|seed| Dense::with_condition(seed, n, 100.0)).collect();
    let (vector, blocks) = (uniform::<T>(5, blocks.len() * n), join::<T>(&blocks));
    same_on_every_path("blocks", || {
        let (mut inverses, mut solutions) = (blocks.clone(), vector.clone());
        let mut workspace = Workspace::new();
        block_inverse(&mut inverses, &blocks, n, 1e-3, &mut workspace).unwrap();
        block_solve(&mut solutions, &blocks, &vector, n, 1e-3, &mut workspace).unwrap();
        fingerprint(&[inverses, solutions].concat())
    })
}

#[test]
fn many_and_large_blocks_have_the_same_bits_on_every_path() {
    for (n, count) in [(9, 1001), (40, 50), (100, 9), (270, 2)] {
        hash::<f32>(n, count);
        hash::<f64>(n, count);
    }
}

#[test]
fn golden_blocks() {
    assert_eq!(
        [hash::<f32>(5, 11), hash::<f64>(6, 3), hash::<f32>(65, 1)],
        [0x49a2_fc5a_0dca_563a, 0xf7c0_116f_67c9_a429, 0x2368_8138_e966_52de]
    );
}
