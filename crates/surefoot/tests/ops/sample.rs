use surefoot::ErrorKind;
use surefoot::ops::{Generator, argmax, argmax_rows, sample_top_k};
use surefoot_kernels::testing::uniform;

use crate::{AWKWARD_LENGTHS, INF};

#[test]
fn the_first_maximum_wins_and_nan_beats_it() {
    for len in AWKWARD_LENGTHS {
        for first in 0..len {
            let mut x = uniform::<f32>(1, len);
            (x[first], x[len - 1]) = (2.0, 2.0);
            assert_eq!(argmax(&x), Ok(first));
            (x[0], x[first], x[len - 1]) = (INF, f32::NAN, f32::NAN);
            assert_eq!(argmax(&x), Ok(first));
        }
        assert_eq!(argmax(&vec![-INF; len]), Ok(0));
    }
    assert_eq!(argmax(&[-1.0, -0.0, 0.0]), Ok(1));
}

#[test]
fn argmax_takes_many_rows_but_no_empty_one() {
    let (x, mut positions) = (uniform::<f32>(1, 2000 * 77), vec![0; 2000]);
    argmax_rows(&mut positions, &x, 77).unwrap();
    for (row, &position) in x.chunks(77).zip(&positions) {
        assert!(row.iter().all(|&x| x <= row[position]));
    }
    for refused in [argmax(&[]).map(drop), argmax_rows(&mut positions, &x, 7)] {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

fn generator_with(words: [u64; 4]) -> Generator {
    Generator::from_state(words.map(u64::to_le_bytes).concat().try_into().unwrap()).unwrap()
}

#[test]
fn the_generator_is_xoshiro256_star_star_seeded_by_splitmix64() {
    let mut generator = generator_with([1, 2, 3, 4]);
    assert_eq!([(); 4].map(|()| generator.next_u64()), [11520, 0, 1509978240, 1215971899390074240]);
    assert_eq!(Generator::new(0).state()[..8], 0xe220_a839_7b1d_cdaf_u64.to_le_bytes());
    assert!(Generator::from_state([0; 32]).is_err());
}

#[test]
fn uniform_draws_avoid_both_ends() {
    // A draw grows with its 64 bits, so the extremes speak for every pattern. The bits are
    // 9 * rotl(5 * word, 7) of the state's second word, which these inverses undo.
    let (ninth, fifth) = (0x8e38_e38e_38e3_8e39, 0xcccc_cccc_cccc_cccd);
    for (bits, draw) in [(0, f64::EPSILON / 2.0), (u64::MAX, 1.0 - f64::EPSILON / 2.0)] {
        let word = bits.wrapping_mul(ninth).rotate_right(7).wrapping_mul(fifth);
        let mut generator = generator_with([1, word, 0, 0]);
        assert_eq!(generator.clone().next_u64(), bits);
        assert_eq!(generator.uniform(), draw);
    }
}

/// Asserts that positions are drawn in proportion to `weights`, within four standard deviations.
#[track_caller]
fn assert_drawn(logits: &[f32], k: usize, temperature: f32, weights: &[f64]) {
    const DRAWS: f64 = 20_000.0;
    let (mut generator, mut counts) = (Generator::new(1), vec![0.0; logits.len()]);
    for _ in 0..DRAWS as usize {
        counts[sample_top_k(logits, k, temperature, &mut generator).unwrap()] += 1.0;
    }
    for (count, weight) in counts.iter().zip(weights) {
        let p = weight / weights.iter().sum::<f64>();
        assert!((count - DRAWS * p).abs() <= 4.0 * (DRAWS * p * (1.0 - p)).sqrt(), "{counts:?}");
    }
}

#[test]
fn samples_follow_the_tempered_softmax_of_the_top_k() {
    let logits = [2.0f32, 1.0, 4.0, 2.0, 0.0].map(f32::ln);
    assert_drawn(&logits, usize::MAX, 1.0, &[2.0, 1.0, 4.0, 2.0, 0.0]);
    assert_drawn(&logits, 5, 0.5, &[4.0, 1.0, 16.0, 4.0, 0.0]);
    assert_drawn(&logits, 2, 1.0, &[2.0, 0.0, 4.0, 2.0, 0.0]);
    assert_drawn(&logits, 0, 1.0, &[0.0, 0.0, 1.0, 0.0, 0.0]);
    assert_drawn(&logits, 5, INF, &[1.0, 1.0, 1.0, 1.0, 0.0]);
    assert_drawn(&[1e30, 0.0, 1e30], 3, 1e-30, &[1.0, 0.0, 1.0]);
    assert_drawn(&[INF, 0.0, INF], 3, 1.0, &[1.0, 0.0, 1.0]);
}

#[test]
fn greedy_and_refused_samples_draw_nothing() {
    let mut generator = Generator::new(1);
    for temperature in [0.0, -1.0] {
        assert_eq!(sample_top_k(&[1.0, 3.0, 3.0], 3, temperature, &mut generator), Ok(1));
    }
    let refusals: [(&[f32], _, _); 4] = [
        (&[], 1.0, "no logits"),
        (&[0.0, f32::NAN], 1.0, "logit 1 is NaN"),
        (&[-INF, -INF], 1.0, "minus infinity"),
        (&[0.0], f32::NAN, "temperature"),
    ];
    for (logits, temperature, cause) in refusals {
        let error = sample_top_k(logits, 2, temperature, &mut generator).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(generator, Generator::new(1));
}
