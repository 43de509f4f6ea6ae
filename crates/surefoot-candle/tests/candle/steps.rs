//! What a step does to the variables.

use candle_core::{Module, WithDType};
use candle_nn::{Linear, ParamsAdamW};
use surefoot::{
    AdamW, AdamWScheduleFree, Element, Guard, Kfac, Layer, Param, Schedule, Sgd, Sophia, bf16, f16,
};

use super::*;

/// Fits a network of two layers through candle's trait, and returns its weights after each step.
fn fit<O: candle_nn::Optimizer>(config: O::Config) -> Result<Vec<f64>> {
    let shapes: [&[usize]; 4] = [&[8, 3], &[8], &[2, 8], &[2]];
    let vars: Vec<_> = (0..).zip(shapes).map(|(i, shape)| variable(i, shape, DType::F32)).collect();
    let [first, second] = [0, 2]
        .map(|i| Linear::new(vars[i].as_tensor().clone(), Some(vars[i + 1].as_tensor().clone())));
    let (x, y) = (random(4, (16, 3), DType::F32), random(5, (16, 2), DType::F32));
    let (mut optimizer, mut path) = (O::new(vars.clone(), config)?, Vec::new());
    for step in 1..=200 {
        if step % 50 == 0 {
            optimizer.set_learning_rate(optimizer.learning_rate() / 2.0);
        }
        let loss = candle_nn::loss::mse(&second.forward(&first.forward(&x)?.tanh()?)?, &y)?;
        optimizer.backward_step(&loss)?;
        path.extend(vars.iter().flat_map(|var| elements(var)));
    }
    Ok(path)
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap()
}

#[test]
fn adamw_follows_candles_own() -> Result<()> {
    let (lr, weight_decay) = (1e-2, 0.1);
    let theirs = fit::<candle_nn::AdamW>(ParamsAdamW { lr, weight_decay, ..Default::default() })?;
    let adamw = AdamW::new().lr(lr).weight_decay(weight_decay);
    let ours = fit::<Optimizer>(surefoot::Optimizer::new(adamw)?)?;
    let gap = distance(&ours, &theirs);
    println!("the largest gap is {gap:e}");
    assert!(gap < 1e-5);
    assert!(distance(&ours[..50], &ours[ours.len() - 50..]) > 0.1, "the weights have moved");
    Ok(())
}

#[test]
fn sgd_under_a_loss_scale_follows_candles_own() -> Result<()> {
    let guard = Guard::new().loss_scale(1024.0);
    let ours = fit::<Optimizer>(surefoot::Optimizer::new(Sgd::new().lr(0.1))?.with_guard(guard)?)?;
    assert!(distance(&ours, &fit::<candle_nn::SGD>(0.1)?) < 1e-5);
    Ok(())
}

#[test]
fn gradients_that_missed_the_loss_scale_are_refused() -> Result<()> {
    let weight = variable(0, 2, DType::F32);
    let sgd = surefoot::Optimizer::new(Sgd::new())?.with_guard(Guard::new().loss_scale(8.0))?;
    let mut optimizer = Optimizer::from_variables(Variables::new([("w", weight.clone())])?, sgd);
    optimizer.backward_step(&weight.sum_all()?)?;
    let error = optimizer.step(&weight.sum_all()?.backward()?).unwrap_err();
    assert_eq!(
        (error.kind(), optimizer.inner().steps()),
        (Some(surefoot::ErrorKind::InvalidInput), 1)
    );
    Ok(())
}

/// The adapter, and beside it the same optimizer on copies in plain vectors.
struct Twins<T> {
    adapter: Optimizer,
    plain: surefoot::Optimizer,
    weights: Vec<Vec<T>>,
}

impl<T: Element + WithDType> Twins<T> {
    fn new(build: impl Fn() -> surefoot::Result<surefoot::Optimizer>) -> Result<Self> {
        let variables = layer(0, <T as WithDType>::DTYPE);
        let weights = variables.iter().map(|(_, var)| Self::flat(var)).collect();
        let adapter = Optimizer::from_variables(variables, build()?);
        Ok(Self { adapter, plain: build()?, weights })
    }

    fn flat(tensor: &Tensor) -> Vec<T> {
        tensor.flatten_all().unwrap().to_vec1().unwrap()
    }

    /// Does one thing to both, and sees that they still agree.
    fn both<R: PartialEq + Debug>(
        &mut self,
        seed: u64,
        adapter: impl FnOnce(&mut Optimizer, &GradStore) -> Result<R>,
        plain: impl FnOnce(&mut surefoot::Optimizer, Vec<Param<'_>>) -> surefoot::Result<R>,
    ) -> Result<()> {
        let variables = self.adapter.variables().clone();
        let grads = gradients(&variables, seed);
        let flat: Vec<_> =
            variables.iter().map(|(_, var)| Self::flat(grads.get(var).unwrap())).collect();
        let params = (variables.iter().zip(&mut self.weights).zip(&flat))
            .map(|(((name, var), weight), grad)| Param::new(name, var.dims(), weight, grad));
        assert_eq!(adapter(&mut self.adapter, &grads)?, plain(&mut self.plain, params.collect())?);
        let expected: Vec<_> = self.weights.concat().into_iter().map(T::to_f64).collect();
        assert_eq!(values(&variables), expected);
        Ok(())
    }

    fn step(&mut self, seed: u64) -> Result<()> {
        self.both(seed, Optimizer::step, |plain, params| plain.step(params))
    }

    fn values(&self) -> Vec<f64> {
        values(self.adapter.variables())
    }
}

fn every_method_matches<T: Element + WithDType>() -> Result<()> {
    // K-FAC needs layers, and has a test of its own.
    for name in Algorithm::NAMES.iter().filter(|name| **name != "kfac") {
        // Prodigy's rate multiplies an estimate that starts at 1e-6.
        let lr = if *name == "prodigy" { 5e4 } else { 0.05 };
        let algorithm = Algorithm::from_options(name, [("lr", lr)].into_iter().collect())?;
        let mut twins = Twins::<T>::new(|| {
            Ok(surefoot::Optimizer::new(algorithm.clone())?
                .with_group(["b"], Sgd::new().lr(0.1))?
                .with_guard(Guard::new().max_norm(1.0))?
                .with_schedule(Schedule::exponential(0.9)?))
        })?;
        let start = twins.values();
        (0..3).try_for_each(|seed| twins.step(seed))?;
        assert_ne!(twins.values()[4..], start[4..], "{name} has moved the matrix");
    }
    Ok(())
}

#[test]
fn every_method_and_dtype_gives_the_bits_of_plain_rust() -> Result<()> {
    every_method_matches::<f32>()?;
    every_method_matches::<f64>()?;
    every_method_matches::<bf16>()?;
    every_method_matches::<f16>()
}

/// These tests have debug assertions, which the SIMD library uses to check its inputs' ranges.
#[test]
fn narrow_state_and_each_rounding_give_the_bits_of_plain_rust() -> Result<()> {
    use surefoot::{AdamW, Dtype, Rounding};
    for rounding in [Rounding::Split, Rounding::Master, Rounding::Nearest] {
        for state in [Dtype::U8, Dtype::Bf16] {
            let build = || {
                let optimizer = surefoot::Optimizer::new(AdamW::new())?;
                optimizer.with_rounding(rounding).with_state_dtype(state)
            };
            let mut twins = (Twins::<bf16>::new(build)?, Twins::<f16>::new(build)?);
            (0..3).try_for_each(|seed| twins.0.step(seed).and_then(|()| twins.1.step(seed)))?;
        }
    }
    Ok(())
}

#[test]
fn sophia_takes_its_hessian() -> Result<()> {
    let build = || surefoot::Optimizer::new(Sophia::new().lr(0.1).rho(100.0));
    let (mut twins, mut blind) = (Twins::<f32>::new(build)?, Twins::<f32>::new(build)?);
    twins.both(0, Optimizer::update_hessian, |plain, params| plain.update_hessian(params))?;
    twins.step(1)?;
    twins.both(
        2,
        |adapter, grads| adapter.update_hessian_from_grads(grads, 8.0),
        |plain, params| plain.update_hessian_from_grads(params, 8.0),
    )?;
    twins.step(3)?;
    [1, 3].into_iter().try_for_each(|seed| blind.step(seed))?;
    assert_ne!(twins.values(), blind.values());
    Ok(())
}

#[test]
fn kfac_steps_by_what_it_observes() -> Result<()> {
    let unaware = || surefoot::Optimizer::new(Kfac::new().lr(0.1));
    let build = || unaware()?.with_layer(Layer::new("w").bias("b"));
    let (mut twins, mut blind) = (Twins::<f32>::new(build)?, Twins::<f32>::new(build)?);
    let (inputs, output_grads) =
        (random(0, (3, 5), DType::F32).t()?, random(1, (5, 4), DType::F32));
    twins.adapter.observe("w", &inputs, &output_grads, 5)?;
    let flat = [&inputs, &output_grads].map(Twins::<f32>::flat);
    let view = |index: usize, width| surefoot::Tensor::from_slice(&[5, width], &flat[index]);
    twins.plain.observe("w", view(0, 3)?, view(1, 4)?, 5)?;
    twins.step(0)?;
    blind.step(0)?;
    assert_ne!(twins.values(), blind.values());

    let tokens = inputs.to_dtype(DType::U32)?;
    let refused = twins.adapter.observe("w", &tokens, &output_grads, 5);
    assert_refused(refused, ErrorKind::Unsupported, Some("w"));
    assert_refused(Twins::<f32>::new(unaware)?.step(0), ErrorKind::InvalidOption, None);
    Ok(())
}

#[test]
fn schedule_free_swaps_its_weights() -> Result<()> {
    let mut twins = Twins::<f32>::new(|| surefoot::Optimizer::new(AdamWScheduleFree::new()))?;
    (0..3).try_for_each(|seed| twins.step(seed))?;
    let training = twins.values();
    twins.both(0, |adapter, _| adapter.eval(), |plain, params| plain.eval(params))?;
    assert_ne!(twins.values(), training);
    twins.both(0, |adapter, _| adapter.train(), |plain, params| plain.train(params))?;
    assert_eq!(twins.values(), training);
    Ok(())
}

#[test]
fn one_bad_gradient_stops_the_whole_step() -> Result<()> {
    let variables = layer(0, DType::F32);
    let inner = surefoot::Optimizer::new(AdamW::new())?.with_guard(Guard::new())?;
    let mut optimizer = Optimizer::from_variables(variables.clone(), inner);
    let start = values(&variables);
    for (name, var) in variables.iter() {
        let mut step_with = |grad| {
            let mut grads = gradients(&variables, 0);
            grads.insert(var, grad);
            optimizer.step(&grads)
        };
        let report = step_with(var.affine(f64::NAN, 0.0)?)?;
        assert!(report.skipped() && report.nonfinite() == [name]);
        assert_refused(step_with(random(0, 5, DType::F32)), ErrorKind::InvalidInput, Some(name));
        for dtype in [DType::F64, DType::U32] {
            assert_refused(step_with(var.to_dtype(dtype)?), ErrorKind::Unsupported, Some(name));
        }
    }
    assert_eq!((values(&variables), optimizer.inner().steps()), (start, 0));
    Ok(())
}

#[test]
fn a_variable_without_a_gradient_does_not_decay() -> Result<()> {
    let variables = layer(0, DType::F32);
    let start = values(&variables);
    let mut optimizer = join(&variables, AdamW::new().weight_decay(1.0));
    optimizer.backward_step(&get(&variables, "w").sum_all()?)?;
    let moved = values(&variables).into_iter().zip(start).map(|(now, then)| now != then);
    assert!(moved.eq([false; 4].into_iter().chain([true; 12])));
    Ok(())
}

#[test]
fn set_learning_rate_keeps_the_groups_in_proportion() -> Result<()> {
    use candle_nn::Optimizer as _;

    let [a, b] = [(); 2].map(|()| Var::new(0.0_f32, &Device::Cpu).unwrap());
    let inner = surefoot::Optimizer::new(Sgd::new().lr(1.0))?
        .with_group(["1"], Sgd::new().lr(4.0))?
        .with_schedule(Schedule::constant(0.5)?);
    let counter = Var::new(0_u32, &Device::Cpu)?;
    let mut optimizer = Optimizer::from_slice(&[&a, &b, &counter], inner)?;
    let loss = a.add(&b)?;
    for bad in [-1.0, f64::NAN] {
        optimizer.set_learning_rate(bad);
        assert_refused(optimizer.backward_step(&loss), ErrorKind::InvalidOption, None);
    }
    for lr in [0.0, 0.25] {
        optimizer.set_learning_rate(lr);
        assert_eq!(optimizer.learning_rate(), lr);
        optimizer.backward_step(&loss)?;
    }
    assert_eq!(values(optimizer.variables()), [-0.125, -0.5]);
    Ok(())
}
