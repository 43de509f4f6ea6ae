//! A batch's sums of outer products. Like a gradient they are no part of the state: they add up
//! until a step, and reach the factors only if that is applied.

use surefoot_kernels::device::ProductForm;
use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::{Program, Runner, View};

use super::factor::{columns_by_block, is_stack_for, padded_len};
use crate::Tensor;
use crate::matrix::sweeps::fill;
use crate::options::POSITIVE;
use crate::rules::prelude::*;

/// Rows pass through scratch of about this many elements, however large the batch is.
const SCRATCH: usize = 1 << 22;
/// With fewer rows than this, a product would spend its time on loading and storing the sums.
const MIN_ROWS: usize = 256;

/// All that has been observed of a layer since the last step.
pub struct Sums<'a> {
    /// Of the inputs and of the output gradients, each shaped like its factor.
    pub tensors: [Tensor<'a>; 2],
    /// The numbers of inputs and outputs.
    pub widths: [usize; 2],
    /// How many rows they add up. It is more than 0.
    pub rows: f64,
    /// How many terms the loss is the mean of.
    pub examples: f64,
    /// The part of the guard's loss scale that has already been taken out.
    pub loss_scale: f64,
}

impl Sums<'_> {
    /// What turns each sum into its factor. Output gradients are unscaled and clipped as the
    /// step's gradients are, so that both belong to the same loss.
    pub(crate) fn multipliers(&self, scale: GradientScale<f64>) -> [f64; 2] {
        let by = self.loss_scale * scale.unscale * scale.clip;
        [1.0 / self.rows, self.examples * by * by]
    }
}

/// One pass through a layer.
pub struct Observation<'a> {
    /// `[rows, inputs]`.
    pub inputs: Tensor<'a>,
    /// `[rows, outputs]`.
    pub output_grads: Tensor<'a>,
    /// Whether to extend the inputs by a 1.
    pub has_bias: bool,
    /// Divides the gradients. That comes before squaring, so a large scale does not overflow.
    pub loss_scale: f64,
}

impl<'a> Observation<'a> {
    /// The number of rows, and those of inputs and outputs. Refuses tensors that do not go together.
    pub fn size(&self) -> Result<(usize, [usize; 2])> {
        let (a, dy) = (&self.inputs, &self.output_grads);
        ensure!(
            (a.dtype().computed_in(), a.place()) == (dy.dtype().computed_in(), dy.place()),
            InvalidInput,
            "its inputs are {} on {}, but its output gradients {} on {}",
            a.dtype(),
            a.place(),
            dy.dtype(),
            dy.place()
        );
        match (a.shape(), dy.shape()) {
            (&[rows, inputs], &[same, outputs]) if rows == same => Ok((rows, [inputs, outputs])),
            (a, dy) => Err(surefoot_kernels::error!(
                InvalidInput,
                "its inputs and output gradients must be matrices of one height, not {a:?} and {dy:?}"
            )),
        }
    }

    /// Adds this to `sums`, or for the first observation overwrites them.
    pub(crate) fn add_to(
        self,
        runner: &mut Runner,
        sums: [Tensor<'a>; 2],
        is_first: bool,
    ) -> Result<()> {
        POSITIVE.check("the loss scale", &self.loss_scale)?;
        self.size()?;
        let [of_inputs, of_outputs] = sums;
        let mut sides = [
            ([of_inputs, self.inputs], self.has_bias, 1.0),
            ([of_outputs, self.output_grads], false, self.loss_scale),
        ];
        let mut run = runner.start();
        for (key, (tensors, extend, scale)) in (0..).zip(&mut sides) {
            check_sum(tensors, *extend)?;
            run.call(key, tensors, |program, views| {
                add_outer_products(program, (&views[0], &views[1]), *extend, *scale, is_first);
            });
        }
        run.execute().map(drop)
    }
}

fn check_sum([sum, rows]: &[Tensor<'_>; 2], extend: bool) -> Result<()> {
    let width = rows.shape()[1];
    ensure!(
        is_stack_for(width + usize::from(extend), sum.shape())
            && (sum.dtype(), sum.place()) == (rows.dtype().computed_in(), rows.place())
            && sum.is_writable()
            && sum.region().layout.is_dense(),
        InvalidInput,
        "rows of {width} {} on {} do not fit a factor of {} {:?} on {}",
        rows.dtype(),
        rows.place(),
        sum.dtype(),
        sum.shape(),
        sum.place()
    );
    Ok(())
}

fn add_outer_products(
    program: &mut Program,
    (sum, rows): (&View, &View),
    extend: bool,
    scale: f64,
    is_first: bool,
) {
    let (height, width) = (rows.shape()[0], rows.shape()[1]);
    let len = width + usize::from(extend);
    let (dtype, padded) = (sum.dtype(), padded_len(sum.shape()));
    let band = (SCRATCH / padded).max(MIN_ROWS);
    let scratch = program.scratch(dtype, &[band.min(height), padded]);
    for (columns, value) in [(width..len, 1.0), (len..padded, 0.0)] {
        if !columns.is_empty() && height > 0 {
            fill(program, &scratch.narrow(1, columns), value);
        }
    }
    for start in (0..height).step_by(band) {
        let from = rows.narrow(0, start..height.min(start + band));
        let to = scratch.narrow(0, 0..from.shape()[0]);
        let x = Scaled { to: to.narrow(1, 0..width).into(), from: from.into() };
        program.sweep::<Scale>(dtype, Multiplier { by: 1.0 / scale }, x);

        let (blocks, beta) = (columns_by_block(&to, sum), flag(start > 0 || !is_first));
        program.product(sum, &blocks.t(), &blocks, ProductForm { beta, ..ProductForm::SYMMETRIC });
    }
}

fields! {
    struct Multiplier { by }
    struct Scaled { to: Write, from: Read }
}

formulas! {
    fn Scale<L>(k: Multiplier<L>, x: Scaled<L>) {
        x.to = x.from * k.by;
    }
}
