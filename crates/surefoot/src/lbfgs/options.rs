//! What a run is asked to do, and why it ended.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::options::{AT_LEAST_ONE, RATE, Range};

const GRADIENT_TOLERANCE: f64 = 1e-5;
const VALUE_TOLERANCE: f64 = 1e7 * f64::EPSILON;

/// The options of a [`Solver`](super::Solver). The defaults are those of SciPy's L-BFGS-B.
///
/// When a default tolerance is met, the solver checks whether it has found a minimum, and goes on
/// if there is more to gain. A tolerance that you set ends the run, and the check then only decides
/// whether it has [converged](Reason::converged). One that is tighter than the default asks for no
/// less than the default does, so there a run that has not converged goes on.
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
    pub(super) method: Method,
    /// Whether the caller has set each tolerance.
    has_own_gradient_tolerance: bool,
    has_own_value_tolerance: bool,
    pub(super) has_rough_gradients: bool,
}

/// How a run estimates the inverse Hessian.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// From the last few steps, in memory and time that are linear in the variables.
    #[default]
    Lbfgs,
    /// As a dense matrix under the self-scaled Broyden update, which takes far fewer steps on
    /// ill-conditioned problems. For `n` variables it takes `4 n²` bytes on the CPU.
    SsBroyden,
}

impl Method {
    /// The most variables that [`SsBroyden`](Self::SsBroyden) takes, which is 1.6 GB of matrix.
    pub const MAX_DENSE_VARIABLES: usize = 20_000;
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
            gradient_tolerance: GRADIENT_TOLERANCE,
            value_tolerance: VALUE_TOLERANCE,
            max_iterations: 15_000,
            max_evaluations: 15_000,
            max_trials: 20,
            torch: None,
            method: Method::Lbfgs,
            has_own_gradient_tolerance: false,
            has_own_value_tolerance: false,
            has_rough_gradients: false,
        }
    }

    /// The default is [`Method::Lbfgs`].
    pub fn method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// The most pairs of a step and a change of gradient that are kept. The default is 10.
    pub fn history_size(self, history_size: usize) -> Self {
        Self { history_size, ..self }
    }

    /// Stops once no element of the projected gradient is larger. The default is `1e-5`.
    pub fn gradient_tolerance(self, gradient_tolerance: f64) -> Self {
        Self { gradient_tolerance, has_own_gradient_tolerance: true, ..self }
    }

    /// Stops once a whole step lowers `f` by no more than this times `max(|f|, 1)`. The default is
    /// about `2.2e-9`. Less than four times the dtype's epsilon counts as that much.
    ///
    /// With 0 the test is off, and the solver goes on by the gradient alone where changes in `f`
    /// drown in rounding. `f` may then rise by as much as that rounding.
    pub fn value_tolerance(self, value_tolerance: f64) -> Self {
        Self { value_tolerance, has_own_value_tolerance: true, ..self }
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

    /// For gradients from one-sided differences. Before its first check the solver asks for the
    /// accepted point again, and from then on it [wants better ones](super::Solver::is_checking).
    #[doc(hidden)]
    pub fn rough_gradients(self, has_rough_gradients: bool) -> Self {
        Self { has_rough_gradients, ..self }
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

    /// Whether this reason is a tolerance that the caller has set.
    pub(super) fn is_given(&self, reason: Reason) -> bool {
        self.torch.is_some()
            || (reason == Reason::GradientTolerance && self.has_own_gradient_tolerance)
            || (reason == Reason::ValueTolerance && self.has_own_value_tolerance)
    }

    /// Whether a run must end for this reason, even if it has more to gain.
    pub(super) fn ends_at(&self, reason: Reason) -> bool {
        let is_loose = match reason {
            Reason::GradientTolerance => self.gradient_tolerance >= GRADIENT_TOLERANCE,
            _ => self.value_tolerance >= VALUE_TOLERANCE,
        };
        self.torch.is_some() || (self.is_given(reason) && is_loose)
    }

    /// The caller's own tolerance, by which a run that ends for this reason at this `value` is judged,
    /// and the unit of `f` that it is relative to.
    pub(super) fn given_tolerance(&self, reason: Reason, value: f64) -> (f64, f64) {
        let given = |reason, tolerance| if self.is_given(reason) { tolerance } else { 0.0 };
        let by_gradient = given(Reason::GradientTolerance, self.gradient_tolerance);
        let by_value = given(Reason::ValueTolerance, self.value_tolerance);
        let tolerance = match reason {
            Reason::GradientTolerance => by_gradient,
            _ if reason.converged() => by_value,
            _ => by_gradient.max(by_value),
        };
        (tolerance, if self.torch.is_some() { 1.0 } else { value.abs().max(1.0) })
    }

    pub(super) fn searches(&self) -> bool {
        self.torch.is_none_or(|torch| torch.line_search)
    }

    /// Whether a change of `f` from `value` is within the value tolerance.
    pub(super) fn tolerates(&self, change: f64, value: f64) -> bool {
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
    /// The projected gradient is within its tolerance, at a minimum.
    GradientTolerance,
    /// The value has stopped falling, at a minimum.
    ValueTolerance,
    /// The iterations are used up.
    IterationLimit,
    /// The evaluations are used up.
    EvaluationLimit,
    /// No lower value was found, though the slope promised one.
    Stalled,
    /// No lower value was found, and the search met values or gradients that are not finite.
    #[serde(rename = "nonfinite")]
    NonFinite,
    /// A tolerance was met, but the point is not a minimum, or the solver cannot tell.
    Unconfirmed,
    /// The function has become flat in a variable that it depends on elsewhere, or in all of them.
    Plateau,
    /// The step is within the tolerance, which only PyTorch's rules ask.
    #[doc(hidden)]
    StepTolerance,
}

impl Reason {
    /// Whether the run has found a minimum.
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
            Self::Unconfirmed => {
                "a tolerance was met, but the point could not be confirmed as a minimum: the \
                 tolerance may be too loose for these units, or the function too noisy"
            }
            Self::Plateau => {
                "the function is flat here in at least one variable, so the point could not be \
                 confirmed as a minimum: try another start"
            }
            Self::NonFinite => "no lower value was found, and nearby the function is not finite",
        })
    }
}
