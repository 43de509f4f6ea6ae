//! Single operations of the CUDA device, against the CPU's.

use std::sync::Arc;

use surefoot::{Dtype, Element, Optimizer, Sgd, bf16, f16};
use surefoot_kernels::codec::Codec;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::{Device, ProductForm};
use surefoot_kernels::noise::Key;
use surefoot_kernels::order::{CHUNK, LANES};
use surefoot_kernels::program::{Array, Operand, Program, Runner, View};
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::testing::uniform;
use surefoot_kernels::vector::Real;
use surefoot_kernels::vectors::Space;

use crate::stand_in::emulated;
use crate::{download, same_on_every_device, upload};

/// Runs one program on buffers, and returns its outputs.
fn run<const N: usize>(
    buffers: [&mut Buffer; N],
    record: impl FnOnce(&mut Program, [View; N]),
) -> Vec<f64> {
    let tensors = buffers.map(Buffer::tensor_mut);
    Runner::default().run_once(tensors, |program, views| record(program, views.clone())).unwrap()
}

fn bytes<T: Element>(buffer: &Buffer) -> Vec<u8> {
    bytemuck::cast_slice(&download::<T>(buffer)).to_vec()
}

#[test]
fn conversions_and_noise_match() {
    fn check<H: Element>() {
        let halves: Vec<H> = (0..=u16::MAX).map(bytemuck::cast).collect();
        let singles: Vec<f32> = (0..=u32::from(u16::MAX))
            .map(|index| f32::from_bits(index.wrapping_mul(0x0001_0fff)))
            .collect();
        same_on_every_device(H::DTYPE, |device| {
            let (mut halves, mut singles) =
                (upload(device, &[1 << 16], &halves), upload(device, &[1 << 16], &singles));
            let [mut wide, mut nearest, mut random, mut noise] =
                [Dtype::F32, H::DTYPE, H::DTYPE, Dtype::F64]
                    .map(|dtype| Buffer::zeros(device, dtype, &[1 << 16]).unwrap());
            run(
                [&mut halves, &mut singles, &mut wide, &mut nearest, &mut random, &mut noise],
                |program, [halves, singles, wide, nearest, random, noise]| {
                    program.copy(wide, halves);
                    program.copy(nearest, &singles);
                    let (codec, key) =
                        (Codec::for_dtype(H::DTYPE, Codec::Stochastic), Key(1).with(2));
                    program.copy(Operand::Array(Array { codec, key, ..random.into() }), singles);
                    program.copy(noise.reshape(&[256, 256]).t(), Operand::Noise(Key(3).with(4)));
                },
            );
            [bytes::<f32>(&wide), bytes::<H>(&nearest), bytes::<H>(&random), bytes::<f64>(&noise)]
        });
    }
    check::<bf16>();
    check::<f16>();
}

#[test]
fn the_guard_matches_on_more_chunks_than_lanes_and_on_extremes() {
    fn check<T: Element>(values: &[T]) {
        same_on_every_device(values.len(), |device| {
            let grad = upload(device, &[values.len()], values);
            Optimizer::new(Sgd::new()).unwrap().inspect([("g", grad.tensor())]).unwrap()
        });
    }
    check(&uniform::<f32>(1, (LANES + 2) * CHUNK + 3));
    check(&[1e300, -1e-300, 5e-324, 3.0]);
    check(&[5e-324, 0.0, -2e-320]);
    // Magnitudes that rise and fall through many bins, within a thread and from chunk to chunk.
    let spread = |len, range: f64| {
        uniform::<f64>(2, len)
            .into_iter()
            .zip(0..)
            .map(move |(x, at)| x * (range * f64::from(at % 20_011 - 10_000) / 1e4).exp2())
    };
    check(&spread(3 * CHUNK, 100.0).map(|x| x as f32).collect::<Vec<_>>());
    check(&spread(CHUNK + 5, 900.0).collect::<Vec<_>>());
    check(&[f32::MAX, 1e-45, f32::NAN, f32::NEG_INFINITY, -0.0]);
}

#[test]
fn products_match_for_every_arrangement_of_operands() {
    // A matrix inside a larger one, or the transpose of such.
    let part = |view: &View, [rows, columns]: [usize; 2], flip: bool| {
        let view = if flip { view.t() } else { view.clone() };
        view.narrow(1, 1..1 + rows).narrow(2, 2..2 + columns)
    };
    for (flips, [m, n, k]) in
        (0..8).flat_map(|flips| [[3, 4, 5], [1, 4, 2], [3, 1, 1]].map(|sizes| (flips, sizes)))
    {
        same_on_every_device((flips, m, n, k), |device| {
            let [mut c, mut a, mut b] =
                [1, 2, 3].map(|seed| upload(device, &[2, 7, 8], &uniform::<f32>(seed, 112)));
            run([&mut c, &mut a, &mut b], |program, [c, a, b]| {
                let (c, a, b) = (
                    part(&c, [m, n], flips & 1 != 0),
                    part(&a, [m, k], flips & 2 != 0),
                    part(&b, [k, n], flips & 4 != 0),
                );
                program.product(
                    &c,
                    &a,
                    &b.at(1),
                    ProductForm { alpha: 0.5, beta: -2.0, symmetric: false },
                );
            });
            download::<f32>(&c)
        });
    }
}

#[test]
fn a_symmetric_product_mirrors_its_lower_triangle() {
    same_on_every_device("mirror", |device| {
        let [mut c, mut a, mut b] = [(1, 70), (2, 3), (3, 3)].map(|(seed, columns)| {
            upload(device, &[2, 70, columns], &uniform::<f64>(seed, 140 * columns))
        });
        run([&mut c, &mut a, &mut b], |program, [c, a, b]| {
            program.product(&c, &a, &b.t(), ProductForm::SYMMETRIC)
        });
        download::<f64>(&c)
    });
}

#[test]
fn tf32_is_used_only_on_request() {
    let cuda = emulated(false).0;
    let [mut c, mut a] = [(); 2].map(|()| upload(cuda.device(), &[1, 1], &[1.0001_f32]));
    for expected in [1.0001 * 1.0001, 1.0] {
        run([&mut c, &mut a], |program, [c, a]| program.product(&c, &a, &a, ProductForm::PLAIN));
        assert_eq!(download::<f32>(&c), [expected]);
        cuda.allow_tf32(true);
    }
}

#[test]
fn the_vector_operations_of_lbfgs_match() {
    fn check<T: Real>(len: usize, rows: usize, columns: usize) {
        same_on_every_device((T::DTYPE, len), |device| {
            let vectors: Vec<_> = (0..rows)
                .map(|seed| upload(device, &[len], &uniform::<T>(seed as u64, len)))
                .collect();
            let mut space = Space::new(device, T::DTYPE, len).unwrap();
            let dots = space
                .dots(
                    vectors.iter().map(Buffer::tensor),
                    vectors.iter().rev().take(columns).map(Buffer::tensor),
                )
                .unwrap()
                .to_vec();
            let mut out = space.zeros().unwrap();
            space
                .combine(
                    out.tensor_mut(),
                    dots.iter().copied().zip(vectors.iter().map(Buffer::tensor)),
                )
                .unwrap();
            (space.norms(out.tensor()).unwrap(), bytes::<T>(&out), dots)
        });
    }
    for (len, rows, columns) in [(1, 1, 1), (1030, 21, 3), (2 * CHUNK + 17, 9, 5)] {
        check::<f32>(len, rows, columns);
        check::<f64>(len, rows, columns);
    }
}

#[test]
fn block_inverses_and_their_faults_agree() {
    fn check<T: Real>(n: usize, tolerance: f64) {
        let (count, size) = (if n < 10 { 37 } else { 7 }, n * n);
        let factors = uniform::<f64>(n as u64, count * size);
        let entry = |at: usize| {
            let (block, row, column) = (at / size, at / n % n, at % n);
            let dot: f64 = (0..n)
                .map(|k| {
                    factors[block * size + row * n + k] * factors[block * size + column * n + k]
                })
                .sum();
            match block {
                1 if (row, column) == (0, n - 1) => f64::NAN,
                2 if (row, column) == (0, n - 1) => 9.0,
                3 => -dot - f64::from(row == column),
                4 => 1.0 - 0.5 * f64::from(row == column),
                _ => dot / n as f64,
            }
        };
        let blocks: Vec<T> = (0..count * size).map(|at| T::from_double(entry(at))).collect();
        let invert = |device: &Arc<dyn Device>| {
            let (mut out, mut blocks) = (
                upload(device, &[count, n, n], &vec![T::from_double(7.0); count * size]),
                upload(device, &[count, n, n], &blocks),
            );
            let statuses = run([&mut out, &mut blocks], |program, [out, blocks]| {
                let statuses = program.output(&[count]);
                program.invert_blocks(&out, &statuses, &blocks, 0.5);
            });
            (statuses, download::<T>(&out))
        };
        let (expected, forwards) = (invert(cpu()), invert(emulated(false).0.device()));
        assert!(forwards == invert(emulated(true).0.device()), "n = {n}");
        assert_eq!(forwards.0, expected.0, "n = {n}");
        assert!(n == 1 || forwards.0[..6] == [0.0, 1.0, 2.0, 3.0, 3.0, 0.0]);
        for (at, (found, expected)) in forwards.1.iter().zip(&expected.1).enumerate() {
            assert!(
                (found.to_double() - expected.to_double()).abs() < tolerance,
                "n = {n}: {found} is not {expected}"
            );
            assert!(
                *found == forwards.1[at / size * size + at % n * n + at / n % n],
                "n = {n} is not symmetric"
            );
        }
    }
    for n in [1, 3, 8, 13, 32, 33, 100, 129] {
        check::<f32>(n, 1e-5);
        check::<f64>(n, 1e-13);
    }
}
