//! K-FAC's layers, and what has been observed of them since the last step.

use std::collections::HashMap;

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, ensure, error};

use super::Optimizer;
use crate::engine::{Action, Counters, Form, LayerTask, Observation, Sums};
use crate::param::Checked;
use crate::{Algorithm, Tensor};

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
pub(super) struct Layers(HashMap<String, (Layer, Option<Pending>)>);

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
    /// The layer of each parameter that is a layer's weight. It is empty if there are none at all.
    pub fn in_step<'g>(
        &self,
        params: &[Checked<'_>],
        action: Action,
        algorithm_of: impl Fn(&str) -> &'g Algorithm,
    ) -> Result<Vec<Option<LayerTask<'_>>>> {
        if action != Action::Step {
            return Ok(Vec::new());
        }
        let names = params.iter().map(|param| &*param.name);
        if self.0.is_empty() {
            ensure!(
                names.clone().all(|name| algorithm_of(name).as_kfac().is_none()),
                InvalidOption,
                "kfac has no layers: name them with Optimizer::with_layer, and observe them"
            );
            return Ok(Vec::new());
        }
        let positions: HashMap<_, _> = names.clone().zip(0..).collect();
        Ok(names.map(|name| self.task(name, &positions)).collect())
    }

    fn task(&self, weight: &str, positions: &HashMap<&str, usize>) -> Option<LayerTask<'_>> {
        let (layer, pending) = self.0.get(weight)?;
        let sums = pending.as_ref().filter(|pending| pending.rows > 0.0).map(|pending| {
            let &Pending { ref buffers, widths, rows, examples, loss_scale } = pending;
            let tensors = buffers.each_ref().map(Buffer::tensor);
            Sums { tensors, widths, rows, examples, loss_scale }
        });
        let bias = layer.bias.as_deref().and_then(|name| positions.get(name).copied());
        Some(LayerTask::new(layer.form(), bias, sums))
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
            others.any(|(other, _)| other.weight == *name || other.bias.as_ref() == Some(name))
        };
        let twice = layer.bias.as_ref().filter(|&bias| *bias == layer.weight || is_taken(bias));
        if let Some(name) = twice.or(Some(&layer.weight).filter(|name| is_taken(name))) {
            return Err(error!(InvalidOption, "it is already part of a layer").in_parameter(name));
        }
        self.layers.0.insert(layer.weight.clone(), (layer, None));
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
        for pending in self.layers.0.values_mut().filter_map(|(_, pending)| pending.as_mut()) {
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
        let (loss_scale, group) =
            (self.loss_scale(), self.group_of.get(weight).copied().unwrap_or(0));
        let Some((layer, pending)) = self.layers.0.get_mut(weight) else {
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
        let shapes = form.wanted_sums(&self.groups[group].algorithm, widths, counters)?;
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
