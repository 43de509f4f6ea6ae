//! The value of each schedule at chosen steps.

use surefoot::{Result, Schedule};

#[test]
fn schedules_have_the_stated_values() -> Result<()> {
    let table: [(Schedule, &[(u64, f64)]); 8] = [
        (Schedule::constant(0.3)?, &[(0, 0.3), (u64::MAX, 0.3)]),
        (Schedule::linear(0.2, 1.0, 4)?, &[(0, 0.2), (1, 0.4), (4, 1.0), (9, 1.0)]),
        (Schedule::cosine(1.0, 0.2, 6)?, &[(0, 1.0), (2, 0.8), (3, 0.6), (6, 0.2), (12, 0.2)]),
        (Schedule::exponential(0.5)?, &[(0, 1.0), (3, 0.125), (u64::MAX, 0.0)]),
        (Schedule::step(0.1, 3)?, &[(2, 1.0), (3, 0.1), (8, 0.01)]),
        (Schedule::noam(4)?, &[(0, 0.25), (3, 1.0), (15, 0.5)]),
        (
            Schedule::warmup_stable_decay(3, 2, 4, 0.2)?,
            &[(0, 0.25), (2, 0.75), (3, 1.0), (5, 1.0), (7, 0.6), (9, 0.2), (99, 0.2)],
        ),
        (
            Schedule::sequence([
                (0, Schedule::constant(9.0)?),
                (2, Schedule::constant(2.0)?),
                (1, Schedule::exponential(0.5)?),
            ])?,
            &[(0, 2.0), (2, 1.0), (4, 0.25)],
        ),
    ];
    for (schedule, points) in table {
        for &(step, expected) in points {
            assert!((schedule.factor(step) - expected).abs() < 1e-15, "{schedule:?} at {step}");
        }
    }
    Ok(())
}

#[test]
fn bad_schedules_are_refused() {
    let bad = [
        Schedule::constant(-1.0),
        Schedule::cosine(1.0, f64::NAN, 5),
        Schedule::exponential(0.0),
        Schedule::step(0.5, 0),
        Schedule::noam(0),
        Schedule::warmup_stable_decay(1, 1, 1, 2.0),
        Schedule::sequence([]),
    ];
    assert!(bad.iter().all(Result::is_err));
}
