//! A transformer block: attention, then a two-layer network, each added to the stream that it reads.

use surefoot::Result;

use super::attention::Attention;
use super::layers::{
    Watcher, gelu, gelu_backward, linear, linear_backward, rms_norm, rms_norm_backward,
};
use super::matrix::Matrix;

/// A block's weights or their gradients: norm1, qkv, mix, norm2, up and down.
pub type Weights = [Matrix; 6];

/// What the backward pass needs of the forward one.
pub struct Tape {
    input: Matrix,
    normed1: Matrix,
    qkv: Matrix,
    attention_weights: Vec<Matrix>,
    attended: Matrix,
    middle: Matrix,
    normed2: Matrix,
    hidden: Matrix,
    activated: Matrix,
}

pub fn forward(weights: &Weights, attention: Attention, input: Matrix) -> Result<(Matrix, Tape)> {
    let [norm1, to_qkv, mix, norm2, up, down] = weights;

    let normed1 = rms_norm(&input, norm1)?;
    let qkv = linear(&normed1, to_qkv)?;
    let (attended, attention_weights) = attention.forward(&qkv)?;
    let mut middle = linear(&attended, mix)?;
    middle += &input;

    let normed2 = rms_norm(&middle, norm2)?;
    let hidden = linear(&normed2, up)?;
    let activated = gelu(&hidden)?;
    let mut output = linear(&activated, down)?;
    output += &middle;

    let tape = Tape {
        input,
        normed1,
        qkv,
        attention_weights,
        attended,
        middle,
        normed2,
        hidden,
        activated,
    };
    Ok((output, tape))
}

pub fn backward(
    weights: &Weights,
    attention: Attention,
    tape: Tape,
    d_output: &Matrix,
    watch: Watcher,
) -> Result<(Matrix, Weights)> {
    let [norm1, to_qkv, mix, norm2, up, down] = weights;

    let (d, d_down) = linear_backward(&tape.activated, down, d_output, watch)?;
    let d = gelu_backward(&tape.hidden, &tape.activated, d);
    let (d, d_up) = linear_backward(&tape.normed2, up, &d, watch)?;
    let (mut d_middle, d_norm2) = rms_norm_backward(&tape.middle, norm2, d)?;
    d_middle += d_output;

    let (d, d_mix) = linear_backward(&tape.attended, mix, &d_middle, watch)?;
    let d = attention.backward(&tape.qkv, &tape.attention_weights, &d)?;
    let (d, d_to_qkv) = linear_backward(&tape.normed1, to_qkv, &d, watch)?;
    let (mut d_input, d_norm1) = rms_norm_backward(&tape.input, norm1, d)?;
    d_input += &d_middle;

    Ok((d_input, [d_norm1, d_to_qkv, d_mix, d_norm2, d_up, d_down]))
}
