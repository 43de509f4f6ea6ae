//! Structs of named coefficients and operands, which formulas are written against.

/// What a sweep does with an operand, before and after the formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Read.
    Read,
    /// Read, then unscaled and clipped. An element that is not finite counts as zero, and one whose
    /// square would overflow is clamped.
    Gradient,
    /// Written. The formula finds zero in it.
    Write,
    /// Read and written.
    Update,
    /// Read and written, with subnormals stored as zero.
    Moment,
    /// Summed over all elements, as a [`BinnedSum`](crate::binned::BinnedSum).
    Sum,
    /// The same, after squaring.
    SumOfSquares,
    /// The same, but a CPU adds the squares in the sweep's own precision, which costs next to nothing.
    /// The result then depends on the device and the layout, so nothing may be computed from it.
    RoughSquares,
    /// The same of the `Gradient` operand, whatever the formula leaves in this one.
    RoughGradientSquares,
}

impl Role {
    /// Whether the formula sees the operand's elements.
    #[inline(always)]
    pub fn reads(self) -> bool {
        matches!(self, Role::Read | Role::Gradient | Role::Update | Role::Moment)
    }

    /// Whether each element is stored.
    #[inline(always)]
    pub fn writes(self) -> bool {
        matches!(self, Role::Write | Role::Update | Role::Moment)
    }

    /// Whether stochastic rounding takes a [salt](crate::noise::salted). Moments go without, since
    /// they start anew whenever their random numbers do.
    #[inline(always)]
    pub fn is_salted(self) -> bool {
        matches!(self, Role::Write | Role::Update)
    }

    /// Whether all elements are summed.
    #[inline(always)]
    pub fn reduces(self) -> bool {
        matches!(self, Role::Sum | Role::SumOfSquares) || self.is_rough()
    }

    /// Whether that sum need not be exact.
    #[inline(always)]
    pub fn is_rough(self) -> bool {
        matches!(self, Role::RoughSquares | Role::RoughGradientSquares)
    }
}

/// One field of a struct made by [`fields!`](crate::fields!).
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// How many fields come before it.
    pub position: usize,
    /// The field's name.
    pub name: &'static str,
    /// The field's role, where it is an operand.
    pub role: Role,
}

/// A struct whose fields all have type `T`, and can be visited in order.
///
/// # Safety
/// Both methods must give the same fields with the same roles, numbered from 0, whatever `T` is.
/// Kernels read and write memory by those roles. [`fields!`](crate::fields!) sees to that.
pub unsafe trait Fields<T>: Sized {
    /// The number of fields.
    const LEN: usize;

    /// Builds the struct, field by field.
    fn from_fn(make: impl FnMut(Field) -> T) -> Self;
    /// Takes the struct apart, field by field.
    fn for_each(self, visit: impl FnMut(Field, T));
}

/// Declares structs of named coefficients or operands, generic over what each field holds.
///
/// An operand states its [`Role`] after a colon; without one it is a `Moment`.
#[macro_export]
macro_rules! fields {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident { $($(#[$doc:meta])* $field:ident $(: $role:ident)?),+ $(,)? }
    )+) => {$(
        $(#[$meta])*
        $vis struct $name<T> { $($(#[$doc])* $vis $field: T),+ }

        const _: () = {
            use $crate::fields::{Field, Fields, Role};

            #[allow(non_camel_case_types)]
            enum Position { $($field),+ }

            // SAFETY: both methods are made from one list.
            unsafe impl<T> Fields<T> for $name<T> {
                const LEN: usize = [$(Position::$field),+].len();

                #[inline(always)]
                fn from_fn(mut make: impl FnMut(Field) -> T) -> Self {
                    Self { $($field: make($crate::fields!(@field $field $($role)?))),+ }
                }

                #[inline(always)]
                fn for_each(self, mut visit: impl FnMut(Field, T)) {
                    $(visit($crate::fields!(@field $field $($role)?), self.$field);)+
                }
            }
        };
    )+};
    (@field $field:ident) => { $crate::fields!(@field $field Moment) };
    (@field $field:ident $role:ident) => {
        Field { position: Position::$field as usize, name: stringify!($field), role: Role::$role }
    };
}

// SAFETY: there are no fields.
unsafe impl<T> Fields<T> for () {
    const LEN: usize = 0;

    #[inline(always)]
    fn from_fn(_: impl FnMut(Field) -> T) {}

    #[inline(always)]
    fn for_each(self, _: impl FnMut(Field, T)) {}
}

/// The fields of one struct, then of another.
#[expect(clippy::redundant_closure, reason = "a call through `&mut` need not be inlined")]
// SAFETY: both methods number the second's fields on from the first's.
unsafe impl<T, A: Fields<T>, B: Fields<T>> Fields<T> for (A, B) {
    const LEN: usize = A::LEN + B::LEN;

    #[inline(always)]
    fn from_fn(mut make: impl FnMut(Field) -> T) -> Self {
        let first = A::from_fn(
            #[inline(always)]
            |field| make(field),
        );
        let second = B::from_fn(
            #[inline(always)]
            |field| make(Field { position: A::LEN + field.position, ..field }),
        );
        (first, second)
    }

    #[inline(always)]
    fn for_each(self, mut visit: impl FnMut(Field, T)) {
        self.0.for_each(
            #[inline(always)]
            |field, value| visit(field, value),
        );
        self.1.for_each(
            #[inline(always)]
            |field, value| visit(Field { position: A::LEN + field.position, ..field }, value),
        );
    }
}
