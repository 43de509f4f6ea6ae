//! PSGD with Kronecker factors (Li 2018; Li 2024), fitted to whiten the momentum. For a matrix, with
//! upper triangles `Q` and `R`, and a probe `V` of unit variance that owes nothing to the gradient,
//!
//! ```text
//! A  = Q (M^ + damping * V) R'        B = inv(Q') V inv(R)
//! Q -= precondition_lr / |A A' + B B'| * triu(A A' - B B') Q        and likewise R
//! U  = Q' Q M^ R' R,  scaled down to a root mean square of at most 1.1
//! W  = W * (1 - lr * weight_decay) - lr * U
//! ```
//!
//! The first two lines are a refresh. Its fixed point is where `U` is white. `Q' Q` is kept from one
//! refresh to the next, which halves the arithmetic of the steps between.
//!
//! Unlike in `kron-torch`, refreshes follow a fixed rhythm, the probe is uniform, and the factors
//! start at the scale of the first gradient. The damping keeps them bounded where gradients vanish.

use super::blocking::{Blocking, Factors, Policy, policy};
use super::blocks::{Blocks, Factor, diagonals, set_identities};
use super::prelude::*;
use super::refresh::is_due;
use super::splits;
use super::sweeps::{add, divide, flush, load_gradient, multiply};

/// The damping, as a fraction of the momentum's root mean square: about the root of `f32`'s epsilon.
const RELATIVE_DAMPING: f64 = 1.0 / 8192.0;
/// A white update has a root mean square of 1. One that is much larger comes from stale factors.
const MAX_RMS: f64 = 1.1;

options! {
    /// PSGD-Kron: learns a triangular factor for each axis, so that the momentum comes out white. It
    /// takes no root and no eigendecomposition. Its random probes follow the optimizer's seed.
    ///
    /// # Example
    /// ```
    /// use surefoot::{Kron, Optimizer};
    ///
    /// let optimizer = Optimizer::new(Kron::new().lr(5e-4))?.with_seed(7);
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    pub struct Kron as "Kron(lr, momentum, weight_decay)" {
        /// The learning rate, which is about the root mean square of a step, and at least 1/1.1 of
        /// it. Use about a third of AdamW's.
        lr: f64 = 1e-3, RATE;
        /// The decay rate of the average of the gradient.
        momentum: f64 = 0.9, DECAY;
        /// Momentum much smaller than this is not amplified to full size.
        eps: f64 = 1e-9, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// About the most that one refresh changes a factor, relative to itself.
        precondition_lr: f64 = 0.1, DECAY;
        /// The number of steps from one refresh of the factors to the next.
        precondition_frequency: u64 = 10, AT_LEAST_ONE;
        /// Each of this many first steps has a refresh. The very first always does.
        precondition_warmup: u64 = 500;
        /// A longer axis has a diagonal factor. Under `None`, the limit is 8 times the
        /// other axes together, but from 256 to 10,000, so that the cost follows the weight's size.
        max_precondition_dim: #[into] Option<usize> = None, AT_LEAST_ONE;
        /// Cuts the axes that have triangular factors into blocks of at most this length.
        block_size: Option<usize> = None, AT_LEAST_ONE;
        /// Merges a tensor's short axes, other than the first.
        merge_dims: bool = true;
        /// Gives vectors a triangular factor rather than a diagonal one.
        precondition_1d: bool = false;
        /// Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        splits: #[into] Option<Vec<usize>> = None, AT_LEAST_ONE;
        /// The axis that `splits` cuts: 0, or 1 in a matrix that is stored with its inputs first.
        output_axis: isize = 0;
    }
}

const PACKED: [&str; 2] = ["factors", "preconditioners"];

impl Method for Kron {
    fn sharding(&self, shape: &[usize]) -> Sharding {
        self.policy().blocking(shape).sharding()
    }

    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        splits::check_along(&self.splits, self.output_axis, shape)
    }

    fn layout_options(&self) -> &'static [&'static str] {
        Policy::OPTIONS
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.moment("momentum_buffer");
        self.policy().blocking(slots.shape).list(slots, PACKED);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let blocking = self.policy().blocking(step.weight.shape());
        let packed = blocking.packed(step, PACKED).expect("every axis has a factor");
        let (mut x, square) = (Blocks::new(step, &blocking), step.program.sum());
        load_gradient(step, &x.whole());
        let k = Rates {
            rate: 1.0 - self.momentum,
            unbias: 1.0 / step.clock.bias_correction(self.momentum),
        };
        let averaged = Averaged {
            momentum_buffer: step.slot("momentum_buffer"),
            value: x.whole().into(),
            square: square.clone(),
        };
        step.sweep::<Average>(k, averaged);
        x.cut(step.program);

        let t = step.clock.counters.step;
        if step.clock.is_first || is_due(t, self.precondition_frequency, self.precondition_warmup) {
            self.refresh(step, &blocking, &packed, x.flat(), &square);
        }
        x.multiply(step.program, &packed[1], Factor::Plain);
        x.join(step.program);

        let k = Limit { norm: MAX_RMS * (step.weight.len() as f64).sqrt() };
        step.sweep::<Measure>((), Measured { value: x.whole().into(), square: square.clone() });
        step.sweep::<Shrink>(k, Limited { direction: x.whole().into(), square });
        step.finish_along(&x.whole());
    }
}

impl Kron {
    fn policy(&self) -> Policy {
        policy!(self, diagonals: true)
    }

    /// Fits the factors to `momentum`, whose squares add up to `square`.
    fn refresh(
        &self,
        step: &mut Recorder<'_>,
        blocking: &Blocking,
        [triangles, preconditioners]: &[View; 2],
        momentum: &View,
        square: &Operand,
    ) {
        let (dtype, noise) = (step.dtype(), Operand::Noise(step.key("probe")));
        let (mut x, is_first) = (Blocks::new(step, blocking), step.clock.is_first);
        let program = &mut *step.program;
        // With less, a preconditioner that had grown on zeros could overflow on the next gradient.
        let eps = self.eps.max(libm::cbrt(dtype.limits().min_normal));
        let level = Level { len: momentum.len() as f64, eps };
        if is_first {
            set_identities(program, blocking, triangles);
            for factors in &blocking.axes[0] {
                let x = Started {
                    diagonal: diagonals(factors, triangles).into(),
                    square: square.clone(),
                };
                program.sweep::<Start>(dtype, level, x);
            }
        }

        let [of_momentum, of_probe] = [(); 2].map(|()| program.scratch(dtype, triangles.shape()));
        let damped = Damped {
            to: x.flat().into(),
            momentum: momentum.into(),
            noise: noise.clone(),
            square: square.clone(),
        };
        program.sweep::<Damp>(dtype, level, damped);
        x.multiply(program, triangles, Factor::Plain);
        x.average_grams(program, &of_momentum, 0.0);
        program.sweep::<Probe>(dtype, (), Probed { to: x.flat().into(), noise });
        balance(program, blocking, triangles);
        x.solve(program, triangles);
        x.average_grams(program, &of_probe, 0.0);

        let (changes, sums) = (of_momentum, of_probe);
        program.sweep::<Compare>(
            dtype,
            (),
            Grams { first: (&changes).into(), second: (&sums).into() },
        );
        find_changes(program, blocking, self.precondition_lr, &sums, &changes);
        flush(program, &changes);
        let changed = sums;
        for factors in blocking.factors() {
            product(
                program,
                factors,
                &changed,
                &factors.of(&changes),
                triangles,
                ProductForm::PLAIN,
            );
        }
        flush(program, &changed);
        program.copy(triangles, changed);
        for factors in blocking.factors() {
            let q = factors.of(triangles);
            let transposed = if factors.is_diagonal { q } else { q.t() };
            product(
                program,
                factors,
                preconditioners,
                &transposed,
                triangles,
                ProductForm::SYMMETRIC,
            );
        }
        flush(program, preconditioners);
    }
}

/// Multiplies `left` by these factors of `right`, into those of `out`.
fn product(
    program: &mut Program,
    factors: &Factors,
    out: &View,
    left: &View,
    right: &View,
    form: ProductForm,
) {
    match factors.is_diagonal {
        true => multiply(program, &factors.of(out), left, &factors.of(right)),
        false => program.product(&factors.of(out), left, &factors.of(right), form),
    }
}

/// Only the product of a block's factors matters, so their scales could drift apart until one
/// overflowed. This evens out each with the first by a power of two, which changes no result.
fn balance(program: &mut Program, blocking: &Blocking, triangles: &View) {
    let (firsts, others) = blocking.axes.split_first().expect("every axis has a factor");
    for pair in others.iter().flat_map(|axis| firsts.iter().zip(axis)) {
        let [first, other] = [pair.0, pair.1].map(|factors| {
            let diagonal = program.dense(&diagonals(factors, triangles));
            program.margins(&diagonal.reshape(&[factors.count, 1, factors.side])).0
        });
        let x = Balanced { first: (&first).into(), other: (&other).into() };
        program.sweep::<Balance>(Dtype::F64, (), x);
        divide(program, &pair.0.of(triangles), &first);
        divide(program, &pair.1.of(triangles), &other);
    }
}

/// Turns each difference `D` in `changes` into `I - rate / |sum| * triu(D)`, or `I` if it must. No
/// entry of the sum's diagonal exceeds the norm's estimate, so the triangle's diagonal stays positive.
fn find_changes(
    program: &mut Program,
    blocking: &Blocking,
    rate: f64,
    sums: &View,
    changes: &View,
) {
    let norms =
        Vec::from_iter(blocking.factors().map(|it| program.scratch(Dtype::F64, &[it.count, 1])));
    let stacks = blocking.factors().zip(&norms);
    let measured =
        stacks.clone().map(|(it, norm)| Matrices::new(None, it.of(sums)).with_numbers(norm));
    program.linalg(Routine::SpectralNorm, measured);
    for (factors, norm) in stacks {
        let norm = norm.reshape(&[factors.count, 1, 1]).into();
        program.sweep::<Change>(
            Dtype::F64,
            Rate { rate },
            Changed { change: factors.of(changes).into(), norm },
        );
        add(program, &diagonals(factors, changes), 1.0);
    }
    let matrices = blocking.factors().filter(|it| !it.is_diagonal);
    program.linalg(Routine::UpperTriangle, matrices.map(|it| Matrices::new(it.of(changes), None)));
}

fields! {
    struct Rates { rate, unbias }
    #[derive(Clone, Copy)]
    struct Level { len, eps }
    struct Limit { norm }
    struct Rate { rate }

    struct Averaged { momentum_buffer, value: Moment, square: SumOfSquares }
    struct Started { diagonal: Write, square: Read }
    struct Damped { to: Write, momentum: Read, noise: Read, square: Read }
    struct Probed { to: Write, noise: Read }
    struct Balanced { first: Update, other: Update }
    struct Changed { change: Update, norm: Read }
    struct Grams { first: Update, second: Update }
    struct Measured { value: Read, square: SumOfSquares }
    struct Limited { direction: Update, square: Read }
}

impl<L: Lane> Level<L> {
    #[inline(always)]
    fn rms(&self, square: L) -> L {
        (saturate(square) / self.len).sqrt()
    }
}

/// Noise in (-1, 1), brought to a variance of 1.
#[inline(always)]
fn probe<L: Lane>(noise: L) -> L {
    noise * noise.lit(3_f64.sqrt())
}

formulas! {
    fn Average<L>(k: Rates<L>, x: Averaged<L>) {
        x.momentum_buffer = x.momentum_buffer.lerp(x.value, k.rate);
        x.value = x.momentum_buffer * k.unbias;
        x.square = x.value;
    }

    fn Start<L>(k: Level<L>, x: Started<L>) {
        x.diagonal = k.eps.lit(1.0) / (k.rms(x.square) + k.eps).sqrt();
    }

    fn Damp<L>(k: Level<L>, x: Damped<L>) {
        let damping = k.rms(x.square).mul_add(k.eps.lit(RELATIVE_DAMPING), k.eps);
        x.to = probe(x.noise).mul_add(damping, x.momentum);
    }

    fn Probe<L>(_: (), x: Probed<L>) {
        x.to = probe(x.noise);
    }

    fn Compare<L>(_: (), x: Grams<L>) {
        (x.first, x.second) = (x.first - x.second, x.first + x.second);
    }

    /// Takes two squared norms, and gives what to divide each factor by.
    fn Balance<L>(_: (), x: Balanced<L>) {
        let (one, ratio) = (x.first.lit(1.0), (x.first.sqrt() / x.other.sqrt()).sqrt());
        // Veltkamp's splitting, which leaves just the leading bit.
        let spread = ratio * one.lit((1_u64 << 52) as f64 + 1.0);
        let power = spread - (spread - ratio);
        x.first = L::select(power.gt(one.lit(0.0)), power, one);
        x.other = one / x.first;
    }

    fn Change<L>(k: Rate<L>, x: Changed<L>) {
        x.change = (x.change * (-k.rate / x.norm)).zero_unless(x.norm.is_set());
    }

    fn Measure<L>(_: (), x: Measured<L>) {
        x.square = x.value;
    }

    fn Shrink<L>(k: Limit<L>, x: Limited<L>) {
        x.direction = x.direction * (k.norm / x.square.sqrt().max(k.norm));
    }
}
