//! NorMuon (Li et al. 2025): Muon, with a step of about one length for each output.
//!
//! ```text
//! O = Muon's direction
//! v = beta2 * v + (1 - beta2) * mean(O^2)      for each output
//! D = O / (sqrt(v) + 1e-10),  scaled to the norm of O
//! ```

use super::muon::{LrAdjustment, Stages, muon_options};
use super::newton_schulz::{FINITE, MUON, NewtonSchulz, STEPS};
use super::prelude::*;
use super::sweeps::{flush, multiply, ratio_of_roots};
use super::unfolding::Unfolding;

muon_options! {
    /// [`Muon`](crate::Muon), with each output's step divided by its running root mean square (Li et
    /// al. 2025). That takes one more number for each output.
    pub struct NorMuon
        as "NorMuon(lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn=None)"
        with momentum 0.95
    {
        /// The decay rate of each output's mean square.
        beta2: f64 = 0.95, DECAY;
    }
}

const MEAN_SQUARES: &str = "output_mean_squares";
/// The direction's entries do not depend on the gradient's scale, so this need not either.
const EPS: f64 = 1e-10;

impl Method for NorMuon {
    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        self.stages(shape).check()
    }

    fn sharding(&self, shape: &[usize]) -> Sharding {
        self.stages(shape).unfolding.sharding(false)
    }

    fn layout_options(&self) -> &'static [&'static str] {
        &["stack_axes", "output_axis"]
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        let unfolding = self.stages(slots.shape).unfolding;
        slots.moment("momentum_buffer");
        slots.exact(MEAN_SQUARES, &[unfolding.stack() * unfolding.outputs]);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let (stages, dtype) = (self.stages(step.weight.shape()), step.dtype());
        let unfolding = &stages.unfolding;
        let matrices = unfolding.scratch(step.program, dtype);
        let mean_squares =
            step.view(MEAN_SQUARES).reshape(&[unfolding.stack(), unfolding.outputs, 1]);
        stages.average(step, &matrices);
        stages.finish(step, &matrices, |program, outputs, direction| {
            let is_transposed = unfolding.axis_of_outputs() == 2;
            let (rows, columns) = program.margins(&direction);
            let mean_square = mean_squares.narrow(1, outputs);
            let sums = if is_transposed { columns } else { rows }.reshape(mean_square.shape());
            let factors = self.factors(program, &mean_square, &sums, unfolding.inputs());
            let normalised = program.scratch(dtype, direction.shape());
            multiply(
                program,
                &normalised,
                &direction,
                &if is_transposed { factors.t() } else { factors },
            );
            normalised
        });
    }
}

impl NorMuon {
    /// Takes in the sum of squares of each output's step, and gives what to multiply that step by.
    fn factors(
        &self,
        program: &mut Program,
        mean_square: &View,
        sums: &View,
        inputs: usize,
    ) -> View {
        let (dtype, shape) = (mean_square.dtype(), mean_square.shape());
        let [before, after] = [(); 2].map(|()| program.scratch(Dtype::F64, shape));
        let [inverses, factors] = [(); 2].map(|()| program.scratch(dtype, shape));
        let k = Averaging { beta2: self.beta2, rate: (1.0 - self.beta2) / inputs as f64, eps: EPS };
        let x = Outputs {
            mean_square: mean_square.into(),
            sum: sums.into(),
            inverse: (&inverses).into(),
            length_before: (&before).into(),
            length_after: (&after).into(),
        };
        program.sweep::<Normalise>(Dtype::F64, k, x);
        flush(program, mean_square);
        let [before, after] = [before, after].map(|lengths| program.margins(&lengths).1);
        let ratio = ratio_of_roots(program, dtype, (before.into(), 0.0), &after, 0.0);
        multiply(program, &factors, &inverses, &ratio);
        factors
    }
}

fields! {
    struct Averaging { beta2, rate, eps }
    struct Outputs { mean_square: Update, sum: Read, inverse: Write, length_before: Write, length_after: Write }
}

formulas! {
    fn Normalise<L>(k: Averaging<L>, x: Outputs<L>) {
        x.mean_square = x.mean_square.mul_add(k.beta2, x.sum * k.rate);
        x.inverse = x.sum.lit(1.0) / (x.mean_square.sqrt() + k.eps);
        x.length_before = x.sum.sqrt();
        x.length_after = x.length_before * x.inverse;
    }
}
