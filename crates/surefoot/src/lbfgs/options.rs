//! What a run is asked to do, and why it ended.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::options::{AT_LEAST_ONE, RATE, Range};

/// The options of a [`Solver`](super::Solver). The defaults are those of SciPy's L-BFGS-B.
///
/// ```
/// let options = surefoot::lbfgs::Lbfgs::new().gradient_tolerance(1e-10).value_tolerance(0.0);
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Lbfgs {
    pub(super) history_size: usize,
    pub(super) gradient_tolerance: f64,
    pub(super) value_tolerance: f64,
    pub(super) max_iterations: u64,
    pub(super) max_evaluations: u64,
    pub(super) max_trials: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) torch: Option<TorchRules>,
}

/// Where `torch.optim.LBFGS` differs: the first step, the tests of progress, and fixed steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TorchRules {
    /// Multiplies the step that is tried first.
    pub lr: f64,
    /// Without a search, the first step that gives finite values is taken.
    pub line_search: bool,
}

impl Lbfgs {
    /// The default options.
    pub fn new() -> Self {
        Self {
            history_size: 10,
            gradient_tolerance: 1e-5,
            value_tolerance: 1e7 * f64::EPSILON,
            max_iterations: 15_000,
            max_evaluations: 15_000,
            max_trials: 20,
            torch: None,
        }
    }

    /// The most pairs of a step and a change of gradient that are kept. The default is 10.
    pub fn history_size(self, history_size: usize) -> Self {
        Self { history_size, ..self }
    }

    /// Stops once no element of the projected gradient is larger. The default is `1e-5`.
    pub fn gradient_tolerance(self, gradient_tolerance: f64) -> Self {
        Self { gradient_tolerance, ..self }
    }

    /// Stops once a whole step lowers `f` by no more than this times `max(|f|, 1)`. The default is
    /// about `2.2e-9`. Less than four times the dtype's epsilon counts as that much. While the
    /// gradient is still large, it takes some twenty such steps in a row.
    ///
    /// With 0 the test is off, and the solver goes on by the gradient alone where changes in `f`
    /// drown in rounding. `f` may then rise by as much as that rounding.
    pub fn value_tolerance(self, value_tolerance: f64) -> Self {
        Self { value_tolerance, ..self }
    }

    /// The most steps. The default is 15,000.
    pub fn max_iterations(self, max_iterations: u64) -> Self {
        Self { max_iterations, ..self }
    }

    /// The most evaluations, the first included. It is never exceeded. The default is 15,000.
    pub fn max_evaluations(self, max_evaluations: u64) -> Self {
        Self { max_evaluations, ..self }
    }

    /// The most evaluations in one line search. The default is 20.
    pub fn max_trials(self, max_trials: u64) -> Self {
        Self { max_trials, ..self }
    }

    /// Makes the value tolerance absolute, and applies it to the step and its slope as well.
    #[doc(hidden)]
    pub fn like_torch(self, rules: TorchRules) -> Self {
        Self { torch: Some(rules), ..self }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        const TOLERANCE: Range =
            Range { description: "finite and 0 or more", contains: |x| x.is_finite() && x >= 0.0 };
        AT_LEAST_ONE.check("history_size", &self.history_size)?;
        TOLERANCE.check("gradient_tolerance", &self.gradient_tolerance)?;
        TOLERANCE.check("value_tolerance", &self.value_tolerance)?;
        AT_LEAST_ONE.check("max_evaluations", &self.max_evaluations)?;
        AT_LEAST_ONE.check("max_trials", &self.max_trials)?;
        RATE.check("lr", &self.torch.map(|torch| torch.lr))
    }

    /// Raises a relative value tolerance to one that values of this precision can meet.
    pub(super) fn within_precision(self, epsilon: f64) -> Self {
        if self.torch.is_some() || self.value_tolerance == 0.0 {
            return self;
        }
        Self { value_tolerance: self.value_tolerance.max(4.0 * epsilon), ..self }
    }

    pub(super) fn searches(&self) -> bool {
        self.torch.is_none_or(|torch| torch.line_search)
    }

    /// Whether a change of `f` from `value` is within the value tolerance.
    pub(super) fn is_negligible(&self, change: f64, value: f64) -> bool {
        let scale = if self.torch.is_some() { 1.0 } else { value.abs().max(1.0) };
        self.value_tolerance > 0.0 && change.abs() <= self.value_tolerance * scale
    }
}

impl Default for Lbfgs {
    fn default() -> Self {
        Self::new()
    }
}

/// Why a run ended. Whatever the reason, the solver holds the last point that it accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The projected gradient is within its tolerance.
    GradientTolerance,
    /// A step that nothing cut short changed the value by no more than its tolerance.
    ValueTolerance,
    /// The iterations are used up.
    IterationLimit,
    /// The evaluations are used up.
    EvaluationLimit,
    /// No lower value was found, even straight downhill, though the slope promised one.
    Stalled,
    /// No lower value was found, and the search met values or gradients that are not finite.
    #[serde(rename = "nonfinite")]
    NonFinite,
    /// The step is within the tolerance, which only PyTorch's rules ask.
    #[doc(hidden)]
    StepTolerance,
}

impl Reason {
    /// Whether a tolerance was met.
    pub fn converged(self) -> bool {
        matches!(self, Self::GradientTolerance | Self::ValueTolerance | Self::StepTolerance)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GradientTolerance => "the projected gradient is within its tolerance",
            Self::ValueTolerance => "the change in value is within its tolerance",
            Self::StepTolerance => "the step is within its tolerance",
            Self::IterationLimit => "the limit on iterations was reached",
            Self::EvaluationLimit => "the limit on evaluations was reached",
            Self::Stalled => {
                "no lower value was found: the gradient may be wrong, the function not smooth, or \
                 the tolerances below its rounding"
            }
            Self::NonFinite => "no lower value was found, and nearby the function is not finite",
        })
    }
}
