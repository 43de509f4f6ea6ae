//! Sparse logistic regression by L-BFGS with an L1 penalty.
//!
//! `cargo run --release -p surefoot --example logistic_regression`

use surefoot::lbfgs::{Lbfgs, Solver};

const FEATURES: usize = 8;

struct Example {
    /// The first is always 1, which makes its weight the intercept.
    features: [f64; FEATURES],
    label: bool,
}

fn score(weights: &[f64], features: &[f64]) -> f64 {
    weights.iter().zip(features).map(|(weight, feature)| weight * feature).sum()
}

fn sigmoid(score: f64) -> f64 {
    1.0 / (1.0 + libm::exp(-score))
}

/// The mean log loss and its gradient. The solver adds the penalty.
fn log_loss(examples: &[Example], weights: &[f64], gradient: &mut [f64]) -> f64 {
    let (share, mut loss) = (1.0 / examples.len() as f64, 0.0);
    gradient.fill(0.0);
    for Example { features, label } in examples {
        let (score, label) = (score(weights, features), f64::from(*label));
        loss += share * (score.max(0.0) + libm::log1p(libm::exp(-score.abs())) - label * score);
        let error = share * (sigmoid(score) - label);
        gradient.iter_mut().zip(features).for_each(|(slope, feature)| *slope += error * feature);
    }
    loss
}

/// Stands in for your data: labels that depend on three of the features.
fn examples(truth: &[f64; FEATURES]) -> Vec<Example> {
    let mut state = 1_u64;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state as f64 / u64::MAX as f64
    };
    let example = |_| {
        let features = std::array::from_fn(|i| if i == 0 { 1.0 } else { 4.0 * uniform() - 2.0 });
        Example { features, label: uniform() < sigmoid(score(truth, &features)) }
    };
    (0..5000).map(example).collect()
}

fn main() -> surefoot::Result<()> {
    let truth = [0.5, 2.0, 0.0, 0.0, -1.0, 0.0, 0.0, 0.7];
    let examples = examples(&truth);

    let mut penalty = [0.015; FEATURES];
    penalty[0] = 0.0;
    let mut solver = Solver::new(Lbfgs::new(), &[0.0; FEATURES])?.with_l1(&penalty)?;
    let reason = solver.minimize(|weights, gradient| log_loss(&examples, weights, gradient))?;

    println!("After {} evaluations, {reason}.", solver.evaluations());
    println!("fitted {:5.2?}\ntruth  {truth:5.2?}", solver.x());
    Ok(())
}
