//! The same bits on every instruction set, thread count and platform.

use surefoot::ops::{self, Generator};
use surefoot_kernels::testing::{fingerprint, same_on_every_path, uniform};

use crate::activation::ACTIVATIONS;
use crate::{AWKWARD_LENGTHS, output};

/// A hash of each operation's result on a `rows` x `width` matrix.
fn fingerprints(rows: usize, width: usize) -> Vec<(&'static str, u64)> {
    let x: Vec<f32> = uniform::<f32>(1, rows * width).iter().map(|x| 100.0 * x * x * x).collect();
    let (a, b, c) = (uniform(2, width), uniform(3, width), uniform(4, rows));
    let len = x.len();
    same_on_every_path(&format!("{rows} x {width}"), || {
        let mut generator = Generator::new(5);
        let mut sample = |row| ops::sample_top_k(row, 9, 50.0, &mut generator).unwrap() as f32;
        let others = [
            ("rms_norm", output(len, |out| ops::rms_norm(out, &x, &a, 1e-5))),
            ("layer_norm", output(len, |out| ops::layer_norm(out, &x, &a, &b, 1e-5))),
            ("softmax", output(len, |out| ops::softmax(out, &x, width))),
            ("dot", vec![ops::dot(&x[1..], &x[..len - 1]).unwrap()]),
            ("matvec", output(rows, |out| ops::matvec(out, &x, width, &a, Some(&c)))),
            ("vecmat", output(width, |out| ops::vecmat(out, &c, &x, width, Some(&a)))),
            ("argmax", x.chunks(width).map(|row| ops::argmax(row).unwrap() as f32).collect()),
            ("sample_top_k", x.chunks(width).map(&mut sample).collect()),
        ];
        let activations = ACTIVATIONS.map(|(name, op)| (name, output(len, |out| op(out, &x))));
        activations.into_iter().chain(others).map(|(name, y)| (name, fingerprint(&y))).collect()
    })
}

#[test]
fn paths_agree_at_awkward_and_threaded_sizes() {
    for width in AWKWARD_LENGTHS {
        fingerprints(5, width);
    }
    fingerprints(39, 5003);
}

#[test]
fn golden_hashes() {
    let expected = [
        ("exp", 0x6d10_356d_61e4_69a8),
        ("gelu", 0xb68a_43ab_a4cc_7056),
        ("elu", 0x84a7_53b6_61fc_65ea),
        ("softplus", 0xebd4_6764_6b19_48c2),
        ("softcap", 0x32cf_f0fa_2b8b_1cf3),
        ("rms_norm", 0xe7ca_2fa8_867a_141c),
        ("layer_norm", 0x6da3_2df4_321c_3944),
        ("softmax", 0x9b32_f207_83df_3dcb),
        ("dot", 0x4943_6ec6_cb56_b483),
        ("matvec", 0x9af1_d80c_1fe0_690e),
        ("vecmat", 0xd3e5_e566_d28c_cabd),
        ("argmax", 0x1f2a_1b43_ba3c_b2c3),
        ("sample_top_k", 0x8b77_cac5_7943_de42),
    ];
    assert_eq!(fingerprints(6, 37), expected);
}
