//! A long run with bad gradients and restarts.

use std::sync::atomic::Ordering::Relaxed;

use surefoot::{
    AdamW, DynamicLossScale, Guard, Kron, Muon, Optimizer, Rounding, Shampoo, Soap, bf16,
};

use crate::allocations::{LIVE, take_turn};
use crate::model::Model;

const STEPS: u64 = 10_000;

fn optimizer() -> surefoot::Result<Optimizer> {
    let scale = DynamicLossScale::new().initial(4.0).growth(2.0, 20).bounds(1.0, 16.0);
    Optimizer::new(AdamW::new())?
        .with_group(["p1"], Muon::new())?
        .with_group(["p2"], Soap::new())?
        .with_group(["p3"], Shampoo::new())?
        .with_group(["p4"], Kron::new())?
        .with_rounding(Rounding::Master)
        .with_guard(Guard::new().max_norm(1.0).dynamic_loss_scale(scale))
}

/// The final weights, and the bytes in use after each thousand steps.
fn run(restart: impl Fn(u64, &mut Optimizer)) -> (u64, [usize; 10]) {
    let mut model = Model::<bf16>::new(&[&[9], &[4, 3], &[3, 4], &[4, 4], &[2, 5]]);
    let (mut optimizer, mut live) = (optimizer().unwrap(), [0; 10]);
    for step in 1..=STEPS {
        let (mut grads, is_poisoned) = (model.grads(step), step % 37 == 0);
        if is_poisoned {
            grads[step as usize % 5][1] = [bf16::NAN, bf16::INFINITY][step as usize % 2];
        }
        assert_eq!(optimizer.step(model.params(&grads)).unwrap().skipped(), is_poisoned);
        restart(step, &mut optimizer);
        live[(step as usize - 1) / 1000] = LIVE.load(Relaxed);
    }
    assert_eq!((optimizer.skipped_steps(), optimizer.steps()), (STEPS / 37, STEPS - STEPS / 37));
    (model.fingerprint(), live)
}

#[test]
fn memory_stays_flat_and_restarts_change_no_bit() {
    let _turn = take_turn();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    let steady = run(|_, _| {});
    let restarted = run(|step, running| {
        if step % 100 == 50 {
            running.save(&path).unwrap();
            if step % 200 == 50 {
                *running = optimizer().unwrap();
            }
            running.load(&path).unwrap();
        }
    });
    assert_eq!(steady.0, restarted.0);
    for (_, live) in [steady, restarted] {
        // The test harness and the pool's queue take a little now and then. One byte a step would be more.
        assert!(live[7..].iter().any(|&it| it <= live[0] + 4096), "{live:?}");
    }
}
