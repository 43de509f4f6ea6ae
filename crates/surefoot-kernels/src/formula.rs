//! Per-element maths, written once for every instruction set, dtype and device.

use crate::fields::{Field, Fields, Role};
use crate::isa::rarely;
use crate::lane::Lane;

/// The most operands of a formula, and its salt, which comes after them.
pub const MAX_OPERANDS: usize = 11;
/// The most of them that are sums.
pub const MAX_SUMS: usize = 3;

/// What a sweep computes for each element.
pub trait Formula: 'static {
    /// Numbers that are the same for every element. Changing them never recompiles a kernel.
    type Coefficients<T>: Fields<T>;
    /// One element of each tensor.
    type Operands<T>: Fields<T>;

    /// Whether the CPU gets a further loop with the codecs of halves fused in. Without it they go
    /// through tiles, which is slower. The loop takes long to compile, so it is for what every step runs.
    const FUSES_HALVES: bool = false;

    /// Whether a gradient is clamped to where its square is finite. Otherwise one huge element would
    /// fill a second moment with the largest number, and the ratio of the moments would be huge too.
    const CLAMPS_GRADIENT: bool = true;

    /// The maths. It, and all that it calls, must be `#[inline(always)]`.
    fn apply<L: Lane>(k: &Self::Coefficients<L>, x: &mut Self::Operands<L>);
}

/// Declares formulas in the form of functions: `fn Name<L>(k: Coefficients<L>, x: Operands<L>) { .. }`.
///
/// Each becomes a type that implements [`Formula`]. `L` is a [`Lane`], and `x` is mutable.
#[macro_export]
macro_rules! formulas {
    ($(
        $(#[$meta:meta])*
        $vis:vis fn $name:ident<$lane:ident>($k:tt: $coefficients:ty, $x:tt: $operands:ty $(,)?) $body:block
    )+) => {$(
        $(#[$meta])*
        $vis struct $name;

        impl $crate::formula::Formula for $name {
            type Coefficients<$lane> = $coefficients;
            type Operands<$lane> = $operands;

            #[inline(always)]
            fn apply<$lane: $crate::lane::Lane>($k: &$coefficients, $x: &mut $operands) $body
        }
    )+};
}

/// What multiplies every [`Role::Gradient`] operand. The factors are applied in turn, since their
/// product can underflow where neither does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GradientScale<T> {
    /// The reciprocal of the loss scale.
    pub unscale: T,
    /// The guard's multiplier, negated to maximise.
    pub clip: T,
}

impl GradientScale<f64> {
    /// Leaves gradients as they are.
    pub const NONE: Self = Self { unscale: 1.0, clip: 1.0 };
}

/// Applies a formula between `load` and `store`, which take the operand's position and role. Every device
/// goes through this, so the roles mean the same on all of them.
///
/// `found_finite` is told which elements of the gradient are finite, unless all are known to be.
/// `store` gets the value and then the [salt](crate::noise::salted), which is the gradient or else
/// the first operand that is only read. For a device that rounds afterwards, the salt is also stored
/// as one more operand.
#[inline(always)]
pub(crate) fn evaluate<F: Formula, L: Lane>(
    k: &F::Coefficients<L>,
    scale: GradientScale<L>,
    mut load: impl FnMut(usize, Role) -> L,
    mut found_finite: impl FnMut(L::Mask),
    mut store: impl FnMut(usize, Role, L, L),
) {
    let (zero, mut salt) = (scale.clip.lit(0.0), None);
    let mut operands = F::Operands::from_fn(
        #[inline(always)]
        |Field { position, role, .. }| match role {
            Role::Gradient => {
                let grad = load(position, role) * scale.unscale * scale.clip;
                *salt.insert(admit::<F, L>(grad, &mut found_finite))
            }
            Role::Read if salt.is_none() => *salt.insert(load(position, role)),
            _ if role.reads() => load(position, role),
            _ => zero,
        },
    );
    let salt = salt.unwrap_or(zero);
    store(<F::Operands<L>>::LEN, Role::Write, salt, salt);

    F::apply(k, &mut operands);
    // A weight is the last to be ready. Storing the rest first frees their registers meanwhile.
    let mut updates = [zero; MAX_OPERANDS];
    operands.for_each(
        #[inline(always)]
        |Field { position, role, .. }, value: L| match role {
            Role::Read | Role::Gradient => {}
            Role::Moment => store(position, role, value.flush_subnormal(), salt),
            Role::Update => updates[position] = value,
            Role::RoughGradientSquares => store(position, role, salt, salt),
            _ => store(position, role, value, salt),
        },
    );
    F::Operands::from_fn(
        #[inline(always)]
        |Field { position, role, .. }| {
            if role == Role::Update {
                store(position, role, updates[position], salt);
            }
        },
    );
}

/// The gradient as a formula sees it: zero where it is not finite, and clamped where it is huge.
#[inline(always)]
fn admit<F: Formula, L: Lane>(grad: L, found_finite: &mut impl FnMut(L::Mask)) -> L {
    let bound = if F::CLAMPS_GRADIENT { L::LIMITS.max_to_square() } else { L::LIMITS.max };
    if L::is_all_set(grad.abs().le(grad.lit(bound))) {
        return grad;
    }
    rarely();
    let is_finite = grad.abs().le(grad.lit(L::LIMITS.max));
    found_finite(is_finite);
    grad.min(grad.lit(bound)).max(grad.lit(-bound)).zero_unless(is_finite)
}
