//! A byte-level GPT: embeddings, transformer blocks, a last norm and soft-capped logits.

mod attention;
mod block;
#[cfg(test)]
mod gradient_checks;
mod layers;
mod matrix;

use surefoot::Result;
use surefoot::ops::{self, Generator};

use attention::Attention;
pub use layers::cross_entropy;
use layers::{
    Watcher, embed, embed_backward, linear, linear_backward, rms_norm, rms_norm_backward, softcap,
    softcap_backward,
};
pub use matrix::Matrix;

const VOCABULARY: usize = 256;

/// The size of a model.
#[derive(Clone, Copy)]
pub struct Config {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    /// The most bytes that the model reads at once.
    pub context: usize,
}

/// A parameter's part in the model, by which an optimizer may treat it.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A table with a row for each byte or position.
    Embedding,
    /// A matrix inside a block, stored as \[out, in\].
    Hidden,
    /// The matrix that gives the logits, stored as \[out, in\].
    Head,
    /// The gain of a norm.
    Vector,
}

/// What is known of a parameter besides its values.
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: Kind,
}

impl Config {
    /// In the order that weights and gradients have everywhere.
    fn parameters(self) -> Vec<Parameter> {
        let Self { layers, width, context, .. } = self;
        let mut parameters = Vec::new();
        let mut add = |name: &str, kind, shape: &[usize]| {
            parameters.push(Parameter { name: name.into(), shape: shape.into(), kind });
        };
        add("tokens", Kind::Embedding, &[VOCABULARY, width]);
        add("positions", Kind::Embedding, &[context, width]);
        for layer in 0..layers {
            add(&format!("blocks.{layer}.norm1"), Kind::Vector, &[width]);
            add(&format!("blocks.{layer}.qkv"), Kind::Hidden, &[3 * width, width]);
            add(&format!("blocks.{layer}.mix"), Kind::Hidden, &[width, width]);
            add(&format!("blocks.{layer}.norm2"), Kind::Vector, &[width]);
            add(&format!("blocks.{layer}.up"), Kind::Hidden, &[4 * width, width]);
            add(&format!("blocks.{layer}.down"), Kind::Hidden, &[width, 4 * width]);
        }
        add("norm", Kind::Vector, &[width]);
        add("head", Kind::Head, &[VOCABULARY, width]);
        parameters
    }
}

impl Parameter {
    /// Whether it is the weight of a linear layer.
    pub fn is_linear(&self) -> bool {
        matches!(self.kind, Kind::Hidden | Kind::Head)
    }

    fn initial_values(&self, generator: &mut Generator) -> Matrix {
        let cols = self.shape[self.shape.len() - 1];
        let (centre, spread) = match self.kind {
            Kind::Vector => (1.0, 0.0),
            Kind::Embedding => (0.0, 0.5),
            Kind::Hidden | Kind::Head => (0.0, 1.0 / (cols as f64).sqrt()),
        };
        let draw = |_| (centre + spread * (2.0 * generator.uniform() - 1.0)) as f32;
        Matrix { data: (0..self.shape.iter().product()).map(draw).collect(), cols }
    }
}

pub struct Model {
    config: Config,
    pub parameters: Vec<Parameter>,
    pub weights: Vec<Matrix>,
}

/// A forward pass: the logits of the byte after each input, and what the backward pass needs.
pub struct Pass<'a> {
    pub logits: Matrix,
    bytes: &'a [u8],
    attention: Attention,
    tapes: Vec<block::Tape>,
    stream: Matrix,
    normed: Matrix,
}

impl Model {
    pub fn new(config: Config, generator: &mut Generator) -> Self {
        let parameters = config.parameters();
        let weights = parameters.iter().map(|p| p.initial_values(generator)).collect();
        Self { config, parameters, weights }
    }

    /// Runs the model on sequences of `length` bytes, laid end to end.
    pub fn forward<'a>(&self, bytes: &'a [u8], length: usize) -> Result<Pass<'a>> {
        let [tokens, positions, blocks @ .., norm, head] = &self.weights[..] else {
            unreachable!()
        };
        let Config { width, heads, .. } = self.config;
        let attention = Attention { length, heads, head_size: width / heads };

        let (mut stream, mut tapes) = (embed(bytes, length, tokens, positions), Vec::new());
        for weights in blocks.as_chunks().0 {
            let (output, tape) = block::forward(weights, attention, stream)?;
            stream = output;
            tapes.push(tape);
        }
        let normed = rms_norm(&stream, norm)?;
        let logits = softcap(&linear(&normed, head)?)?;
        Ok(Pass { logits, bytes, attention, tapes, stream, normed })
    }

    /// The gradient of each weight, given that of the logits. `watch` sees the linear layers from
    /// the last to the first.
    pub fn backward(&self, pass: Pass, d_logits: Matrix, watch: Watcher) -> Result<Vec<Matrix>> {
        let [tokens, positions, blocks @ .., norm, head] = &self.weights[..] else {
            unreachable!()
        };

        let d = softcap_backward(&pass.logits, d_logits);
        let (d, d_head) = linear_backward(&pass.normed, head, &d, watch)?;
        let (mut d, d_norm) = rms_norm_backward(&pass.stream, norm, d)?;
        let mut gradients = vec![d_head, d_norm];
        for (weights, tape) in blocks.as_chunks().0.iter().zip(pass.tapes).rev() {
            let (d_input, d_weights) = block::backward(weights, pass.attention, tape, &d, watch)?;
            d = d_input;
            gradients.extend(d_weights.into_iter().rev());
        }
        let (d_tokens, d_positions) =
            embed_backward(pass.bytes, pass.attention.length, tokens, positions, &d);
        gradients.extend([d_positions, d_tokens]);
        gradients.reverse();
        Ok(gradients)
    }

    /// `prompt`, which is not empty, and `count` more bytes drawn one at a time.
    pub fn write(&self, prompt: &[u8], count: usize, generator: &mut Generator) -> Result<Vec<u8>> {
        const TOP_K: usize = 20;
        const TEMPERATURE: f32 = 0.8;
        let mut text = prompt.to_vec();
        for _ in 0..count {
            let recent = &text[text.len().saturating_sub(self.config.context)..];
            let logits = self.forward(recent, recent.len())?.logits;
            let last = logits.row(recent.len() - 1);
            text.push(ops::sample_top_k(last, TOP_K, TEMPERATURE, generator)? as u8);
        }
        Ok(text)
    }
}
