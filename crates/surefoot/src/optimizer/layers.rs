//! K-FAC's layers, and what has been observed of them since the last step.

use indexmap::IndexMap;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, ensure, error};

use super::Optimizer;
use crate::Tensor;
use crate::engine::{Counters, Form, Observation, StepPlan, Sums, kfac_options};

/// A weight, and perhaps a bias, that compute `y = W a + b`. [`Kfac`](crate::Kfac) steps them as one.
///
/// The weight's first axis holds the outputs, and the others are flattened into the inputs. So a
/// convolution is a layer whose inputs are its patches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Layer {
    weight: String,
    bias: Option<String>,
    transposed: bool,
}

impl Layer {
    /// The layer with the weight of this name, and no bias.
    pub fn new(weight: impl Into<String>) -> Self {
        Self { weight: weight.into(), bias: None, transposed: false }
    }

    /// Names the bias.
    pub fn bias(self, name: impl Into<String>) -> Self {
        Self { bias: Some(name.into()), ..self }
    }

    /// Says that the weight's last axis holds the outputs, as in GPT-2.
    pub fn transposed(self, transposed: bool) -> Self {
        Self { transposed, ..self }
    }

    fn form(&self) -> Form {
        Form { has_bias: self.bias.is_some(), transposed: self.transposed }
    }
}

/// Every layer, by the name of its weight.
#[derive(Debug, Default)]
pub(super) struct Layers(IndexMap<String, Entry>);

#[derive(Debug)]
struct Entry {
    layer: Layer,
    pending: Option<Pending>,
    /// Where its weight and its bias are among the parameters of the step that is under way.
    positions: [Option<usize>; 2],
}

/// With no rows, the buffers are left from an earlier step.
#[derive(Debug)]
struct Pending {
    buffers: [Buffer; 2],
    widths: [usize; 2],
    rows: f64,
    examples: f64,
    loss_scale: f64,
}

impl Layers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn form_of(&self, weight: &str) -> Option<Form> {
        self.0.get(weight).map(|entry| entry.layer.form())
    }

    /// Finds each layer's weight and bias among the parameters of a step.
    pub fn locate(&mut self, position_of: impl Fn(&str) -> Option<usize>) {
        for Entry { layer, positions, .. } in self.0.values_mut() {
            *positions = [position_of(&layer.weight), layer.bias.as_deref().and_then(&position_of)];
        }
    }

    /// Adds those whose weights were found.
    pub fn add_to<'a>(&'a self, plan: &mut StepPlan<'a>) -> Result<()> {
        for Entry { pending, positions, .. } in self.0.values() {
            let [Some(weight), bias] = *positions else { continue };
            let sums = pending.as_ref().filter(|pending| pending.rows > 0.0).map(|pending| {
                let &Pending { ref buffers, widths, rows, examples, loss_scale } = pending;
                Sums {
                    tensors: buffers.each_ref().map(Buffer::tensor),
                    widths,
                    rows,
                    examples,
                    loss_scale,
                }
            });
            plan.add_layer(weight, bias, sums)?;
        }
        Ok(())
    }
}

impl Optimizer {
    /// Tells [`Kfac`](crate::Kfac) of a layer. Like the guard, layers are not part of a checkpoint.
    pub fn with_layer(mut self, layer: Layer) -> Result<Self> {
        self.add_layer(layer)?;
        Ok(self)
    }

    /// As [`with_layer`](Self::with_layer), in mid-run.
    pub fn add_layer(&mut self, layer: Layer) -> Result<()> {
        let is_taken = |name: &String| {
            let mut others = self.layers.0.values();
            others.any(|Entry { layer: other, .. }| {
                other.weight == *name || other.bias.as_ref() == Some(name)
            })
        };
        let twice = layer.bias.as_ref().filter(|&bias| *bias == layer.weight || is_taken(bias));
        if let Some(name) = twice.or(Some(&layer.weight).filter(|name| is_taken(name))) {
            return Err(error!(InvalidOption, "it is already part of a layer").in_parameter(name));
        }
        self.layers
            .0
            .insert(layer.weight.clone(), Entry { layer, pending: None, positions: [None; 2] });
        Ok(())
    }

    /// Shows [`Kfac`](crate::Kfac) one pass through the layer with this weight.
    ///
    /// `inputs` is `[rows, inputs]`, with a row for each example, token or patch. `output_grads` is
    /// `[rows, outputs]`: the gradient, at the layer's outputs, of the same loss that the weight's
    /// gradient comes from, loss scale included. `examples` is how many of that loss's terms this
    /// pass adds: `rows` for a plain batch or for tokens, the number of images for a convolution,
    /// and 0 for a second pass of the same examples.
    ///
    /// Observations add up until a step is applied or found not to be finite. They are not saved in
    /// checkpoints. Those that `factor_frequency` has no use for are ignored, at no cost.
    pub fn observe(
        &mut self,
        weight: &str,
        inputs: Tensor<'_>,
        output_grads: Tensor<'_>,
        examples: usize,
    ) -> Result<()> {
        self.add_observation(weight, inputs, output_grads, examples)
            .map_err(|error| error.in_parameter(weight))
    }

    /// Forgets what has been observed since the last step, as for a batch that is given up.
    pub fn clear_observations(&mut self) {
        for pending in self.layers.0.values_mut().filter_map(|entry| entry.pending.as_mut()) {
            (pending.rows, pending.examples) = (0.0, 0.0);
        }
    }

    fn add_observation(
        &mut self,
        weight: &str,
        inputs: Tensor<'_>,
        output_grads: Tensor<'_>,
        examples: usize,
    ) -> Result<()> {
        let (loss_scale, group) = (self.loss_scale(), self.group_number(weight));
        let Some(Entry { layer, pending, .. }) = self.layers.0.get_mut(weight) else {
            return Err(error!(InvalidInput, "it is not the weight of a layer"));
        };
        let (form, device, dtype) = (layer.form(), inputs.device(), inputs.dtype().computed_in());
        // One scale for all of a step's sums, even if a checkpoint changes the guard's meanwhile.
        let held = pending.as_ref().filter(|pending| pending.rows > 0.0);
        let loss_scale = held.map_or(loss_scale, |held| held.loss_scale);
        let observation = Observation { inputs, output_grads, has_bias: form.has_bias, loss_scale };
        let (rows, widths) = observation.size()?;
        if let Some(Pending { widths: earlier, .. }) = held {
            ensure!(
                widths == *earlier,
                InvalidInput,
                "it was observed with {earlier:?} inputs and outputs, and now with {widths:?}"
            );
        }

        let new = Counters::default();
        let counters = self.store.states.get(weight).map_or(&new, |state| &state.counters);
        let shapes =
            form.wanted_sums(kfac_options(&self.groups[group].algorithm)?, widths, counters);
        let Some(shapes) = shapes.filter(|_| rows > 0) else { return Ok(()) };
        let is_reusable = |pending: &Pending| {
            let mut sums = pending.buffers.iter().map(Buffer::tensor).zip(&shapes);
            sums.all(|(sum, shape)| {
                (sum.dtype(), sum.shape(), sum.place()) == (dtype, &shape[..], device.id())
            })
        };
        let pending = match pending {
            Some(pending) if pending.rows > 0.0 || is_reusable(pending) => pending,
            _ => {
                let [first, second] = shapes.map(|shape| Buffer::zeros(device, dtype, &shape));
                let buffers = [first?, second?];
                pending.insert(Pending { buffers, widths, rows: 0.0, examples: 0.0, loss_scale })
            }
        };

        let sums = pending.buffers.each_mut().map(Buffer::tensor_mut);
        self.engine.observe(sums, observation, pending.rows == 0.0)?;
        (pending.widths, pending.loss_scale) = (widths, loss_scale);
        pending.rows += rows as f64;
        pending.examples += examples as f64;
        Ok(())
    }
}
