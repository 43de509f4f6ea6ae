//! Element-wise steps on GPT-2 small's shapes, against bare streaming loops and `rlx-optim`.
//!
//! Arguments choose the rows: `targets`, `halves`, `rules`, or a rule's name. The default is all.

use rayon::prelude::*;
use surefoot::engine::{Precision, Setup, slot_specs};
use surefoot::{
    AdamW, Algorithm, Dtype, Element, Guard, Optimizer, Param, Rounding, Sgd, bf16, f16,
};
use surefoot_bench::{heading, medians, row};
use surefoot_kernels::testing::uniform;
use surefoot_kernels::{dispatch, settings};

const ROUNDS: usize = 11;

/// A pass over memory: how many `f32` streams it updates, and how many more it only reads.
type Pass = (usize, usize);

/// The least traffic of an element-wise algorithm, or `None` for a matrix method.
fn traffic(algorithm: &Algorithm) -> Option<Vec<Pass>> {
    let slots = slot_specs(Setup::new(algorithm, Precision::default()), &[8, 8], Dtype::F32);
    Some(match algorithm.name() {
        "sophia" => vec![(2, 2)],
        "mars" => vec![(0, 2), (4, 1)],
        "lamb" => vec![(2, 2), (1, 2)],
        "adafactor" => vec![(0, 1), (0, 2), (1, 1)],
        name if name == "kfac" || algorithm.sharding(&[8, 8]).needs_whole_tensor() => return None,
        _ => vec![(1 + slots.unwrap().len(), 1)],
    })
}

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let wants = |word: &str| wanted.is_empty() || wanted.iter().any(|wanted| wanted == word);
    let threads = surefoot::info().unwrap().threads();
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().unwrap();

    let mut model = Model::new(|value| value);
    let mut bare = Bare { len: model.weights.iter().map(Vec::len).sum(), streams: Vec::new() };
    let mut against_bare = |work: &str, step: &mut dyn FnMut(), passes: &[Pass], target| {
        let [ours, theirs] = medians(ROUNDS, [step, &mut || bare.run(passes)]);
        let bytes: usize = passes.iter().map(|(updated, read)| 8 * updated + 4 * read).sum();
        row(work, ours, &format!("bare loop, {bytes} bytes"), theirs, target);
    };
    let adamw = || Optimizer::new(AdamW::new()).unwrap();
    let guarded = || adamw().with_guard(Guard::new().max_norm(1.0)).unwrap();

    heading("Steps on GPT-2 small's shapes, 124M parameters");
    if wants("targets") {
        against_bare("AdamW", &mut model.stepper(adamw()), &[(3, 1)], Some(0.95));
        against_bare(
            "AdamW, guarded",
            &mut model.stepper(guarded()),
            &[(0, 1), (3, 1)],
            Some(0.95),
        );
        #[cfg(feature = "rlx-optim")]
        against_rlx(&mut model, guarded());
    }
    if wants("halves") {
        let narrow = || guarded().with_state_dtype(Dtype::Bf16).unwrap();
        let passes = &[(0, 1), (3, 1)];
        let mut model = Model::new(bf16::from_f32);
        against_bare(
            "AdamW, guarded, bf16 with bf16 state",
            &mut model.stepper(narrow()),
            passes,
            None,
        );
        against_bare("AdamW, guarded, bf16", &mut model.stepper(guarded()), passes, None);
        let master = guarded().with_rounding(Rounding::Master);
        against_bare(
            "AdamW, guarded, bf16 with a master copy",
            &mut model.stepper(master),
            passes,
            None,
        );
        against_bare(
            "AdamW, guarded, f16",
            &mut Model::new(f16::from_f32).stepper(guarded()),
            passes,
            None,
        );
    }
    for &name in Algorithm::NAMES.iter().filter(|name| wants("rules") || wants(name)) {
        let algorithm = match name {
            "sgd" => Sgd::new().momentum(0.9).into(),
            _ => Algorithm::named(name).unwrap(),
        };
        if let Some(passes) = traffic(&algorithm) {
            let step = &mut model.stepper(Optimizer::new(algorithm).unwrap());
            against_bare(name, step, &passes, Some(0.85));
        }
    }
}

#[derive(Clone)]
struct Model<T> {
    names: Vec<String>,
    shapes: Vec<Vec<usize>>,
    weights: Vec<Vec<T>>,
    grads: Vec<Vec<T>>,
}

impl<T: Element> Model<T> {
    fn new(convert: fn(f32) -> T) -> Self {
        let layer = |rows, columns| [vec![rows, columns], vec![rows]];
        let norm = || [vec![768], vec![768]];
        let block = || {
            [norm(), layer(2304, 768), layer(768, 768), norm(), layer(3072, 768), layer(768, 3072)]
                .concat()
        };
        let mut shapes = vec![vec![50257, 768], vec![1024, 768]];
        shapes.extend((0..12).flat_map(|_| block()).chain(norm()));
        let fill = |seed| {
            let pattern: Vec<T> =
                uniform::<f32>(seed, 100_003).into_iter().map(|x| convert(0.02 * x)).collect();
            shapes
                .iter()
                .map(|shape| pattern.iter().copied().cycle().take(shape.iter().product()).collect())
                .collect()
        };
        let names = (0..shapes.len()).map(|index| index.to_string()).collect();
        Self { names, weights: fill(1), grads: fill(2), shapes }
    }

    fn stepper(&mut self, mut optimizer: Optimizer) -> impl FnMut() {
        // Sophia needs one, and the others ignore it.
        optimizer.update_hessian_from_grads(self.params(), 1.0).unwrap();
        move || assert!(!optimizer.step(self.params()).unwrap().skipped())
    }

    fn params(&mut self) -> impl Iterator<Item = Param<'_>> {
        let tensors =
            self.names.iter().zip(&self.shapes).zip(self.weights.iter_mut().zip(&self.grads));
        tensors.map(|((name, shape), (weight, grad))| Param::new(name, shape, weight, grad))
    }
}

/// `rlx-optim` in its fastest mode, clipping as its documentation does: a scale, then a pass that applies it.
#[cfg(feature = "rlx-optim")]
fn against_rlx(model: &mut Model<f32>, optimizer: Optimizer) {
    use rlx_optim::Optimizer as _;
    let (mut theirs, mut peer) = (model.clone(), rlx_optim::AdamW::new(1e-3).with_f32_math(true));
    let mut step = || {
        let scale = rlx_optim::global_grad_clip_scale(theirs.grads.iter().map(Vec::as_slice), 1.0);
        // A step on clipped gradients would find nothing to clip the next time, so always scale.
        theirs.grads.iter_mut().for_each(|grad| {
            grad.par_chunks_mut(1 << 16).for_each(|part| part.iter_mut().for_each(|x| *x *= scale))
        });
        for ((name, shape), (weight, grad)) in theirs
            .names
            .iter()
            .zip(&theirs.shapes)
            .zip(theirs.weights.iter_mut().zip(&theirs.grads))
        {
            peer.step(name, shape, weight, grad);
        }
        peer.end_iteration();
    };
    let [ours, theirs] = medians(ROUNDS, [&mut model.stepper(optimizer), &mut step]);
    row("AdamW, guarded", ours, "rlx-optim with its clip", theirs, Some(1.9));
}

/// The memory limit: the same streams with next to no arithmetic, on the same threads and vectors.
struct Bare {
    len: usize,
    streams: Vec<Vec<f32>>,
}

impl Bare {
    fn run(&mut self, passes: &[Pass]) {
        for &(updated, read) in passes {
            while self.streams.len() < updated + read {
                self.streams.push(vec![1.0; self.len]);
            }
            match (updated, read) {
                (0, 1) => self.pass::<0, 1>(),
                (0, 2) => self.pass::<0, 2>(),
                (1, 1) => self.pass::<1, 1>(),
                (1, 2) => self.pass::<1, 2>(),
                (2, 1) => self.pass::<2, 1>(),
                (2, 2) => self.pass::<2, 2>(),
                (3, 1) => self.pass::<3, 1>(),
                (4, 1) => self.pass::<4, 1>(),
                (5, 1) => self.pass::<5, 1>(),
                other => unreachable!("no loop for {other:?}"),
            }
        }
    }

    fn pass<const UPDATED: usize, const READ: usize>(&mut self) {
        const LINES: usize = 1 << 14;
        let mut streams: Vec<_> = self
            .streams
            .iter_mut()
            .map(|stream| stream.as_chunks_mut::<16>().0.chunks_mut(LINES))
            .collect();
        let tasks: Vec<([_; UPDATED], [_; READ])> = (0..(self.len / 16).div_ceil(LINES))
            .map(|_| {
                let mut parts = streams.iter_mut().map(|stream| stream.next().unwrap());
                (
                    std::array::from_fn(|_| parts.next().unwrap()),
                    std::array::from_fn(|_| parts.next().unwrap()),
                )
            })
            .collect();
        tasks.into_par_iter().for_each(|(mut updated, read)| {
            dispatch!(settings::isa(), _simd => {
                let mut total = [0.0; 16];
                for line in 0..read[0].len() {
                    let mut sum = read[0][line];
                    for stream in &read[1..] {
                        add(&mut sum, stream[line]);
                    }
                    for stream in &mut updated {
                        add(&mut stream[line], sum);
                    }
                    add(&mut total, sum);
                }
                std::hint::black_box(total);
            })
        });
    }
}

#[inline(always)]
fn add(sum: &mut [f32; 16], term: [f32; 16]) {
    *sum = std::array::from_fn(|index| sum[index] + term[index]);
}
