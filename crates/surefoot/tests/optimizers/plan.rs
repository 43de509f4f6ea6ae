//! The plan that an optimizer keeps from step to step, and the phases of a step.

use proptest::prelude::*;
use surefoot::engine::{Action, Counters, Engine, Gradient, GuardState, Precision, Request, Setup};
use surefoot::*;
use surefoot_kernels::testing::uniform;

use crate::cases::all;
use crate::layout::view;
use crate::model::{Model, load, saved, seeded};

const SHAPES: [[usize; 2]; 3] = [[4, 6], [6, 4], [1, 24]];
const ROOM: usize = 24;

/// Where a parameter lies in the one buffer of all weights.
#[derive(Clone, Debug)]
struct Place {
    name: String,
    offset: usize,
    shape: [usize; 2],
    is_transposed: bool,
    is_frozen: bool,
}

/// What can happen between two steps. The first number says to which parameter.
#[derive(Clone, Debug)]
enum Edit {
    Nothing,
    /// To any half of a room, so it may come to overlap another.
    Move(usize, usize),
    Resize(usize, usize),
    Transpose(usize),
    Freeze(usize),
    Replace(usize),
    Swap(usize, usize),
    Option(&'static str, f64),
    Flag(&'static str),
    /// Loads the state of an earlier step.
    Rewind(prop::sample::Index),
}

fn edits() -> impl Strategy<Value = Edit> {
    let which = || 0..5_usize;
    let numbers =
        vec!["lr", "weight_decay", "momentum", "eps", "adamw_lr", "stack_axes", "block_size"];
    let flags = vec!["maximize", "amsgrad", "centered", "use_muon", "decoupled_weight_decay"];
    prop_oneof![
        Just(Edit::Nothing),
        (which(), 0..30_usize).prop_map(|(at, to)| Edit::Move(at, to)),
        (which(), 0..3_usize).prop_map(|(at, to)| Edit::Resize(at, to)),
        which().prop_map(Edit::Transpose),
        which().prop_map(Edit::Freeze),
        which().prop_map(Edit::Replace),
        (which(), which()).prop_map(|(a, b)| Edit::Swap(a, b)),
        (prop::sample::select(numbers), prop::sample::select(vec![0.0, 0.25, 1.0, 3.0]))
            .prop_map(|(name, to)| Edit::Option(name, to)),
        prop::sample::select(flags).prop_map(Edit::Flag),
        any::<prop::sample::Index>().prop_map(Edit::Rewind),
    ]
}

fn optimizer(algorithm: &Algorithm) -> Optimizer {
    let optimizer = Optimizer::new(algorithm.clone()).unwrap().with_rounding(Rounding::Master);
    let mut optimizer = optimizer.with_guard(Guard::new().max_norm(3.0)).unwrap();
    if algorithm.name() == "kfac" {
        optimizer.add_layer(Layer::new("0")).unwrap();
    }
    optimizer
}

fn step(
    optimizer: &mut Optimizer,
    weights: &mut [bf16],
    places: &[Place],
    seed: u64,
) -> Result<Report> {
    let grads = uniform::<f32>(seed, places.len() * ROOM);
    if let Some(&Place { shape: [outputs, inputs], .. }) = places.iter().find(|it| it.name == "0") {
        let [inputs, outputs] =
            [inputs, outputs].map(|len| Tensor::from_slice(&[2, len], &grads[..2 * len]).unwrap());
        optimizer.clear_observations();
        // Only K-FAC has the layer.
        optimizer.observe("0", inputs, outputs, 2).ok();
    }
    let trained = places.iter().zip(grads.chunks(ROOM)).filter(|(place, _)| !place.is_frozen);
    optimizer.step(trained.map(|(Place { name, offset, shape, is_transposed, .. }, grad)| {
        let strides = if *is_transposed { [1, shape[0]] } else { [shape[1], 1] };
        let weight = view(&mut weights[*offset..], shape, &strides, true).unwrap();
        Param::from_tensors(name, weight, Tensor::from_slice(shape, grad).ok())
    }))
}

fn set_option(optimizer: &mut Optimizer, name: &str, value: serde_json::Value) {
    let mut algorithm = optimizer.algorithm(0).unwrap().clone();
    // Most algorithms lack most of these options, and some values are out of range.
    algorithm.set(name, value).and_then(|()| optimizer.set_options(0, algorithm)).ok();
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn a_kept_plan_does_what_a_fresh_one_does(case in any::<prop::sample::Index>(), edits in prop::collection::vec(edits(), 8)) {
        let cases = all();
        let place = |at: usize| Place { name: at.to_string(), offset: at * ROOM, shape: SHAPES[at / 3], is_transposed: false, is_frozen: false };
        let mut places: Vec<_> = (0..5).map(place).collect();
        let mut weights: Vec<_> = uniform(0, 16 * ROOM).into_iter().map(bf16::from_f32).collect();
        let mut kept = optimizer(&case.get(&cases).algorithm);
        prop_assert!(step(&mut kept, &mut weights, &places, 1).is_ok());
        let mut history = vec![saved(&kept)];

        for (seed, edit) in (2..).zip(edits) {
            let before = places.clone();
            match edit {
                Edit::Nothing => {}
                Edit::Move(at, to) => places[at].offset = to * ROOM / 2,
                Edit::Resize(at, to) => places[at].shape = SHAPES[to],
                Edit::Transpose(at) => places[at].is_transposed ^= true,
                Edit::Freeze(at) => places[at].is_frozen ^= true,
                Edit::Replace(at) => places[at].name = format!("new {seed}"),
                Edit::Swap(a, b) => places.swap(a, b),
                Edit::Option(name, to) if to.fract() == 0.0 => set_option(&mut kept, name, (to as u64).into()),
                Edit::Option(name, to) => set_option(&mut kept, name, to.into()),
                Edit::Flag(name) => {
                    let is_set = kept.algorithm(0).unwrap().options()[name] == true;
                    set_option(&mut kept, name, (!is_set).into());
                }
                Edit::Rewind(to) => drop(load(&mut kept, &history[to.index(history.len())])),
            }
            let (mut fresh, mut expected) = (optimizer(kept.algorithm(0).unwrap()), weights.clone());
            load(&mut fresh, &saved(&kept)).unwrap();

            let found = step(&mut kept, &mut weights, &places, seed);
            prop_assert_eq!(&found, &step(&mut fresh, &mut expected, &places, seed));
            history.push(saved(&kept));
            prop_assert!(weights == expected && history.last() == Some(&saved(&fresh)));
            if found.is_err() {
                places = before;
            }
        }
    }
}

#[test]
fn subsets_applied_in_any_order_give_the_bits_of_one_step() {
    let (algorithm, guard) = (Algorithm::from(Sgd::new().lr(0.1)), Guard::new().max_norm(1.0));
    let mut model = Model::<bf16>::new(&[&[5, 7], &[40], &[5, 7]]);
    let (mut expected, grads) = (model.clone(), model.grads(1));
    let mut optimizer =
        Optimizer::new(algorithm.clone()).unwrap().with_guard(guard.clone()).unwrap();
    let report = expected.step(&mut optimizer, 1).unwrap();

    let (mut engine, mut guard) = (Engine::default(), GuardState::new(guard).unwrap());
    let mut step = engine
        .begin(Action::Step, Request { guard: Some(&mut guard), ..Request::default() })
        .unwrap();
    let mut counters = [(); 3].map(|()| Counters::default());
    for (phase, subset) in [&[0, 1, 2][..], &[2], &[0, 1]].into_iter().enumerate() {
        let mut plan = Engine::default().plan(Action::Step);
        let params = model.weights.iter_mut().zip(&mut counters).enumerate();
        for (at, (weight, counters)) in params.filter(|(at, _)| subset.contains(at)) {
            let weight = Tensor::from_mut_slice(&model.shapes[at], weight).unwrap();
            let grad = Tensor::from_slice(&model.shapes[at], &grads[at]).ok().map(Gradient::Dense);
            let class = plan
                .classify(Setup::new(&algorithm, Precision::default()), &weight, counters)
                .unwrap();
            plan.add("p", class, (weight, grad), counters, []).unwrap();
        }
        if phase == 0 { step.measure(&mut plan) } else { step.apply(&mut plan) }.unwrap();
    }
    assert_eq!((step.finish(), model), (report, expected));
    assert!(
        counters.iter().all(|counters| counters.step == 1)
            && guard.counters().applied_in_a_row == 1
    );
}
