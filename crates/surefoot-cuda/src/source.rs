//! Every kernel's text: a few definitions, then `common.cu`, then the kernel's own file.

use surefoot_kernels::binned::BIN_BITS;
use surefoot_kernels::blocks::BLOCK;
use surefoot_kernels::codec::Codec;
use surefoot_kernels::device::{SPAN, SPAN_LANES};
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::linalg::{NEGATIVE_TOLERANCE, SIGN_TIE, SYMMETRY_TOLERANCE};
use surefoot_kernels::order::{BAND, CHUNK, LANES, ROW_LANES};

use crate::print::{self, constants};
use crate::signature::Signature;

/// Threads per block, unless a kernel has a reason for another number.
pub(crate) const THREADS: usize = 256;

/// The rows and columns whose dot products one block keeps in registers.
pub(crate) const DOTS_TILE: (usize, usize) = (7, 3);

/// The threads that share the inverse of a block of this side: each has up to 32 elements of a column.
pub(crate) fn threads_per_inverse(side: usize) -> usize {
    side * side.div_ceil(32)
}

/// All that a kernel is specialised on. Sizes and coefficients come in its table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    Sweep(Signature),
    MergeChunks,
    /// One of the entries of `margins.cu`.
    Margins(&'static str, Dtype),
    Mirror(Dtype),
    /// For blocks up to this side, a power of two.
    Inverse(Dtype, usize),
    /// One of the entries of `linalg.cu`.
    Linalg(&'static str, Dtype),
    /// One of the entries of `vectors.cu`.
    Vectors(&'static str, Dtype),
}

impl Source {
    pub fn entry(&self) -> &'static str {
        match self {
            Source::Sweep(_) => "sweep",
            Source::MergeChunks => "merge_chunks",
            Source::Mirror(_) => "mirror",
            Source::Inverse(..) => "invert",
            Source::Margins(entry, _) | Source::Linalg(entry, _) | Source::Vectors(entry, _) => {
                entry
            }
        }
    }

    pub fn threads(&self) -> u32 {
        (match self {
            Source::Sweep(signature) => LANES / signature.width,
            // Small blocks go several to a thread block.
            Source::Inverse(_, side) => threads_per_inverse(*side).max(128),
            _ => THREADS,
        }) as u32
    }

    pub fn text(&self) -> String {
        let (dtype, generated, file) = match self {
            Source::Sweep(signature) => (
                signature.kernel.precision,
                signature.definitions(),
                concat!(include_str!("kernels/binned.cu"), include_str!("kernels/sweep.cu")),
            ),
            Source::MergeChunks => (
                Dtype::F64,
                String::new(),
                concat!(include_str!("kernels/binned.cu"), include_str!("kernels/merge.cu")),
            ),
            Source::Margins(_, dtype) => {
                let codec = print::codec("Codec", Codec::nearest(*dtype));
                (dtype.computed_in(), codec, include_str!("kernels/margins.cu"))
            }
            Source::Mirror(dtype) => (*dtype, String::new(), include_str!("kernels/mirror.cu")),
            Source::Inverse(dtype, side) => {
                let sizes = constants([("SIDE", *side), ("TEAM", threads_per_inverse(*side))]);
                (*dtype, sizes + &tolerances(*dtype), include_str!("kernels/inverse.cu"))
            }
            Source::Linalg(_, dtype) => {
                (*dtype, tolerances(*dtype), include_str!("kernels/linalg.cu"))
            }
            Source::Vectors(_, dtype) => {
                let (rows, columns) = DOTS_TILE;
                let sizes = constants([
                    ("SPAN", SPAN),
                    ("SPAN_LANES", SPAN_LANES),
                    ("ROWS", rows),
                    ("COLUMNS", columns),
                ]);
                (*dtype, sizes, include_str!("kernels/vectors.cu"))
            }
        };
        let real = if dtype == Dtype::F64 { "double" } else { "float" };
        let threads = self.threads() as usize;
        let sizes = constants([
            ("THREADS", threads),
            ("CHUNK", CHUNK),
            ("BLOCK", BLOCK),
            ("LANES", LANES),
            ("ROW_LANES", ROW_LANES),
            ("BAND", BAND),
            ("BIN_BITS", BIN_BITS as usize),
        ]);
        format!(
            "typedef {real} Real;\n{sizes}{}{generated}{file}",
            include_str!("kernels/common.cu")
        )
    }
}

/// The CPU's, and the codes of `BlockStatus`.
fn tolerances(dtype: Dtype) -> String {
    let named = [
        ("SYMMETRY_TOLERANCE", SYMMETRY_TOLERANCE),
        ("NEGATIVE_TOLERANCE", NEGATIVE_TOLERANCE),
        ("SIGN_TIE", SIGN_TIE),
        ("EPSILON", dtype.limits().epsilon),
    ];
    named.map(|(name, value)| format!("constexpr Real {name} = {value:e};\n")).concat()
        + "enum Status { Done, NotFinite, NotSymmetric, NotPositiveDefinite, STATUSES };\n"
}
