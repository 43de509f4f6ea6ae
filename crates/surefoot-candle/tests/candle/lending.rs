//! Tensors that share memory, have odd layouts, or come in thousands.

use std::thread;

use surefoot::{AdamW, Sgd};

use super::*;

/// Sees that a step of SGD at rate 1 subtracts what the gradients held before it.
fn assert_subtracts(variables: &Variables, grads: &GradStore) -> Result<()> {
    let mut expected = Vec::new();
    for (_, var) in variables.iter() {
        expected.extend(elements(&var.sub(grads.get(var).unwrap())?));
    }
    join(variables, Sgd::new().lr(1.0)).step(grads)?;
    assert_eq!(values(variables), expected);
    Ok(())
}

fn numbered(vars: impl Iterator<Item = Var>) -> Result<Variables> {
    Variables::new(vars.enumerate().map(|(index, var)| (format!("{index:05}"), var)))
}

#[test]
fn gradients_may_be_any_views_of_one_storage() -> Result<()> {
    let source = random(0, (6, 6), DType::F32);
    let views = [
        source.clone(),
        source.t()?,
        source.narrow(0, 2, 3)?,
        source.narrow(1, 1, 4)?.t()?,
        source.get(5)?.broadcast_as((3, 6))?,
        source.get(5)?.get(5)?,
        source.narrow(0, 6, 0)?,
    ];
    let variables = numbered(views.iter().map(|view| variable(1, view.shape(), DType::F32)))?;
    let mut grads = GradStore::default();
    for ((_, var), view) in variables.iter().zip(views) {
        grads.insert(var, view);
    }
    assert_subtracts(&variables, &grads)
}

#[test]
fn a_gradient_may_be_a_view_of_a_weight() -> Result<()> {
    let [a, b, c] = [0, 1, 2].map(|seed| variable(seed, (5, 5), DType::F32));
    let mut grads = GradStore::default();
    grads.insert(&a, a.t()?);
    grads.insert(&b, c.detach());
    grads.insert(&c, b.detach());
    assert_subtracts(&numbered([a, b, c].into_iter())?, &grads)
}

#[test]
fn a_tied_variable_takes_one_step() -> Result<()> {
    let map = candle_nn::VarMap::new();
    let table = Var::new(&[1.0_f32], &Device::Cpu)?;
    for name in ["head", "embedding"] {
        map.data().lock().unwrap().insert(name.into(), table.clone());
    }
    let mut optimizer = join(&Variables::from_var_map(&map)?, Sgd::new().lr(0.25));
    optimizer.backward_step(&table.sum_all()?)?;
    assert_eq!(elements(&table), [0.75]);
    assert!(optimizer.variables().names().eq(["embedding"]));
    Ok(())
}

#[test]
fn unusable_variables_are_refused_by_name() -> Result<()> {
    let counter = Var::new(0_i64, &Device::Cpu)?;
    assert_refused(Variables::new([("n", counter)]), ErrorKind::Unsupported, Some("n"));
    let namesakes = [0, 1].map(|seed| ("w", variable(seed, 2, DType::F32)));
    assert_refused(Variables::new(namesakes), ErrorKind::InvalidInput, Some("w"));
    Ok(())
}

#[test]
fn any_number_of_variables_fits_an_ordinary_stack() -> Result<()> {
    for count in [0, 64, 65, 20_000] {
        let variables = numbered((0..count).map(|seed| variable(seed, 1, DType::F32)))?;
        assert_subtracts(&variables, &gradients(&variables, 100))?;
    }
    Ok(())
}

#[test]
fn optimizers_that_share_variables_take_turns() -> Result<()> {
    let vars: Vec<_> = (0..32).map(|_| Var::new(0.0_f32, &Device::Cpu).unwrap()).collect();
    let mut grads = GradStore::default();
    for var in &vars {
        grads.insert(var, Tensor::new(1.0_f32, &Device::Cpu)?);
    }
    let opposed = [numbered(vars.iter().cloned())?, numbered(vars.iter().rev().cloned())?];
    thread::scope(|scope| {
        for variables in &opposed {
            let (mut optimizer, grads) = (join(variables, Sgd::new().lr(1.0)), &grads);
            scope.spawn(move || (0..100).for_each(|_| drop(optimizer.step(grads).unwrap())));
        }
    });
    assert_eq!(values(&opposed[0]), [-200.0; 32]);
    Ok(())
}

#[test]
fn a_step_writes_in_place_and_leaves_gradients_alone() -> Result<()> {
    let variables = layer(0, DType::F32);
    let (weight, grads) = (get(&variables, "w"), gradients(&variables, 0));
    let place = || match &*weight.storage_and_layout().0 {
        candle_core::Storage::Cpu(storage) => storage.as_slice::<f32>().unwrap().as_ptr(),
        _ => unreachable!(),
    };
    let before = (place(), elements(grads.get(weight).unwrap()));
    join(&variables, AdamW::new()).step(&grads)?;
    assert_eq!((place(), elements(grads.get(weight).unwrap())), before);
    Ok(())
}
