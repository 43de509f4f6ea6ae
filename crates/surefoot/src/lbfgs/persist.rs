//! A run as numbers and named tensors, and back.
//!
//! Dot products of pairs are not saved: they come out the same when computed again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use surefoot_kernels::device::Device;
use surefoot_kernels::linalg::packed::packed_len;
use surefoot_kernels::vectors::Space;
use surefoot_kernels::{ensure, error};

use super::broyden::{self, Broyden};
use super::compact::Curvature;
use super::driver::{Driver, Progress};
use super::host::{elements, vector};
use super::inverse_hessian::Form;
use super::limits::Limits;
use super::options::{Lbfgs, Method};
use super::triangle::{Triangle, entries_in};
use crate::slices::zeros;
use crate::{Dtype, Result, Tensor};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::tensor::Buffer;

const LIMITS: [&str; 3] = ["lower", "upper", "l1"];
const VECTORS: [&str; 6] =
    ["x", "gradient", "trial_x", "trial_gradient", "direction", "lowest_gradient"];

/// All of a run that is not a tensor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Snapshot {
    options: Lbfgs,
    progress: Progress,
    variables: usize,
    pairs: usize,
    dropped: u64,
    /// The lengths of the [`LIMITS`].
    limits: [usize; 3],
    /// Which pairs the active set's products cover.
    products: Option<(u64, usize)>,
    /// How many of the pairs are out of use.
    #[serde(default)]
    retired: usize,
    #[serde(default)]
    form: SavedForm,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedForm {
    #[default]
    Pairs,
    ScaledPairs,
    Dense(broyden::State),
}

impl Snapshot {
    /// The tensors whose lengths decide what [`Driver::import`] allocates, with those lengths.
    pub(super) fn lengths(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let products =
            self.products.map(|(_, rows)| ("products", 4 * entries_in(rows.min(1 << 30))));
        let is_dense =
            matches!(self.form, SavedForm::Dense(_)) || self.options.method == Method::SsBroyden;
        let matrix = is_dense.then(|| ("matrix", packed_len(self.variables.min(1 << 30))));
        let limits = LIMITS.into_iter().zip(self.limits);
        limits.chain([("x", self.variables)]).chain(products).chain(matrix)
    }
}

fn pair_names(index: usize) -> [String; 2] {
    ["s", "y"].map(|half| format!("{half}{index}"))
}

impl Driver {
    /// The whole state.
    pub fn export(&self) -> Result<(Snapshot, Vec<(String, Tensor<'_>)>)> {
        let Self { accepted, trial, direction, lowest_gradient, estimate, .. } = self;
        let vectors = [
            &accepted.x,
            &accepted.gradient,
            &trial.x,
            &trial.gradient,
            direction,
            lowest_gradient,
        ];
        let mut tensors: Vec<_> =
            VECTORS.map(String::from).into_iter().zip(vectors.map(Buffer::tensor)).collect();
        let (ring, pairs) = (&estimate.ring, estimate.ring.recent().len());
        let halves = ring.recent().flatten().map(Buffer::tensor);
        tensors.extend((0..pairs).flat_map(pair_names).zip(halves));
        let form = match &estimate.form {
            Form::Pairs => SavedForm::Pairs,
            Form::ScaledPairs(scales) => {
                tensors.push(("scales".into(), vector(scales)?));
                SavedForm::ScaledPairs
            }
            Form::Dense(broyden) => {
                tensors.push(("matrix".into(), vector(&broyden.triangle)?));
                tensors.push(("matrix_update".into(), vector(&broyden.vectors)?));
                SavedForm::Dense(broyden.state.clone())
            }
        };

        let limits = [&self.limits.lower.0, &self.limits.upper.0, &self.limits.l1.0];
        for (name, numbers) in LIMITS.into_iter().zip(limits) {
            tensors.push((name.into(), vector(numbers)?));
        }
        let set = self.geometry.active_set();
        if let Some(set) = set {
            tensors.push(("free".into(), set.free.tensor()));
            tensors.push(("products".into(), vector(set.products.parts().1.as_flattened())?));
        }
        let snapshot = Snapshot {
            options: self.options.clone(),
            progress: self.progress.clone(),
            variables: self.space.extent().len,
            pairs,
            retired: pairs - ring.len(),
            form,
            dropped: ring.dropped,
            limits: limits.map(Vec::len),
            products: set.map(|set| set.products.parts().0),
        };
        Ok((snapshot, tensors))
    }

    /// Takes back what was exported. `read` fills the named tensor, or refuses its dtype or length.
    pub fn import(
        snapshot: Snapshot,
        (device, dtype): (&Arc<dyn Device>, Dtype),
        read: &dyn Fn(&str, Tensor<'_>) -> Result<()>,
    ) -> Result<Self> {
        let Snapshot {
            options,
            progress,
            variables,
            pairs,
            dropped,
            limits,
            products,
            retired,
            form,
        } = snapshot;
        let numbers = |name: &str, len: usize| {
            let mut buffer = Buffer::zeros(cpu(), Dtype::F64, &[len])?;
            read(name, buffer.tensor_mut()).map(|()| buffer)
        };
        let mut driver = Self::empty(options, Space::new(device, dtype, variables)?)?;
        let fits = progress.check.fits(variables) && retired <= pairs;
        ensure!(fits, BadCheckpoint, "the saved L-BFGS state does not match its variables");
        driver.progress = progress;
        let fill = |name, numbers: &mut [f64]| {
            read(name, Tensor::from_mut_slice(&[numbers.len()], numbers)?)
        };
        // Let go of the matrix that the method starts with, before another is allocated.
        driver.estimate.form = Form::Pairs;
        driver.estimate.form = match form {
            SavedForm::Pairs => Form::Pairs,
            SavedForm::ScaledPairs => {
                let mut scales = zeros(variables)?;
                fill("scales", &mut scales).map(|()| Form::ScaledPairs(scales))?
            }
            SavedForm::Dense(state) => {
                let mut broyden = Box::new(Broyden::new(&driver.space)?);
                fill("matrix", &mut broyden.triangle)?;
                fill("matrix_update", &mut broyden.vectors)?;
                broyden.state = state;
                Form::Dense(broyden)
            }
        };
        let [lower, upper, l1] = [0, 1, 2].map(|index| numbers(LIMITS[index], limits[index]));
        let extent = driver.space.extent();
        let limits = Limits::new(extent, elements(&lower?), elements(&upper?), elements(&l1?))?;
        driver.adopt(Arc::new(limits))?;

        let Self { space, estimate, accepted, trial, direction, lowest_gradient, .. } = &mut driver;
        let ring = &mut estimate.ring;
        for (index, [s, y]) in (0..pairs).map(pair_names).enumerate() {
            read(&s, direction.tensor_mut())?;
            read(&y, lowest_gradient.tensor_mut())?;
            let curvature = Curvature::with_least_cosine(
                space,
                &[direction.tensor(), lowest_gradient.tensor()],
                0.0,
            )?;
            let damaged = || error!(BadCheckpoint, "the saved L-BFGS pairs are damaged");
            ring.trade(space, [direction, lowest_gradient], curvature.ok_or_else(damaged)?)?;
            if index < retired {
                ring.retire();
            }
        }
        let pairs = pairs - retired;
        ensure!(
            ring.recent().len() == pairs + retired,
            BadCheckpoint,
            "there are more L-BFGS pairs than the limit"
        );
        ring.dropped = dropped;
        let vectors = [
            &mut accepted.x,
            &mut accepted.gradient,
            &mut trial.x,
            &mut trial.gradient,
            direction,
            lowest_gradient,
        ];
        for (name, buffer) in VECTORS.into_iter().zip(vectors) {
            read(name, buffer.tensor_mut())?;
        }

        if let Some((set, covered)) = driver.geometry.active_set_mut().zip(products) {
            let (gone, rows) = (dropped.checked_sub(covered.0), covered.1);
            let fits = gone.is_some_and(|gone| (rows as u64).saturating_sub(gone) <= pairs as u64)
                && u32::try_from(rows).is_ok_and(|rows| rows < 1 << 30);
            ensure!(fits, BadCheckpoint, "the saved L-BFGS products do not match the pairs");
            read("free", set.free.tensor_mut())?;
            let entries = numbers("products", 4 * entries_in(rows))?;
            set.products = Triangle::from_parts(covered, elements(&entries).as_chunks().0.to_vec());
        }
        Ok(driver)
    }
}
