//! Which moments can be kept in 8 bits, and how state goes from one width to another.

use surefoot_kernels::blocks::Blocks;
use surefoot_kernels::codec::Codec;
use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::minifloat::Minifloat::{self, Signed, Unsigned};
use surefoot_kernels::noise::{Key, Numbering};
use surefoot_kernels::program::{Array, Operand, Runner, View};
use surefoot_kernels::{Result, ensure};

use crate::state::SlotSpec;
use crate::{Dtype, Tensor};

/// A moment that survives 8 bits.
pub(crate) struct EightBit {
    name: &'static str,
    pub format: Minifloat,
    /// The slots of its codes and of its scales. Neither has the moment's own name, so that no
    /// program takes the codes for numbers.
    pub slots: [&'static str; 2],
}

macro_rules! eight_bit {
    ($($format:ident: $($name:literal),+;)+) => {
        &[$($(EightBit { name: $name, format: $format, slots: [concat!($name, "_8bit"), concat!($name, "_scales")] }),+),+]
    };
}

/// Methods share these names with PyTorch, and each means the same in all of them. Any other moment
/// is kept in `bf16`: the noise would drown AdEMAMix's slow average and raise AMSGrad's maximum, Sophia's Hessian needs both a
/// sign and a square's range, and Rprop's state is no average.
const MOMENTS: &[EightBit] = eight_bit! {
    Signed: "exp_avg", "momentum_buffer", "exp_avg_diff", "last_grad";
    Unsigned: "exp_avg_sq", "square_avg", "sum", "exp_inf", "acc_delta", "variance";
};

impl EightBit {
    /// The moment of this name, if it is one.
    pub fn named(name: &str) -> Option<&'static Self> {
        MOMENTS.iter().find(|it| it.name == name)
    }
}

/// The name of every slot that holds codes or scales.
pub fn eight_bit_slots() -> impl Iterator<Item = &'static str> {
    MOMENTS.iter().flat_map(|it| it.slots)
}

/// Whether two dtypes are different widths of a slot that is computed in `f32`.
pub fn is_other_width(own: Dtype, other: Dtype) -> bool {
    own != other && [own, other].iter().all(|it| it.is_half() || *it == Dtype::F32)
}

impl SlotSpec {
    /// The slots that hold this one's array in another width, if a state has it so. A front then
    /// puts the array's [`planes`](Self::planes) in their place, which it fills by [`recode`].
    pub fn in_other_width(
        &self,
        dtype_of: impl Fn(&'static str) -> Option<Dtype>,
    ) -> Option<&[&'static str]> {
        let wide = std::slice::from_ref(&self.array);
        if self.name != self.array {
            return (self.codec.has_blocks() && dtype_of(self.array).is_some()).then_some(wide);
        }
        match dtype_of(self.name) {
            Some(found) => {
                (is_other_width(self.dtype(), found) && !self.is_consumed).then_some(wide)
            }
            None => {
                let slots = &EightBit::named(self.name)?.slots;
                slots.iter().all(|slot| dtype_of(slot).is_some()).then_some(slots)
            }
        }
    }

    /// This slot, and among the given ones any that holds its scales.
    pub fn planes<'a>(&self, specs: &'a [Self]) -> impl Iterator<Item = &'a Self> + use<'a> {
        let array = self.array;
        specs.iter().filter(move |spec| spec.array == array)
    }
}

/// Copies an array from the planes of one width to those of another. A shard comes with its numbering.
pub fn recode(
    to: Vec<Tensor<'_>>,
    from: Vec<Tensor<'_>>,
    numbering: Option<Numbering>,
) -> Result<()> {
    let shape = to[0].shape().to_vec();
    let scales = Blocks::shape_of_scales(&shape);
    let is_well_formed = match &from[..] {
        [wide] => wide.dtype().size() > 1,
        [codes, own] => {
            (codes.dtype().size(), own.dtype(), own.shape()) == (1, Dtype::U8, &scales[..])
                && own.region().layout.is_dense()
        }
        _ => false,
    };
    ensure!(
        is_well_formed
            && from.iter().all(|it| it.place() == to[0].place())
            && from[0].shape() == shape,
        Mismatch,
        "its state is {:?}, which is no moment of shape {shape:?} in any width",
        Vec::from_iter(from.iter().map(|it| format!("{} {:?}", it.dtype(), it.shape())))
    );

    let array = |planes: &[View]| match planes {
        [codes, scales] => {
            let format = if codes.dtype() == Signed.dtype() { Signed } else { Unsigned };
            let (view, second) = (codes.clone(), Some(scales.clone()));
            // Each format draws its own numbers, so that a ratio of moments is not biased.
            Operand::Array(Array {
                codec: Codec::Scaled(format),
                view,
                second,
                key: Key(0).with(format as u64),
            })
        }
        _ => (&planes[0]).into(),
    };
    let (_mode, mut runner, count) = (DefaultFloatMode::enter(), Runner::default(), to.len());
    let (mut tensors, mut run) = (Vec::from_iter(to.into_iter().chain(from)), runner.start());
    run.call(0, &mut tensors, |program, views| {
        program.numbering = numbering;
        program.copy(array(&views[..count]), array(&views[count..]));
    });
    run.execute_if(|| Ok(true), None).map(drop)
}
