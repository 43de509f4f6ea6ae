//! `bf16` and `f16`: the conversions, and training in them.

use surefoot::*;
use surefoot_kernels::codec::Codec;
use surefoot_kernels::noise::Key;
use surefoot_kernels::program::{Array, Operand, Runner};
use surefoot_kernels::testing::same_on_every_path;

use crate::model::{Number, load, saved, slots, step};

fn convert<A: Element, B: Element>(from: &[A], key: Option<u64>) -> Vec<B> {
    let mut to = vec![B::zeroed(); from.len()];
    let target = Tensor::from_mut_slice(&[from.len()], &mut to).unwrap();
    let source = Tensor::from_slice(&[from.len()], from).unwrap();
    let outputs = Runner::default().run_once([target, source], |program, [target, source]| {
        let mut target = Array::from(target.clone());
        if let Some(key) = key {
            (target.codec, target.key) =
                (Codec::for_dtype(B::DTYPE, Codec::Stochastic), Key(0).with(key));
        }
        program.copy(Operand::Array(target), source);
    });
    outputs.unwrap();
    to
}

fn every<H: Element>() -> Vec<H> {
    (0..=u16::MAX).map(bytemuck::cast).collect()
}

fn same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// Every half, the points halfway between neighbours, and the `f32` on either side of those.
fn critical_points<H: Number>() -> Vec<f32> {
    let halves = every::<H>();
    let middles = halves.windows(2).map(|pair| ((pair[0].value() + pair[1].value()) / 2.0) as f32);
    let points = halves.iter().map(|half| half.value() as f32).chain(middles);
    let extremes =
        [f32::MAX, f32::MIN, 65520.0, 1e5, f32::from_bits(0x7f80_0001), f32::from_bits(u32::MAX)];
    points.flat_map(|x| [x.next_down(), x, x.next_up()]).chain(extremes).collect()
}

fn check_conversions<H: Number>(largest: f64) {
    for (half, wide) in every::<H>().into_iter().zip(convert::<H, f32>(&every(), None)) {
        assert!(same(half.value(), wide.into()), "{half:?} became {wide}");
    }
    for key in [None, Some(1)] {
        let exact: Vec<f32> = every::<H>().iter().map(|half| half.value() as f32).collect();
        assert!(
            exact
                .iter()
                .zip(convert::<f32, H>(&exact, key))
                .all(|(&x, half)| same(x.into(), half.value()))
        );
    }
    let points = critical_points::<H>();
    let (nearest, random) = (convert::<f32, H>(&points, None), convert::<f32, H>(&points, Some(2)));
    for ((&x, nearest), random) in points.iter().zip(nearest).zip(random) {
        let x = if x.is_finite() { f64::from(x).clamp(-largest, largest) } else { x.into() };
        assert!(same(nearest.value(), H::rounded(x).value()), "{x} became {nearest:?}");
        // The other neighbour is one bit pattern away, on the far side of `x`.
        let apart = bytemuck::cast::<H, u16>(nearest).abs_diff(bytemuck::cast(random));
        let straddles = (nearest.value() - x) * (random.value() - x) < 0.0;
        assert!(apart == 0 || (apart == 1 && straddles), "{x} became {random:?}");
    }
    same_on_every_path("conversions", || {
        [None, Some(2)].map(|key| {
            surefoot_kernels::testing::fingerprint(&convert::<f32, H>(
                &points[..points.len() / 2 - 3000],
                key,
            ))
        })
    });
}

#[test]
fn conversions_are_right_for_every_half_and_around_every_tie() {
    check_conversions::<bf16>(bf16::MAX.into());
    check_conversions::<f16>(f16::MAX.into());
}

/// A rule converts `bf16` in its own loop, which a copy does not.
#[test]
fn a_step_rounds_as_a_conversion_does() {
    let mut points = critical_points::<bf16>();
    points.retain(|x| x.is_finite());
    let mut weight = vec![bf16::ZERO; points.len()];
    step(&mut Optimizer::new(Sgd::new().lr(1.0).maximize(true)).unwrap(), &mut weight, &points)
        .unwrap();
    for ((x, found), nearest) in points.iter().zip(weight).zip(convert::<f32, bf16>(&points, None))
    {
        let (found, nearest) = (found.to_f32(), nearest.to_f32());
        let is_other_neighbour = found.is_finite()
            && (nearest - x).signum() != (found - x).signum()
            && found.to_bits().abs_diff(nearest.to_bits()) == 1 << 16;
        assert!(found == nearest || is_other_neighbour, "{x}");
    }
}

#[test]
fn every_mix_of_bf16_and_f32_has_the_same_bits_on_every_path() {
    fn check<W: Number, G: Number>(state: Dtype) {
        // Two chunks and a ragged end, with moments that overflow `bf16` here and there.
        let numbers = |seed| surefoot_kernels::testing::uniform::<f64>(seed, 17_500).into_iter();
        let spike = |(index, x)| G::rounded(if index % 999 == 0 { 1e30 } else { x });
        let grad: Vec<G> = numbers(1).enumerate().map(spike).collect();
        same_on_every_path("a mixed step", || {
            let optimizer = Optimizer::new(AdamW::new().amsgrad(true)).unwrap();
            let mut optimizer = optimizer.with_state_dtype(state).unwrap();
            let mut weight: Vec<W> = numbers(2).map(W::rounded).collect();
            for _ in 0..2 {
                step(&mut optimizer, &mut weight, &grad).unwrap();
            }
            (surefoot_kernels::testing::fingerprint(&weight), saved(&optimizer))
        });
    }
    for state in [Dtype::F32, Dtype::Bf16] {
        check::<bf16, bf16>(state);
        check::<bf16, f32>(state);
        check::<f32, bf16>(state);
        check::<f16, bf16>(state);
    }
}

#[test]
fn stochastic_rounding_is_unbiased_and_independent() {
    fn check<H: Number>(below: u16) {
        let [low, high] = [below, below + 1].map(|bits| bytemuck::cast::<u16, H>(bits).value());
        for share in [0.01, 0.25, 0.5, 0.9] {
            let x = vec![(low + share * (high - low)) as f32; 100_000];
            let [a, b] = [1, 2].map(|key| {
                convert::<f32, H>(&x, Some(key))
                    .iter()
                    .map(|half| half.value() == high)
                    .collect::<Vec<_>>()
            });
            let rate = |a: &[bool], b: &[bool]| {
                a.iter().zip(b).filter(|(a, b)| **a && **b).count() as f64 / 1e5
            };
            // Five standard deviations are at most 0.008.
            for (found, expected) in [
                (rate(&a, &a), share),
                (rate(&a, &a[1..]), share * share),
                (rate(&a, &b), share * share),
            ] {
                assert!((found - expected).abs() < 0.008, "{found} is not {expected}, above {low}");
            }
        }
    }
    for below in [0x0000, 0x0007, 0x03ff, 0x3c00, 0x7bfe, 0x8003, 0xbf80] {
        check::<bf16>(below);
        check::<f16>(below);
    }
}

#[test]
fn small_updates_survive_except_when_rounded_to_nearest() {
    for (rounding, expected) in
        [(Rounding::Stochastic, 0.9), (Rounding::Master, 0.9), (Rounding::Nearest, 1.0)]
    {
        let mut optimizer = Optimizer::new(Adam::new()).unwrap().with_rounding(rounding);
        let mut weight = [bf16::ONE; 1000];
        for _ in 0..100 {
            step(&mut optimizer, &mut weight, &[1.0_f32; 1000]).unwrap();
        }
        let mean = weight.iter().map(|weight| weight.value()).sum::<f64>() / 1000.0;
        assert!((mean - expected).abs() < 0.003, "{rounding:?}: {mean}");
    }
}

#[test]
fn a_zero_gradient_leaves_an_f16_weight_alone() {
    for eps in [1e-8, 0.0] {
        let mut weight = [f16::ONE];
        step(&mut Optimizer::new(Adam::new().eps(eps)).unwrap(), &mut weight, &[f16::ZERO])
            .unwrap();
        assert_eq!(weight, [f16::ONE]);
    }
}

#[test]
fn a_master_copy_gives_way_only_where_the_weight_was_changed() {
    let mut optimizer = Optimizer::new(Sgd::new().lr(1.0)).unwrap().with_rounding(Rounding::Master);
    let mut weight = [bf16::ONE; 2];
    step(&mut optimizer, &mut weight, &[0.0015_f32; 2]).unwrap();
    assert_eq!(weight, [bf16::ONE; 2]);
    weight[1] = bf16::from_f32(8.0);
    step(&mut optimizer, &mut weight, &[0.0015_f32, 1.0]).unwrap();
    assert_eq!(weight, [0.997, 7.0].map(bf16::from_f32));
}

#[test]
fn state_keeps_its_own_dtype_through_a_checkpoint() {
    for (dtype, stored) in
        [(Dtype::F32, safetensors::Dtype::F32), (Dtype::Bf16, safetensors::Dtype::BF16)]
    {
        let mut optimizer = Optimizer::new(Adam::new()).unwrap().with_state_dtype(dtype).unwrap();
        step(&mut optimizer, &mut [bf16::ONE; 3], &[0.3_f32; 3]).unwrap();
        let mut loaded = Optimizer::new(Adam::new()).unwrap();
        load(&mut loaded, &saved(&optimizer)).unwrap();
        assert_eq!(slots(&loaded), slots(&optimizer));
        assert_eq!(slots(&loaded).iter().map(|slot| slot.1).collect::<Vec<_>>(), [stored; 2]);
    }
}

#[test]
fn the_seed_and_the_gradient_choose_the_random_numbers() {
    let run = |seed, grad: f32| {
        let mut weight = [bf16::ONE; 64];
        let mut optimizer = Optimizer::new(Sgd::new().lr(0.002)).unwrap().with_seed(seed);
        optimizer.step([Param::new("w", &[64], &mut weight, &[grad; 64])]).unwrap();
        weight
    };
    let (usual, hardly_larger) = (run(0, 1.0), 1.0_f32.next_up());
    assert!(usual == run(0, 1.0) && usual != run(1, 1.0) && usual != run(0, hardly_larger));
}
