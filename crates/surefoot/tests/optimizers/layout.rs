//! Tensors that are not plain row-major slices.

use surefoot::engine::{Action, Counters, Engine, Precision, Request, Setup, Shard};
use surefoot::*;
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::layout::Layout;
use surefoot_kernels::region::Region;

use crate::cases::all;
use crate::model::{Model, Number};

/// A view that the borrow checker does not see, as a front that passes addresses makes.
pub fn view<'a, T: Element>(
    buffer: &mut [T],
    shape: &[usize],
    strides: &[usize],
    writable: bool,
) -> Result<Tensor<'a>> {
    let layout = Layout::strided(shape, strides)?;
    assert!(layout.span() <= buffer.len());
    let region =
        Region { address: buffer.as_mut_ptr().expose_provenance(), dtype: T::DTYPE, layout };
    // SAFETY: the elements lie in the buffer, which each test keeps and leaves alone during a step.
    unsafe { Tensor::from_raw(cpu(), region, writable) }
}

#[test]
fn any_layout_gives_the_bits_of_row_major() {
    fn check<T: Number>(new: impl Fn() -> Optimizer) {
        let shape = [37, 19];
        let (dense, transposed, gapped, padded) = ([19, 1], [1, 37], [38, 2], [40, 1]);
        for (of_weight, of_grad) in
            [(dense, transposed), (transposed, dense), (transposed, transposed), (gapped, padded)]
        {
            let (mut model, mut expected, mut optimizer) =
                (Model::<T>::new(&[&shape]), new(), new());
            let spread = |values: &[T], [row, column]: [usize; 2]| {
                let mut buffer = vec![T::rounded(9.0); 1500];
                values
                    .iter()
                    .enumerate()
                    .for_each(|(at, &value)| buffer[at / 19 * row + at % 19 * column] = value);
                buffer
            };
            let mut weight = spread(&model.weights[0], of_weight);
            for step in 1..=3 {
                let mut grad = spread(&model.grads(step)[0], of_grad);
                let views = (
                    view(&mut weight, &shape, &of_weight, true),
                    view(&mut grad, &shape, &of_grad, false),
                );
                model.show_layers(&mut optimizer, &[cpu()]);
                let report =
                    optimizer.step([Param::from_tensors("p0", views.0.unwrap(), views.1.ok())]);
                assert_eq!(report, model.step(&mut expected, step));
            }
            assert!(
                weight == spread(&model.weights[0], of_weight),
                "{optimizer:?}, {of_weight:?}, {of_grad:?}"
            );
        }
    }
    for case in all() {
        let new = || {
            Optimizer::new(case.algorithm.clone())
                .unwrap()
                .with_guard(Guard::new().max_norm(1.0))
                .unwrap()
        };
        check::<f64>(new);
        check::<bf16>(|| new().with_state_dtype(Dtype::Bf16).unwrap());
        check::<f16>(|| new().with_rounding(Rounding::Master));
    }
}

#[test]
fn a_broadcast_gradient_is_its_dense_form() {
    let mut weight = [0.0_f32; 6];
    let grad = &mut [1.0_f32, 2.0];
    let param = Param::from_tensors(
        "w",
        Tensor::from_mut_slice(&[2, 3], &mut weight).unwrap(),
        view(grad, &[2, 3], &[1, 0], false).ok(),
    );
    Optimizer::new(Sgd::new().lr(1.0)).unwrap().step([param]).unwrap();
    assert_eq!(weight, [-1.0, -1.0, -1.0, -2.0, -2.0, -2.0]);
}

#[test]
fn weights_may_share_memory_with_each_other_but_with_nothing_else() {
    let (mut buffer, ones) = ([0.0_f32; 8], [1.0_f32; 4]);
    let mut optimizer = Optimizer::new(Sgd::new().lr(1.0)).unwrap();
    let mut step = |buffer: &mut [f32], [a, b]: [(usize, usize); 2]| {
        let params = [("a", a), ("b", b)].map(|(name, (start, stride))| {
            Param::from_tensors(
                name,
                view(&mut buffer[start..], &[4], &[stride], true).unwrap(),
                Tensor::from_slice(&[4], &ones).ok(),
            )
        });
        optimizer.step(params)
    };
    step(&mut buffer, [(0, 2), (1, 2)]).unwrap();
    assert_eq!(buffer, [-1.0; 8]);
    step(&mut buffer, [(0, 1), (0, 1)]).unwrap();
    step(&mut buffer, [(0, 2), (3, 1)]).unwrap();
    assert_eq!(buffer, [-4.0, -3.0, -4.0, -4.0, -3.0, -2.0, -3.0, -1.0]);

    let [weight, grad] = [(0, true), (3, false)]
        .map(|(start, writable)| view(&mut buffer[start..], &[4], &[1], writable).unwrap());
    let error = optimizer.step([Param::from_tensors("a", weight, Some(grad))]).unwrap_err();
    assert!(error.to_string().contains("weight shares memory with the gradient"));

    assert!(
        view(&mut buffer, &[2, 2], &[1, 1], true).is_err()
            && view(&mut buffer, &[4], &[0], true).is_err()
    );
    assert!(view(&mut buffer, &[3, 2], &[2, 3], true).is_ok());
}

#[test]
fn impossible_shapes_are_refused() {
    for shape in [&[usize::MAX, 2][..], &[0, usize::MAX, usize::MAX], &[3]] {
        let error = Optimizer::new(Adafactor::new())
            .unwrap()
            .step([Param::new::<f32, f32>("w", shape, &mut [], &[])])
            .unwrap_err();
        assert_eq!((error.kind(), error.parameter()), (ErrorKind::InvalidInput, Some("w")));
    }
}

#[test]
fn a_shard_is_rounded_as_its_part_of_the_whole() {
    let algorithm = Sgd::new().lr(0.002).into();
    let step = |shape: &[usize], shard: Option<&Shard>| {
        let (mut weight, counters) =
            (vec![bf16::ONE; shape.iter().product()], &mut Counters::default());
        let grad = weight.clone();
        let mut engine = Engine::default();
        let (mut plan, setup) =
            (engine.plan(Action::Step), Setup::new(&algorithm, Precision::default()));
        let tensors = (
            Tensor::from_mut_slice(shape, &mut weight).unwrap(),
            Tensor::from_slice(shape, &grad).ok().map(engine::Gradient::Dense),
        );
        let class = plan.classify(Setup { shard, ..setup }, &tensors.0, counters).unwrap();
        plan.add("w", class, tensors, counters, []).unwrap();
        engine.run(plan, Request::default()).unwrap();
        weight
    };
    let whole = step(&[6, 50], None);
    let place = Shard { whole: [6, 50][..].into(), offsets: [2, 33][..].into(), peers: 0 };
    let shard = step(&[4, 17], Some(&place));
    assert_eq!(
        shard,
        whole.chunks(50).skip(2).flat_map(|row| row[33..].to_vec()).collect::<Vec<_>>()
    );
}
