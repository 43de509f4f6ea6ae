//! Runs one leg of a run in plain Rust, for the Python tests that hand a run between fronts.
//!
//! It reads a [`Leg`] as JSON, and prints the new weights or else an error, as JSON too.

use std::error::Error;
use std::path::PathBuf;

use serde::Deserialize;
use surefoot::{
    Algorithm, Dtype, DynamicLossScale, Guard, Layer, Optimizer, Param, Rounding, Schedule, Tensor,
    bf16, f16,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Leg {
    algorithm: Algorithm,
    #[serde(default)]
    groups: Vec<(Vec<String>, Algorithm)>,
    /// The limit of a guard with a dynamic loss scale.
    max_norm: Option<f64>,
    #[serde(default)]
    rounding: Rounding,
    #[serde(default)]
    /// `bfloat16` or `8bit`.
    state_dtype: Option<String>,
    #[serde(default)]
    seed: u64,
    /// The factor of each step, from the run's first.
    schedule: Option<Vec<f64>>,
    load: Option<PathBuf>,
    save: PathBuf,
    weights: Vec<Weight>,
    /// For each step, each weight's gradient, if it has one. In these, `null` is NaN.
    steps: Vec<Vec<Option<Vec<Option<f64>>>>>,
    /// For each step, the two rows that K-FAC's layer `fc` takes in, and their output gradients.
    observations: Option<Vec<[Vec<f32>; 2]>>,
}

#[derive(Deserialize)]
struct Weight {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    values: Vec<f64>,
}

macro_rules! numbers {
    ($($variant:ident($type:ty) = $name:literal, $narrow:expr;)+) => {
        enum Numbers {
            $($variant(Vec<$type>),)+
        }

        impl Numbers {
            fn new(dtype: &str, values: impl Iterator<Item = f64>) -> Self {
                match dtype {
                    $($name => Self::$variant(values.map($narrow).collect()),)+
                    _ => panic!("there is no dtype {dtype}"),
                }
            }

            fn values(&self) -> Vec<f64> {
                match self {
                    $(Self::$variant(all) => all.iter().map(|&value| value.into()).collect(),)+
                }
            }

            fn param<'a>(&'a mut self, of: &'a Weight, grad: &'a Self) -> Param<'a> {
                match (self, grad) {
                    $((Self::$variant(weight), Self::$variant(grad)) => {
                        Param::new(&of.name, &of.shape, weight, grad)
                    })+
                    _ => unreachable!("a gradient has its weight's dtype"),
                }
            }
        }
    };
}

numbers! {
    F64(f64) = "float64", |x| x;
    F32(f32) = "float32", |x| x as f32;
    Bf16(bf16) = "bfloat16", |x| bf16::from_f32(x as f32);
    F16(f16) = "float16", |x| f16::from_f32(x as f32);
}

impl Leg {
    fn optimizer(&self) -> surefoot::Result<Optimizer> {
        let mut optimizer = Optimizer::new(self.algorithm.clone())?
            .with_rounding(self.rounding)
            .with_seed(self.seed);
        if let Some(name) = &self.state_dtype {
            optimizer =
                optimizer.with_state_dtype(if name == "8bit" { Dtype::U8 } else { Dtype::Bf16 })?;
        }
        for (names, algorithm) in &self.groups {
            optimizer.add_group(names, algorithm.clone())?;
        }
        if let Some(limit) = self.max_norm {
            let guard = Guard::new().max_norm(limit).dynamic_loss_scale(DynamicLossScale::new());
            optimizer = optimizer.with_guard(guard)?;
        }
        if let Some(factors) = &self.schedule {
            let parts = factors.iter().map(|&factor| Ok((1, Schedule::constant(factor)?)));
            let parts = parts.collect::<surefoot::Result<Vec<_>>>()?;
            optimizer = optimizer.with_schedule(Schedule::sequence(parts)?);
        }
        if self.observations.is_some() {
            optimizer.add_layer(Layer::new("fc.weight").bias("fc.bias"))?;
        }
        if let Some(path) = &self.load {
            optimizer.load(path)?;
        }
        Ok(optimizer)
    }

    fn params<'a>(
        &'a self,
        weights: &'a mut [Numbers],
        grads: &'a [Option<Numbers>],
    ) -> impl Iterator<Item = Param<'a>> {
        let all = self.weights.iter().zip(weights).zip(grads);
        all.filter_map(|((of, weight), grad)| Some(weight.param(of, grad.as_ref()?)))
    }

    fn run(&self) -> surefoot::Result<serde_json::Value> {
        let mut optimizer = self.optimizer()?;
        let start = |weight: &Weight| Numbers::new(&weight.dtype, weight.values.iter().copied());
        let mut weights: Vec<_> = self.weights.iter().map(start).collect();
        for (index, step) in self.steps.iter().enumerate() {
            if let Some(observations) = &self.observations {
                let [inputs, grads] = observations[index]
                    .each_ref()
                    .map(|it| Tensor::from_slice(&[2, it.len() / 2], it));
                optimizer.observe("fc.weight", inputs?, grads?, 2)?;
            }
            let scaled = |value: &Option<f64>| value.unwrap_or(f64::NAN) * optimizer.loss_scale();
            let grads = self.weights.iter().zip(step).map(|(weight, grad)| {
                grad.as_ref().map(|grad| Numbers::new(&weight.dtype, grad.iter().map(scaled)))
            });
            let grads: Vec<_> = grads.collect();
            optimizer.update_hessian_from_grads(self.params(&mut weights, &grads), 1.0)?;
            optimizer.step(self.params(&mut weights, &grads))?;
        }
        optimizer.save(&self.save)?;
        Ok(weights.iter().map(Numbers::values).collect())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let leg: Leg = serde_json::from_reader(std::io::stdin().lock())?;
    println!("{}", leg.run().unwrap_or_else(|error| error.to_string().into()));
    Ok(())
}
