//! The calls into NVIDIA's libraries: how many there are, what waits, and what a failure leaves.

use std::process::Command;

use surefoot::*;
use surefoot_kernels::cpu::cpu;

use crate::cases::all;
use crate::model::{Model, Number, lean, load, saved};
use crate::placed::{Placed, assert_follows, guarded};
use crate::stand_in::{StandIn, emulated};

const SHAPES: &[&[usize]] = &[&[7, 5], &[33], &[2, 3, 4], &[9]];

/// The tensors of GPT-2 small's twelve blocks, at a width of 16.
fn gpt2_blocks() -> Vec<&'static [usize]> {
    let block: [&[usize]; 12] = [
        &[16],
        &[16],
        &[48, 16],
        &[48],
        &[16, 16],
        &[16],
        &[16],
        &[16],
        &[64, 16],
        &[64],
        &[16, 64],
        &[16],
    ];
    block.repeat(12)
}

/// How much these counters grow in each step, once the first has made the state.
fn counts_of_steps<const N: usize>(
    mut optimizer: Optimizer,
    shapes: &[&[usize]],
    steps: u64,
    names: [&str; N],
) -> Vec<[u64; N]> {
    let (cuda, gpu) = emulated(true);
    let mut model = Placed::<f32>::new(&[cuda.device()], shapes);
    model.step(&mut optimizer, 1).unwrap();
    let count = |step| {
        // Reading the weights lets the GPU catch up, as a forward pass does.
        let (grads, _) = (model.place(&model.model.grads(step)), model.weights());
        gpu.count(names, || drop(model.step_placed(&mut optimizer, &grads).unwrap()))
    };
    (2..=steps).map(count).collect()
}

#[test]
fn an_element_wise_step_takes_a_few_launches_and_waits_for_none() {
    let plain = |algorithm: Algorithm| Optimizer::new(algorithm).unwrap();
    let table = [
        (plain(AdamW::new().into()), 1),
        (guarded(AdamW::new()), 5),
        // Small tensors keep wide state, which takes a sweep of its own.
        (lean(guarded(AdamW::new())), 6),
        (plain(Lamb::new().into()), 4),
        (plain(Mars::new().into()), 4),
        (plain(Adafactor::new().into()), 20),
    ];
    let shapes = [&[&[1047, 16][..], &[21, 16], &[16], &[16]], &gpt2_blocks()[..]].concat();
    for (optimizer, most) in table {
        let what = format!("{optimizer:?}");
        let optimizer = optimizer.with_schedule(Schedule::exponential(0.9).unwrap());
        let names = ["launches", "finished_launches", "waits", "modules"];
        // The second step may meet kernels that the first had no use for.
        let [launches, rest @ ..] = counts_of_steps(optimizer, &shapes, 3, names)[1];
        assert!((1..=most).contains(&launches) && rest == [0; 3], "{launches}, {rest:?}: {what}");
    }
}

#[test]
fn muon_multiplies_matrices_of_one_shape_together_in_half_width() {
    for is_half in [true, false] {
        let optimizer = Optimizer::new(Muon::new().ns_half(is_half)).unwrap();
        let [products, halves, waits] =
            counts_of_steps(optimizer, &gpt2_blocks(), 2, ["products", "half_products", "waits"])
                [0];
        assert!((15..=80).contains(&products), "{products}");
        assert_eq!((halves, waits), (products * u64::from(is_half), 0));
    }
}

#[test]
fn muon_in_half_width_is_stable_on_any_spectrum_and_scale() {
    const SHAPE: [usize; 2] = [48, 160];
    let noise = |seed, len| surefoot_kernels::testing::uniform::<f64>(seed, len);
    for (ratio, scale) in
        [(0.0_f64, 1.0), (0.0, 1e-5), (0.0, 1e15), (0.1, 1.0), (0.7, 1e8), (1.0, 1.0)]
    {
        // Outer products whose weights fall by that ratio.
        let mut grad = vec![0.0; SHAPE[0] * SHAPE[1]];
        for term in 0..SHAPE[0] as u64 {
            let (left, right) = (noise(2 * term + 1, SHAPE[0]), noise(2 * term + 2, SHAPE[1]));
            for (at, value) in grad.iter_mut().enumerate() {
                *value +=
                    (scale * ratio.powi(term as i32) * left[at / SHAPE[1]] * right[at % SHAPE[1]])
                        as f32;
            }
        }
        let [expected, found] = [cpu(), emulated(false).0.device()].map(|device| {
            let mut model = Placed::<f32>::new(&[device], &[&SHAPE]);
            let mut optimizer = Optimizer::new(Muon::new().lr(1.0).weight_decay(0.0)).unwrap();
            model.step_with(&mut optimizer, std::slice::from_ref(&grad)).unwrap();
            Vec::from_iter(
                model.weights()[0]
                    .iter()
                    .zip(&model.model.weights[0])
                    .map(|(new, old)| f64::from(old - new)),
            )
        });
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let wide = Vec::from_iter(grad.iter().map(|&it| f64::from(it)));
        // The step descends as far, and rounding has lifted no direction that the gradient lacks.
        let (descent, length) = (
            dot(&found, &wide) / dot(&expected, &wide),
            dot(&found, &found) / dot(&expected, &expected),
        );
        assert!(
            (descent - 1.0).abs() < 0.03 && (length - 1.0).abs() < 0.1,
            "{ratio}, {scale}: {descent}, {length}"
        );
    }
}

#[test]
fn no_matrix_goes_to_the_host() {
    let shapes = &gpt2_blocks()[..12];
    for algorithm in [
        Algorithm::from(Soap::new().precondition_frequency(2)),
        Shampoo::new().precondition_frequency(2).into(),
        Kron::new().into(),
        Stiefel::new().into(),
    ] {
        let counts = counts_of_steps(
            Optimizer::new(algorithm.clone()).unwrap(),
            shapes,
            5,
            ["downloaded_bytes", "waits"],
        );
        // A refresh waits for a few statuses, where the smallest matrix has 1,024 bytes.
        assert!(
            counts.iter().all(|&[bytes, waits]| bytes < 512 && waits <= 1),
            "{algorithm:?}: {counts:?}"
        );
    }
}

#[test]
fn an_unguarded_step_waits_only_when_the_hundredth_bad_one_may_have_come() {
    let (cuda, gpu) = emulated(false);
    let mut model = Placed::<f32>::new(&[cuda.device()], &[&[5]]);
    let (mut optimizer, bad) =
        (Optimizer::new(AdamW::new()).unwrap(), model.place(&[vec![f32::NAN; 5]]));
    let steps = || (0..100).for_each(|_| drop(model.step_placed(&mut optimizer, &bad).unwrap()));
    assert_eq!(gpu.count(["waits"], steps), [0]);
    let error = model.step_placed(&mut optimizer, &bad).unwrap_err();
    assert_eq!((error.kind(), error.parameter()), (ErrorKind::NonFinite, Some("p0")));
}

#[test]
fn steps_that_nobody_waits_for_are_skipped_and_counted_as_on_the_cpu() {
    let is_bad = |step| [3, 4, 7].contains(&step);
    let [expected, found] = [cpu(), emulated(true).0.device()].map(|device| {
        let mut model = Placed::<f32>::new(&[device], SHAPES);
        let mut optimizer =
            guarded(AdamW::new()).with_schedule(Schedule::exponential(0.5).unwrap());
        let grads = Vec::from_iter((1..=7).map(|step| {
            let mut grads = model.model.grads(step);
            grads[1][0] = if is_bad(step) { f32::NAN } else { 1.0 };
            model.place(&grads)
        }));
        let reports =
            Vec::from_iter(grads.iter().map(|it| model.step_placed(&mut optimizer, it).unwrap()));
        (saved(&optimizer), optimizer.skipped_steps(), reports, model.weights())
    });
    assert!(found == expected && found.1 == 3);
}

#[test]
fn a_gpu_finds_the_spikes_that_the_cpu_finds() {
    for spike in [Spike::Skip, Spike::Clip] {
        let [expected, found] = [cpu(), emulated(true).0.device()].map(|device| {
            let mut model = Placed::<f32>::new(&[device], &[&[5, 7], &[9]]);
            let guard = Guard::new().max_norm(3.0).spike(spike);
            let mut optimizer = Optimizer::new(AdamW::new()).unwrap().with_guard(guard).unwrap();
            let reports = Vec::from_iter((1..=9).map(|step| {
                let mut grads = model.model.grads(step);
                grads[1][0] = if [5, 7].contains(&step) { 1e5 } else { 1.0 };
                model.step_with(&mut optimizer, &grads).unwrap()
            }));
            (saved(&optimizer), reports, model.weights())
        });
        assert!(found == expected);
        assert_eq!(found.1.iter().filter(|report| report.spikes() == ["p1"]).count(), 2);
    }
}

#[test]
fn every_method_runs_on_two_gpus_and_the_cpu_at_once() {
    let (first, second) = (emulated(false).0, emulated(true).0);
    for case in all() {
        let [expected, found] =
            [&[cpu()][..], &[first.device(), second.device(), cpu()]].map(|devices| {
                let (mut model, mut optimizer) =
                    (Placed::<f64>::new(devices, case.shapes), guarded(case.algorithm.clone()));
                (1..=4).for_each(|step| drop(model.step(&mut optimizer, step).unwrap()));
                model
            });
        assert_follows(&found, &expected, 1e-8, &case.algorithm);
    }
}

#[test]
fn devices_share_a_guard_and_a_checkpoint() {
    let (first, second) = (emulated(false).0, emulated(true).0);
    let (mut expected, mut on_cpu) = (Model::<f32>::new(SHAPES), guarded(AdamW::new()));
    let mut model = Placed::<f32>::new(&[first.device(), cpu(), second.device()], SHAPES);
    let mut optimizer = guarded(AdamW::new());
    for step in 1..=6 {
        let mut grads = expected.grads(step);
        if step == 2 {
            grads[2][5] = f32::NAN;
        }
        // Once into state that is already on the devices, and once into a new optimizer.
        if step == 5 {
            optimizer = guarded(AdamW::new());
        }
        if step >= 4 {
            load(&mut optimizer, &saved(&on_cpu)).unwrap();
        }
        assert_eq!(model.step_with(&mut optimizer, &grads), on_cpu.step(expected.params(&grads)));
        assert!(model.weights() == expected.weights && saved(&optimizer) == saved(&on_cpu));
    }
    assert_eq!(optimizer.skipped_steps(), 1);
}

#[test]
fn failing_each_allocation_in_turn_changes_nothing() {
    /// With each step's first allocation failing, then its second, until the step succeeds.
    fn run(algorithm: &Algorithm, failing: u64) -> (Vec<Vec<f32>>, Vec<u8>, u64) {
        let ((cuda, gpu), mut failures) = (emulated(true), 0);
        let (mut model, mut optimizer) =
            (Placed::<f32>::new(&[cuda.device()], SHAPES), guarded(algorithm.clone()));
        for step in 1..=4 {
            let grads = model.place(&model.model.grads(step));
            model.model.show_layers(&mut optimizer, &[cuda.device(); 4]);
            let before = (model.weights(), saved(&optimizer));
            gpu.set("allocations_until_failure", failing);
            let outcome = model.step_placed(&mut optimizer, &grads);
            gpu.set("allocations_until_failure", 0);
            if let Err(error) = outcome {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{algorithm:?}: {error}");
                assert!((model.weights(), saved(&optimizer)) == before, "{algorithm:?}, {step}");
                model.step_placed(&mut optimizer, &grads).unwrap();
                failures += 1;
            }
        }
        let result = (model.weights(), saved(&optimizer), failures);
        drop((model, optimizer, cuda));
        assert_eq!(gpu.get("live_allocations"), 0);
        result
    }
    let mut seen = std::collections::BTreeSet::new();
    let wanted =
        ["adamw", "lamb", "adafactor", "muon", "soap", "shampoo", "kron", "stiefel", "kfac"];
    for case in all()
        .iter()
        .filter(|it| wanted.contains(&it.algorithm.name()) && seen.insert(it.algorithm.name()))
    {
        let (weights, state, _) = run(&case.algorithm, 0);
        let runs = (1..).map(|failing| run(&case.algorithm, failing)).take_while(|it| it.2 > 0);
        let tried =
            runs.inspect(|it| assert!(it.0 == weights && it.1 == state, "{:?}", case.algorithm));
        assert!(tried.count() > 3);
    }
    assert_eq!(seen.len(), wanted.len());
}

#[test]
fn a_failure_before_the_first_write_changes_nothing() {
    let (cuda, gpu) = emulated(false);
    let mut model = Placed::<f32>::new(&[cpu(), cuda.device()], SHAPES);
    for (fault, mut optimizer) in [
        ("fail_to_load", Optimizer::new(AdamW::new()).unwrap()),
        ("garble_downloads", guarded(AdamW::new())),
    ] {
        let before = (model.weights(), saved(&optimizer));
        gpu.set(fault, 1);
        assert_eq!(model.step(&mut optimizer, 1).unwrap_err().kind(), ErrorKind::Device);
        gpu.set(fault, 0);
        assert!((model.weights(), saved(&optimizer)) == before);
        model.step(&mut optimizer, 1).unwrap();
    }
}

#[test]
fn a_failed_launch_stops_the_run_until_a_checkpoint_is_loaded() {
    let (cuda, gpu) = emulated(false);
    let (mut model, mut optimizer) =
        (Placed::<f32>::new(&[cuda.device()], SHAPES), Optimizer::new(AdamW::new()).unwrap());
    model.step(&mut optimizer, 1).unwrap();
    let checkpoint = saved(&optimizer);

    gpu.set("fail_to_launch", 1);
    assert_eq!(model.step(&mut optimizer, 2).unwrap_err().kind(), ErrorKind::Device);
    gpu.set("fail_to_launch", 0);
    assert_eq!(model.step(&mut optimizer, 2).unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(optimizer.save("never written").unwrap_err().kind(), ErrorKind::Interrupted);

    load(&mut optimizer, &checkpoint).unwrap();
    model.step(&mut optimizer, 2).unwrap();
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    emulated(false);
    // SAFETY: 0 is the default stream.
    let error = unsafe { surefoot_cuda::Cuda::new(1 << 20, 0) }.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Device && error.to_string().contains("there is no GPU"),
        "{error}"
    );
}

/// The cached image of a step's sweep on a new GPU.
fn sweep_of<T: Number>(mut optimizer: Optimizer, architecture: i32) -> Result<std::path::PathBuf> {
    let gpu = StandIn::new(architecture, false);
    Placed::<T>::new(&[gpu.open(false)?.device()], &[&[4096]]).step(&mut optimizer, 1)?;
    Ok(gpu.last_kernel())
}

#[test]
fn a_gpu_that_is_newer_than_the_compiler_gets_ptx() {
    let adamw = || Optimizer::new(AdamW::new()).unwrap();
    let image = std::fs::read(sweep_of::<f32>(adamw(), 990).unwrap()).unwrap();
    assert!(String::from_utf8_lossy(&image).contains(".target sm_"));
    assert!(sweep_of::<f32>(adamw(), 35).unwrap_err().to_string().contains("too new for sm_35"));
}

#[test]
fn a_kernel_is_compiled_again_only_if_its_file_is_damaged() {
    // No other test has this architecture, and so this file.
    let compile = || sweep_of::<f32>(Optimizer::new(Sgd::new()).unwrap(), 86).unwrap();
    let path = compile();
    let stamp = || path.metadata().unwrap().modified().unwrap();
    let (first, mut image) = (stamp(), std::fs::read(&path).unwrap());
    assert!(compile() == path && stamp() == first);
    image[100] ^= 1;
    std::fs::write(&path, &image).unwrap();
    image[100] ^= 1;
    assert!(std::fs::read(compile()).unwrap() == image);
}

/// The stand-in refuses to load any kernel that spills.
#[test]
fn the_sweeps_of_adamw_use_16_byte_accesses() {
    for architecture in [80, 90, 100] {
        let adamw = || Optimizer::new(AdamW::new()).unwrap();
        let narrow = adamw().with_state_dtype(Dtype::Bf16).unwrap();
        // The image, and how many operands of two bytes or more it reads and writes.
        let sweeps = [
            ("f32", sweep_of::<f32>(adamw(), architecture), [4, 3]),
            ("bf16", sweep_of::<bf16>(narrow, architecture), [4, 3]),
            ("lean", sweep_of::<bf16>(lean(adamw()), architecture), [2, 1]),
        ];
        for (name, image, operands) in sweeps {
            let output = Command::new("cuobjdump")
                .args(["-sass", "-res-usage"])
                .arg(image.unwrap())
                .output()
                .unwrap();
            let code = String::from_utf8(output.stdout).unwrap();
            let count = |parts: [&str; 2]| {
                code.lines().filter(|line| parts.iter().all(|it| line.contains(it))).count()
            };
            let (found, usage) = (
                [count([" LDG.", ".128"]), count([" STG.", ".128"])],
                code.lines().find(|it| it.contains("REG:")),
            );
            println!(
                "sm_{architecture} {name}: {} instructions, {found:?} wide, {usage:?}",
                count(["/*", ";"])
            );
            assert!(
                found[0] >= operands[0] && found[1] >= operands[1],
                "sm_{architecture} {name}: {found:?}"
            );
        }
    }
}
