//! A [`Lane`] that computes nothing and records everything, so that a compiler can print the maths.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use crate::fields::Fields;
use crate::formula::{Formula, GradientScale, evaluate};
use crate::lane::{Lane, Lane32, Limits, Word};
use crate::vector::Real;

/// The type of a recorded value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A floating-point number.
    Real,
    /// An unsigned 32-bit integer.
    Word,
    /// The result of a comparison.
    Flag,
}

/// How a value came about. A `usize` is the position of an earlier value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Node {
    /// One of the numbers shared by all elements: the gradient's two factors, then the coefficients.
    Coefficient(usize),
    /// An operand of a formula, or an argument of a function.
    Input(usize),
    /// A constant, already rounded to its type.
    Literal(f64),
    /// An operator on one value, spelled as in C.
    Prefix(&'static str, usize),
    /// An operator between two values, spelled as in C.
    Infix(usize, &'static str, usize),
    /// The square root.
    Sqrt(usize),
    /// The magnitude.
    Abs(usize),
    /// `a * b + c`, rounded once.
    MulAdd(usize, usize, usize),
    /// The second if the first is set, else the third.
    Select(usize, usize, usize),
    /// The same bits as another kind.
    Reinterpret(usize),
}

/// Straight-line code.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Every value, in the order computed.
    pub values: Vec<(Kind, Node)>,
    /// Which value each written operand ends with: `(operand, value)`. The salt counts as one.
    pub results: Vec<(usize, usize)>,
    /// The value that says whether the gradient is finite, if there is a gradient.
    pub is_finite: Option<usize>,
}

/// Where symbols record themselves.
#[derive(Default)]
pub struct Tape(RefCell<Vec<(Kind, Node)>>);

/// A recorded value of type `T`: `f32`, `f64`, `u32` or `bool`.
#[derive(Clone, Copy)]
pub struct Symbol<'t, T> {
    tape: &'t Tape,
    position: usize,
    kind: PhantomData<T>,
}

/// A type that a [`Symbol`] can stand for.
pub trait Recorded: Copy {
    /// Its name in a trace.
    const KIND: Kind;
}

impl<T: Real> Recorded for T {
    const KIND: Kind = Kind::Real;
}

impl Recorded for u32 {
    const KIND: Kind = Kind::Word;
}

impl Recorded for bool {
    const KIND: Kind = Kind::Flag;
}

impl Tape {
    /// Records a value.
    pub fn push<T: Recorded>(&self, node: Node) -> Symbol<'_, T> {
        let mut values = self.0.borrow_mut();
        values.push((T::KIND, node));
        Symbol { tape: self, position: values.len() - 1, kind: PhantomData }
    }

    /// The trace of a function that returns `result`.
    pub fn returning<T>(&self, result: Symbol<'_, T>) -> Trace {
        Trace { values: self.0.take(), results: vec![(0, result.position)], is_finite: None }
    }
}

pub(crate) fn formula<F: Formula, T: Real>() -> Trace {
    let tape = Tape::default();
    let coefficient = |position| tape.push::<T>(Node::Coefficient(position));
    let scale = GradientScale { unscale: coefficient(0), clip: coefficient(1) };
    let k = F::Coefficients::from_fn(|field| coefficient(2 + field.position));
    let (mut results, mut is_finite) = (Vec::new(), None);
    evaluate::<F, _>(
        &k,
        scale,
        |operand, _| tape.push(Node::Input(operand)),
        |flag: Symbol<'_, bool>| is_finite = Some(flag.position),
        |operand, _, value, _| results.push((operand, value.position)),
    );
    Trace { values: tape.0.take(), results, is_finite }
}

impl<'t, T> Symbol<'t, T> {
    fn infix<R: Recorded>(self, operator: &'static str, other: Self) -> Symbol<'t, R> {
        self.tape.push(Node::Infix(self.position, operator, other.position))
    }
}

macro_rules! record_operators {
    ($($operator:ident $method:ident $spelling:literal),*) => {$(
        impl<T: Recorded> $operator for Symbol<'_, T> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.infix($spelling, other)
            }
        }
    )*};
}
record_operators!(Add add "+", Sub sub "-", Mul mul "*", Div div "/");
record_operators!(BitAnd bitand "&", BitOr bitor "|", BitXor bitxor "^");

impl<T: Real> Neg for Symbol<'_, T> {
    type Output = Self;
    fn neg(self) -> Self {
        self.tape.push(Node::Prefix("-", self.position))
    }
}

impl Not for Symbol<'_, bool> {
    type Output = Self;
    fn not(self) -> Self {
        self.tape.push(Node::Prefix("!", self.position))
    }
}

impl Shl<u32> for Symbol<'_, u32> {
    type Output = Self;
    fn shl(self, places: u32) -> Self {
        self.infix("<<", self.lit(places))
    }
}

impl Shr<u32> for Symbol<'_, u32> {
    type Output = Self;
    fn shr(self, places: u32) -> Self {
        self.infix(">>", self.lit(places))
    }
}

impl<'t, T: Real> Lane for Symbol<'t, T> {
    type Mask = Symbol<'t, bool>;

    const LIMITS: Limits = T::LIMITS;

    fn lit(self, value: f64) -> Self {
        self.tape.push(Node::Literal(T::from_double(value).to_double()))
    }

    fn sqrt(self) -> Self {
        self.tape.push(Node::Sqrt(self.position))
    }

    fn abs(self) -> Self {
        self.tape.push(Node::Abs(self.position))
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.tape.push(Node::MulAdd(self.position, factor.position, addend.position))
    }

    fn lt(self, other: Self) -> Self::Mask {
        self.infix("<", other)
    }

    fn le(self, other: Self) -> Self::Mask {
        self.infix("<=", other)
    }

    fn eq(self, other: Self) -> Self::Mask {
        self.infix("==", other)
    }

    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        mask.tape.push(Node::Select(mask.position, if_true.position, if_false.position))
    }
}

impl<'t> Lane32 for Symbol<'t, f32> {
    type Word = Symbol<'t, u32>;

    fn to_bits(self) -> Self::Word {
        self.tape.push(Node::Reinterpret(self.position))
    }

    fn from_bits(bits: Self::Word) -> Self {
        bits.tape.push(Node::Reinterpret(bits.position))
    }
}

impl<'t> Word for Symbol<'t, u32> {
    type Mask = Symbol<'t, bool>;

    fn lit(self, value: u32) -> Self {
        self.tape.push(Node::Literal(value.into()))
    }

    fn eq(self, other: Self) -> Self::Mask {
        self.infix("==", other)
    }

    fn max(self, other: Self) -> Self {
        Word::select(self.infix("<", other), other, self)
    }

    fn min(self, other: Self) -> Self {
        Word::select(self.infix("<", other), self, other)
    }

    fn select(mask: Self::Mask, if_true: Self, if_false: Self) -> Self {
        mask.tape.push(Node::Select(mask.position, if_true.position, if_false.position))
    }
}
