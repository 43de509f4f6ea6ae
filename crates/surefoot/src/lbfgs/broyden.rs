//! A dense inverse Hessian under the self-scaled Broyden update (Al-Baali 1998), with the choice of
//! parameters of Urbán, Stefanou and Pons (2025). For a step `s` and a change of gradient `y`:
//!
//! ```text
//! v = s / s·y − Hy / y·Hy
//! H = (H − Hy Hy' / y·Hy + φ (y·Hy) v v') / τ + s s' / s·y
//! ```
//!
//! `H` starts as `s·y / y·y` times the identity. An iteration makes one pass over one triangle: the
//! pass that finds `Hy` and `Hg` also writes the update before, which waited as four vectors.

use serde::{Deserialize, Serialize};
use surefoot_kernels::device::DeviceId;
use surefoot_kernels::ensure;
use surefoot_kernels::linalg::packed::{Update, packed_len, scratch_len, update_and_multiply};
use surefoot_kernels::vectors::Space;

use super::host;
use super::options::Method;
use crate::slices::{dot, zeros};
use crate::{Result, Tensor};

/// Where `y` is parallel to `H⁻¹ s` within this, the parameters are those of BFGS.
const PARALLEL: f64 = 1e-14;

#[derive(Debug)]
pub struct Broyden {
    pub state: State,
    /// The matrix before the waiting update.
    pub triangle: Vec<f64>,
    /// The waiting update's two columns and two rows, then `s` and `y` of the waiting pair.
    pub vectors: Vec<f64>,
    /// `g`, `Hg` and `Hy`.
    products: Vec<f64>,
    scratch: Vec<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// What the waiting update multiplies the triangle by. `None` while `H` is the identity.
    keep: Option<f64>,
    /// `g·Hg` of the last direction, if that was finite.
    decrement: f64,
    /// The waiting pair's `s·H⁻¹s`, or 0 if that is unknown.
    waiting_pair: Option<f64>,
}

impl Broyden {
    /// The identity.
    pub fn new(space: &Space) -> Result<Self> {
        let (variables, limit) = (space.extent().len, Method::MAX_DENSE_VARIABLES);
        ensure!(
            variables <= limit,
            InvalidInput,
            "SSBroyden takes at most {limit} variables, not {variables}: use L-BFGS for more"
        );
        let place = space.device().id();
        ensure!(place == DeviceId::Cpu, Unsupported, "SSBroyden runs on the CPU, not on {place}");
        Self::allocate(variables)
    }

    fn allocate(variables: usize) -> Result<Self> {
        let [triangle, vectors, products, scratch] =
            [packed_len(variables), 6 * variables, 3 * variables, scratch_len(variables)]
                .map(zeros);
        let (triangle, vectors, products, scratch) = (triangle?, vectors?, products?, scratch?);
        Ok(Self { state: State::default(), triangle, vectors, products, scratch })
    }

    /// One that starts from the matrix with these elements, of which it reads the lower triangle.
    pub fn starting_from(variables: usize, element: impl Fn(usize, usize) -> f64) -> Result<Self> {
        let mut broyden = Self::allocate(variables)?;
        broyden.assign(element);
        Ok(broyden)
    }

    fn assign(&mut self, element: impl Fn(usize, usize) -> f64) {
        let len = self.len();
        let places = (0..len).flat_map(|i| (0..=i).map(move |j| (i, j)));
        self.triangle.iter_mut().zip(places).for_each(|(out, (i, j))| *out = element(i, j));
        self.vectors[..4 * len].fill(0.0);
        self.state.keep = Some(1.0);
    }

    fn len(&self) -> usize {
        self.products.len() / 3
    }

    pub fn has_scale(&self) -> bool {
        self.state.keep.is_some() || self.state.waiting_pair.is_some()
    }

    /// Goes back to the identity. Tells whether that is a change.
    pub fn forget(&mut self) -> bool {
        let had_scale = self.has_scale();
        self.state = State::default();
        had_scale
    }

    /// Takes a pair with positive curvature. To scale itself, the update must know that `s` was so
    /// long a step `along` the last direction, which had this slope. Otherwise it is that of BFGS.
    pub fn learn(&mut self, [s, y]: [Tensor<'_>; 2], along: Option<(f64, f64)>) -> Result<()> {
        let (len, decrement) = (self.len(), self.state.decrement);
        let (s_out, y_out) = self.vectors[4 * len..].split_at_mut(len);
        host::read_into(s_out, s).and(host::read_into(y_out, y))?;
        // A direction that bounds have bent is no longer `−Hg`.
        let along = along.filter(|(_, slope)| (slope + decrement).abs() <= 1e-5 * decrement);
        let length = along.map(|(step, slope)| -step * step * slope).filter(|it| it.is_finite());
        self.state.waiting_pair = Some(length.unwrap_or(0.0));
        Ok(())
    }

    /// `−H g`.
    pub fn direction(&mut self, gradient: Tensor<'_>) -> Result<&[f64]> {
        let len = self.len();
        host::read_into(&mut self.products[..len], gradient)?;
        let mut pair = self.state.waiting_pair.take();
        if let (None, Some(length)) = (self.state.keep, &mut pair) {
            let (s, y) = self.vectors[4 * len..].split_at(len);
            let scale = dot(s, y) / dot(y, y);
            *length = dot(s, s) / scale;
            self.assign(|i, j| if i == j { scale } else { 0.0 });
        }

        let [g, hg, hy] = parts(&mut self.products);
        let [p, q, u, w, s, y] = parts(&mut self.vectors);
        if let Some(keep) = self.state.keep.as_mut() {
            let update = Update { keep: *keep, left: [p, q], right: [u, w] };
            update_and_multiply(&mut self.triangle, update, [g, y], [hg, hy], &mut self.scratch);
            let weights = pair.and_then(|length| Weights::new(len, length, dot(s, y), dot(y, hy)));
            let Weights { old, hy_hy, hy_s, s_s } = weights.unwrap_or(Weights::NO_CHANGE);
            *keep = old;
            let (hy_g, s_g) = (dot(hy, g), dot(s, g));
            for i in 0..len {
                (u[i], w[i]) = (hy[i], s[i]);
                (p[i], q[i]) = (hy_hy * hy[i] + hy_s * s[i], hy_s * hy[i] + s_s * s[i]);
                hg[i] = old * hg[i] + p[i] * hy_g + q[i] * s_g;
            }
        } else {
            hg.copy_from_slice(g);
        }
        self.state.decrement = Some(dot(g, hg)).filter(|it| it.is_finite()).unwrap_or(0.0);
        hg.iter_mut().for_each(|element| *element = -*element);
        Ok(hg)
    }

    /// One column of `H`, as the last direction used it.
    pub fn column(&self, j: usize) -> Vec<f64> {
        let [p, q, u, w] = [0, 1, 2, 3].map(|part| &self.vectors[part * self.len()..]);
        let element = |i: usize| match self.state.keep {
            Some(keep) => {
                keep * self.triangle[packed_len(i.max(j)) + i.min(j)] + p[i] * u[j] + q[i] * w[j]
            }
            None => f64::from(i == j),
        };
        (0..self.len()).map(element).collect()
    }

    /// `H v`, without the pair that is waiting. It changes nothing, and is not tuned.
    pub fn multiply(&self, vector: &[f64]) -> Vec<f64> {
        let (Some(keep), len) = (self.state.keep, self.len()) else { return vector.to_vec() };
        let (mut out, mut rest) = (vec![0.0; len], &self.triangle[..]);
        for i in 0..len {
            let row;
            (row, rest) = rest.split_at(i + 1);
            out[..i].iter_mut().zip(row).for_each(|(out, element)| *out += element * vector[i]);
            out[i] += dot(row, vector);
        }
        let [p, q, u, w] = [0, 1, 2, 3].map(|part| &self.vectors[part * len..][..len]);
        let (u, w) = (dot(u, vector), dot(w, vector));
        (0..len).map(|i| keep * out[i] + p[i] * u + q[i] * w).collect()
    }
}

fn parts<const N: usize>(mut vectors: &mut [f64]) -> [&mut [f64]; N] {
    let len = vectors.len() / N;
    [(); N].map(|()| vectors.split_off_mut(..len).expect("there are so many"))
}

/// What multiplies the old matrix and each outer product in the new one.
struct Weights {
    old: f64,
    hy_hy: f64,
    hy_s: f64,
    s_s: f64,
}

impl Weights {
    const NO_CHANGE: Self = Self { old: 1.0, hy_hy: 0.0, hy_s: 0.0, s_s: 0.0 };

    /// `length` is `s·H⁻¹s`. `None` if rounding has left no usable update.
    fn new(variables: usize, length: f64, sy: f64, yhy: f64) -> Option<Self> {
        let (phi, tau) = parameters(variables, length / sy, yhy / sy);
        let weights = Self {
            old: 1.0 / tau,
            hy_hy: (phi - 1.0) / (tau * yhy),
            hy_s: -phi / (tau * sy),
            s_s: (1.0 + phi * (yhy / sy) / tau) / sy,
        };
        let total = weights.old + weights.hy_hy + weights.hy_s + weights.s_s;
        (yhy > 0.0 && total.is_finite()).then_some(weights)
    }
}

/// `φ` and `τ`, from `b = s·H⁻¹s / s·y` and `h = y·Hy / s·y`.
fn parameters(variables: usize, b: f64, h: f64) -> (f64, f64) {
    let a = b * h - 1.0;
    if a <= PARALLEL || variables == 1 {
        return (1.0, 1.0);
    }
    // `1 − √(a / (1 + a))`, in a form that does not cancel.
    let gap = 1.0 / ((1.0 + a) * (1.0 + (a / (1.0 + a)).sqrt()));
    let rho = (h * gap).min(1.0);
    let theta = ((rho - 1.0) / a).max((1.0 / rho).min((1.0 - b) / b));
    let sigma = 1.0 + a * theta;
    let (q, t) = (libm::pow(sigma.abs(), 1.0 / (1.0 - variables as f64)), (1.0 / b).min(1.0));
    let tau = if theta <= 0.0 { (t * q).min(sigma) } else { t * q.min(1.0 / theta) };
    ((1.0 - theta) / sigma, tau)
}
