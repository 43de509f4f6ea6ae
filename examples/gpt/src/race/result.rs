//! What one optimizer achieves at its best rate, over one or more seeds.

use super::run::Run;
use crate::plot::Point;

pub struct Outcome {
    pub name: &'static str,
    pub steps: u64,
    /// The mean of the runs' curves. It is empty if any diverged.
    pub curve: Vec<Point>,
    /// The lowest and the highest final loss.
    pub range: [f64; 2],
}

impl Outcome {
    /// The runs must differ only in their seeds.
    pub fn of(name: &'static str, steps: u64, runs: &[Run]) -> Self {
        let mean = |index: usize, of: fn(&Point) -> f64| {
            runs.iter().map(|run| of(&run.curve[index])).sum::<f64>() / runs.len() as f64
        };
        let points = runs[0]
            .curve
            .iter()
            .enumerate()
            .filter(|_| runs.iter().all(|run| run.finish().is_some()));
        let curve = points.map(|(index, point)| Point {
            step: point.step,
            seconds: mean(index, |it| it.seconds),
            loss: mean(index, |it| it.loss),
        });
        let losses = runs.iter().filter_map(|run| Some(run.finish()?.loss));
        let range = [f64::min, f64::max].map(|pick| losses.clone().fold(f64::NAN, pick));
        Self { name, steps, curve: curve.collect(), range }
    }

    /// The steps and the seconds after which the curve first reaches a loss, between its points.
    pub fn reaches(&self, loss: f64) -> Option<[f64; 2]> {
        let index = self.curve.iter().position(|point| point.loss <= loss)?;
        let (before, after) = (self.curve[index.saturating_sub(1)], self.curve[index]);
        let early = if index == 0 { 0.0 } else { (loss - after.loss) / (before.loss - after.loss) };
        let between = |before: f64, after: f64| after + early * (before - after);
        Some([
            between(before.step as f64, after.step as f64),
            between(before.seconds, after.seconds),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_is_reached_between_the_points_around_it() {
        let curve = [(10, 1.0, 4.0), (20, 3.0, 2.0)].map(|(step, seconds, loss)| Point {
            step,
            seconds,
            loss,
        });
        let outcome = Outcome { name: "", steps: 20, curve: curve.into(), range: [2.0; 2] };
        let reached = [5.0, 2.5, 2.0, 1.9].map(|loss| outcome.reaches(loss));
        assert_eq!(reached, [Some([10.0, 1.0]), Some([17.5, 2.5]), Some([20.0, 3.0]), None]);
    }
}
