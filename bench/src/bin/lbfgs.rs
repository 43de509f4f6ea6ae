//! L-BFGS from Rust: the solver's time per iteration with 10 pairs, without the objective's.
//!
//! Build it with `--features argmin`. An argument picks the rows whose names contain it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use surefoot::lbfgs::{Lbfgs, Solver};
use surefoot_bench::{heading, row};
use surefoot_kernels::testing::uniform;

const HISTORY: usize = 10;
/// Iterations before the timed ones, which fill the history.
const WARM_UP: u64 = 12;
const TIMED: u64 = 10;
const VARIABLES: usize = 1 << 20;

/// A quadratic whose curvatures differ so widely that no run ends early. It times itself.
struct Quadratic {
    curvatures: Vec<f64>,
    centre: Vec<f64>,
    spent: Cell<Duration>,
}

impl Quadratic {
    fn new(variables: usize) -> Self {
        let curvatures =
            uniform::<f64>(1, variables).iter().map(|u| 1e3_f64.powf(u - 1.0)).collect();
        Self { curvatures, centre: uniform(2, variables), spent: Cell::default() }
    }

    fn slopes<'a>(&'a self, x: &'a [f64]) -> impl Iterator<Item = f64> + 'a {
        x.iter().zip(&self.centre).zip(&self.curvatures).map(|((x, centre), k)| k * (x - centre))
    }

    fn value(&self, x: &[f64]) -> f64 {
        self.slopes(x).zip(&self.curvatures).map(|(slope, k)| 0.5 * slope * slope / k).sum()
    }

    fn off_the_clock<R>(&self, work: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let result = work();
        self.spent.set(self.spent.get() + start.elapsed());
        result
    }

    /// The median seconds that `iterate` spends outside the objective.
    fn time(&self, mut iterate: impl FnMut()) -> f64 {
        (0..WARM_UP).for_each(|_| iterate());
        let once = |_| {
            self.spent.take();
            let start = Instant::now();
            iterate();
            start.elapsed() - self.spent.get()
        };
        let mut times: Vec<_> = (0..TIMED).map(once).collect();
        times.sort();
        times[times.len() / 2].as_secs_f64()
    }
}

fn surefoot(problem: &Quadratic) -> f64 {
    let options = Lbfgs::new().history_size(HISTORY).gradient_tolerance(0.0).value_tolerance(0.0);
    let mut gradient = vec![0.0; problem.centre.len()];
    let mut solver = Solver::new(options, &gradient).unwrap();
    problem.time(|| {
        let before = solver.iterations();
        while solver.iterations() == before {
            let x = solver.ask().expect("the run goes on");
            let value = problem.off_the_clock(|| {
                gradient.iter_mut().zip(problem.slopes(x)).for_each(|(out, slope)| *out = slope);
                problem.value(x)
            });
            solver.tell(value, &gradient).unwrap();
        }
    })
}

#[cfg(feature = "argmin")]
mod peer {
    use argmin::core::{CostFunction, Error, Gradient, IterState, Problem, Solver, State};
    use argmin::solver::linesearch::MoreThuenteLineSearch;
    use argmin::solver::quasinewton::LBFGS;

    use super::{HISTORY, Quadratic};

    impl CostFunction for &Quadratic {
        type Param = Vec<f64>;
        type Output = f64;

        fn cost(&self, x: &Vec<f64>) -> Result<f64, Error> {
            Ok(self.off_the_clock(|| self.value(x)))
        }
    }

    impl Gradient for &Quadratic {
        type Param = Vec<f64>;
        type Gradient = Vec<f64>;

        fn gradient(&self, x: &Vec<f64>) -> Result<Vec<f64>, Error> {
            Ok(self.off_the_clock(|| self.slopes(x).collect()))
        }
    }

    /// Without its executor, whose bookkeeping would only add to its time.
    pub fn argmin(quadratic: &Quadratic) -> f64 {
        let mut solver = LBFGS::new(MoreThuenteLineSearch::new(), HISTORY);
        let mut problem = Problem::new(quadratic);
        let start = IterState::new().param(vec![0.0; quadratic.centre.len()]);
        let mut state = Some(solver.init(&mut problem, start).unwrap().0);
        quadratic.time(|| {
            let (next, _) = solver.next_iter(&mut problem, state.take().unwrap()).unwrap();
            assert!(!next.terminated());
            state = Some(next);
        })
    }
}

fn main() {
    let pattern = std::env::args().nth(1).unwrap_or_default();
    let problem = Quadratic::new(VARIABLES);
    heading("L-BFGS from Rust, per iteration");

    #[cfg(feature = "argmin")]
    if let Some(work) = Some("2^20 variables, f64").filter(|work| work.contains(&pattern)) {
        row(work, surefoot(&problem), "argmin", peer::argmin(&problem), Some(3.0));
    }
    let work = "Ten times the variables";
    if work.contains(&pattern) {
        let large = surefoot(&Quadratic::new(10 * VARIABLES));
        row(work, large, "ten times ours at 2^20", 10.0 * surefoot(&problem), None);
    }
}
