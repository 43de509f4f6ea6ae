//! Bounds and penalties under a small dense estimate, by an active-set method on the quadratic model.
//!
//! Cutting each variable's move at its wall would spoil the moves of the others, which count on it.
//! So the step heads for the model's minimum until one variable meets its wall. That one is held
//! there, the minimum over the others is found again, and so on. Holding variable `i` takes
//! `Hᵢ Hᵢ' / Hᵢᵢ` from the inverse Hessian, so each costs only a column.

use super::broyden::Broyden;
use super::host::vector;
use super::limits::Limits;
use crate::Result;
use crate::slices::zeros;

/// The step from `x`, given the pseudo-gradient.
pub(super) fn step(
    broyden: &mut Broyden,
    limits: &Limits,
    x: &[f64],
    slopes: &[f64],
) -> Result<Vec<f64>> {
    let mut target = broyden.direction(vector(slopes)?)?.to_vec();
    let mut step = zeros::<f64>(x.len())?;
    // A variable at a kink may only go downhill.
    let wall = |index: usize, side: f64| match limits.is_at_kink(index, x[index]) {
        true if side * slopes[index] >= 0.0 => 0.0,
        _ => limits.wall(index, x[index], side) - x[index],
    };
    let mut held: Vec<(usize, Vec<f64>)> = Vec::new();
    loop {
        let shares = (0..x.len()).filter(|&index| target[index] != step[index]).map(|index| {
            let way = target[index] - step[index];
            let side = if step[index] == 0.0 { way } else { target[index] };
            (index, wall(index, side), (wall(index, side) - step[index]) / way)
        });
        let blocking = shares.filter(|&(.., share)| (0.0..1.0).contains(&share));
        let Some((index, wall, share)) = blocking.min_by(|a, b| a.2.total_cmp(&b.2)) else {
            return Ok(target);
        };
        step.iter_mut().zip(&target).for_each(|(step, target)| *step += share * (target - *step));

        let mut column = broyden.column(index);
        for (other, earlier) in &held {
            let factor = earlier[index] / earlier[*other];
            column.iter_mut().zip(earlier).for_each(|(it, earlier)| *it -= factor * earlier);
        }
        held.iter().for_each(|(other, _)| column[*other] = 0.0);
        if !(column[index] > 0.0 && column.iter().all(|it| it.is_finite())) {
            return Ok(step);
        }
        let force = (wall - target[index]) / column[index];
        target.iter_mut().zip(&column).for_each(|(target, column)| *target += force * column);
        (step[index], target[index]) = (wall, wall);
        held.push((index, column));
    }
}
