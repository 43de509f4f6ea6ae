//! Every backward pass against central differences of its forward pass.

use super::layers::*;
use super::*;

fn random(seed: u64, rows: usize, cols: usize, spread: f64) -> Matrix {
    let mut generator = Generator::new(seed);
    let draw = |_| (spread * (2.0 * generator.uniform() - 1.0)) as f32;
    Matrix { data: (0..rows * cols).map(draw).collect(), cols }
}

/// The loss whose gradient with respect to `y` is `dy`.
fn weighted_sum(y: Result<Matrix>, dy: &Matrix) -> f64 {
    y.unwrap().data.iter().zip(&dy.data).map(|(&y, &dy)| f64::from(y) * f64::from(dy)).sum()
}

/// Checks every element of `gradient`, to 0.5% of the largest. `step` suits the scale of `x`.
#[track_caller]
fn check(x: &Matrix, gradient: &Matrix, step: f32, mut loss: impl FnMut(&Matrix) -> f64) {
    assert_eq!((gradient.height(), gradient.cols), (x.height(), x.cols));
    let largest = gradient.data.iter().fold(0.0, |largest, g| g.abs().max(largest));
    assert!(largest > 0.0);
    let mut moved = x.clone();
    for (index, &claimed) in gradient.data.iter().enumerate() {
        let [above, below] = [step, -step].map(|step| {
            moved.data[index] = x.data[index] + step;
            loss(&moved)
        });
        moved.data[index] = x.data[index];
        let measured = (above - below) as f32 / (2.0 * step);
        assert!((measured - claimed).abs() <= 5e-3 * largest, "{index}: {claimed}, not {measured}");
    }
}

#[test]
fn embedding() {
    let (tokens, positions) = (random(1, 5, 3, 1.0), random(2, 4, 3, 1.0));
    let (bytes, dy) = ([4, 0, 4, 1, 4, 0], random(3, 6, 3, 1.0));
    let (d_tokens, d_positions) = embed_backward(&bytes, 3, &tokens, &positions, &dy);
    check(&tokens, &d_tokens, 0.01, |t| weighted_sum(Ok(embed(&bytes, 3, t, &positions)), &dy));
    check(&positions, &d_positions, 0.01, |p| weighted_sum(Ok(embed(&bytes, 3, &tokens, p)), &dy));
}

#[test]
fn linear_layer() {
    let (x, weight, dy) = (random(1, 3, 4, 1.0), random(2, 5, 4, 1.0), random(3, 3, 5, 1.0));
    let (dx, d_weight) = linear_backward(&x, &weight, &dy, &mut |_, _| {}).unwrap();
    check(&x, &dx, 0.01, |x| weighted_sum(linear(x, &weight), &dy));
    check(&weight, &d_weight, 0.01, |weight| weighted_sum(linear(&x, weight), &dy));
}

#[test]
fn norm() {
    let (x, gain, dy) = (random(1, 3, 5, 3.0), random(2, 1, 5, 2.0), random(3, 3, 5, 1.0));
    let (dx, d_gain) = rms_norm_backward(&x, &gain, dy.clone()).unwrap();
    check(&x, &dx, 0.01, |x| weighted_sum(rms_norm(x, &gain), &dy));
    check(&gain, &d_gain, 0.01, |gain| weighted_sum(rms_norm(&x, gain), &dy));
}

#[test]
fn activation() {
    let (mut x, dy) = (random(1, 4, 16, 4.0), random(2, 4, 16, 1.0));
    x.data[..4].copy_from_slice(&[0.0, 1e-45, -30.0, 30.0]);
    let dx = gelu_backward(&x, &gelu(&x).unwrap(), dy.clone());
    check(&x, &dx, 0.01, |x| weighted_sum(gelu(x), &dy));
}

#[test]
fn cap() {
    let (x, dy) = (random(1, 4, 8, 60.0), random(2, 4, 8, 1.0));
    let dx = softcap_backward(&softcap(&x).unwrap(), dy.clone());
    check(&x, &dx, 0.1, |x| weighted_sum(softcap(x), &dy));
}

#[test]
fn loss() {
    let (logits, targets) = (random(1, 3, 6, 3.0), [5, 0, 2]);
    let (_, gradient) = cross_entropy(&logits, &targets, 0.25).unwrap();
    check(&logits, &gradient, 0.01, |x| 0.25 * cross_entropy(x, &targets, 1.0).unwrap().0);
}

#[test]
fn self_attention() {
    let attention = Attention { length: 4, heads: 2, head_size: 3 };
    let (qkv, dy) = (random(1, 8, 18, 1.5), random(2, 8, 6, 1.0));
    let d_qkv = attention.backward(&qkv, &attention.forward(&qkv).unwrap().1, &dy).unwrap();
    check(&qkv, &d_qkv, 0.01, |qkv| weighted_sum(attention.forward(qkv).map(|(y, _)| y), &dy));
}

fn tiny_model() -> Model {
    Model::new(Config { layers: 2, width: 8, heads: 2, context: 4 }, &mut Generator::new(1))
}

#[test]
fn whole_model() {
    let (mut model, inputs, targets) = (tiny_model(), b"to be or", b"o be or ");
    let pass = model.forward(inputs, 4).unwrap();
    let (_, d_logits) = cross_entropy(&pass.logits, targets, 1.0).unwrap();
    let mut products = Vec::new();
    let mut watch = |x: &Matrix, dy: &Matrix| {
        products.push(Matrix::product(dy.view().t(), x.view()).unwrap().data.clone());
    };
    let gradients = model.backward(pass, d_logits, &mut watch).unwrap();
    let linear = model.parameters.iter().zip(&gradients).filter(|(p, _)| p.is_linear());
    assert!(linear.map(|(_, gradient)| &gradient.data).rev().eq(&products));
    assert_eq!(gradients.len(), model.weights.len());
    for (index, gradient) in gradients.iter().enumerate() {
        let weight = model.weights[index].clone();
        check(&weight, gradient, 0.005, |weight| {
            model.weights[index] = weight.clone();
            cross_entropy(&model.forward(inputs, 4).unwrap().logits, targets, 1.0).unwrap().0
        });
        model.weights[index] = weight;
    }
}

#[test]
fn logits_depend_only_on_earlier_bytes_of_their_own_sequence() {
    let model = tiny_model();
    let [a, b] = [b"abcdefgh", b"abXdefgh"].map(|bytes| model.forward(bytes, 4).unwrap().logits);
    let changed: Vec<usize> = (0..8).filter(|&row| a.row(row) != b.row(row)).collect();
    assert_eq!(changed, [2, 3]);
}
