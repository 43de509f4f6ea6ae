//! A measured Hessian, and what follows from it.

use serde::{Deserialize, Serialize};
use surefoot_kernels::linalg::{MatMut, MatRef, Workspace, eigh};

use super::{Remaining, Site};
use crate::Result;
use crate::lbfgs::broyden::Broyden;
use crate::slices::{dot, square};

/// A variable is faint if its magnitude is below this share of the move that would change `f` as
/// much as the strongest variable's magnitude does. That share is then its size.
const FAINT: f64 = 1e-4;
/// With a unit diagonal, a larger error makes the matrix useless.
const MAX_ERROR: f64 = 1e-2;
/// With a unit diagonal, a smaller eigenvalue is that of redundant variables, and counts as this.
const LEAST_EIGENVALUE: f64 = 1e-11;
/// An audit holds for points within this distance, relative to the sizes of the variables.
const VALID_WITHIN: f64 = 3e-3;
/// The growth of a variable that shows a valley to have no end.
const RUN_OFF: f64 = 1e3;
/// The relative length of a step away from a saddle.
const ESCAPE: f64 = 1e-2;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Column {
    /// Its variable.
    pub index: usize,
    pub size: f64,
    /// The move that it was measured by, or 0.
    offset: f64,
    pub is_faint: bool,
    /// Its variable is unused or on a plateau.
    pub is_left_out: bool,
}

impl Column {
    pub fn new(index: usize, size: f64) -> Self {
        Self { index, size, offset: 0.0, is_faint: false, is_left_out: false }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hessian {
    pub columns: Vec<Column>,
    /// Column after column.
    elements: Vec<f64>,
    /// How much `f` changes when the strongest variable moves by its own magnitude.
    scale: f64,
}

impl Hessian {
    pub fn new(columns: Vec<Column>) -> Self {
        Self { elements: vec![0.0; columns.len().pow(2)], columns, scale: 0.0 }
    }

    pub fn fits(&self, variables: usize) -> bool {
        self.elements.len() == self.columns.len().pow(2)
            && self.columns.iter().all(|column| column.index < variables)
    }

    pub fn at(&self, row: usize, column: usize) -> f64 {
        self.elements[column * self.columns.len() + row]
    }

    /// `rate` gives the change of each variable's slope, over the offset.
    pub fn set(&mut self, column: usize, offset: f64, rate: impl Fn(usize) -> f64) {
        let elements = &mut self.elements[column * self.columns.len()..];
        elements.iter_mut().zip(&self.columns).for_each(|(out, row)| *out = rate(row.index));
        self.columns[column].offset = offset;
    }

    /// Twice the change of `f` that the curvature made over a column's probe.
    pub fn energy(&self, column: usize) -> f64 {
        self.at(column, column).abs() * square(self.columns[column].offset)
    }

    /// The energy of the strongest variable's first probe, which the faint ones must reach too.
    pub fn least_energy(&self, reach: f64) -> f64 {
        (self.scale * reach * reach).max(f64::MIN_POSITIVE)
    }

    /// The diagonal's magnitudes, but larger where a saddle has more beside it than on it.
    fn curvatures(&self) -> Vec<f64> {
        let size = |i: usize| self.columns[i].size;
        let relative = |i, j| (size(i) * self.at(i, j) * size(j)).abs();
        let implied = |i: usize, j: usize| {
            let coupling = relative(i, j).min(relative(j, i));
            coupling * (coupling / relative(j, j)).min(1.0)
        };
        let all = || 0..self.columns.len();
        let largest = |i| all().map(|j| implied(i, j)).fold(0.0, f64::max) / size(i) / size(i);
        all().map(|i| largest(i).max(self.at(i, i).abs())).collect()
    }

    pub fn find_faint_columns(&mut self, site: &Site<'_>) {
        let effects = self.curvatures().into_iter().zip(&self.columns);
        let effects: Vec<_> = effects.map(|(it, column)| column.size * it * column.size).collect();
        let known =
            effects.iter().zip(&self.columns).filter(|(_, it)| site.x[it.index].is_normal());
        let effect = known.map(|(effect, _)| *effect).fold(site.values.scale(), f64::max);
        self.scale = effect.min(f64::MAX);
        for (column, effect) in self.columns.iter_mut().zip(effects) {
            column.is_faint = effect <= FAINT * FAINT * self.scale;
        }
    }

    /// The columns that count, each with the unit of its variable that gives a curvature of 1.
    fn units(&self) -> Vec<(usize, f64)> {
        let units = self.curvatures().into_iter().map(|it| 1.0 / it.sqrt()).enumerate();
        units.filter(|&(i, unit)| unit.is_normal() && !self.columns[i].is_left_out).collect()
    }

    /// The symmetric matrix in those units, and its error. Each element has been measured twice,
    /// and the longer probe has more say, since rounding matters less to it.
    fn scaled(&self, units: &[(usize, f64)]) -> (Vec<f64>, f64) {
        let mut error = 0.0_f64;
        let places = units.iter().flat_map(|row| units.iter().map(move |column| (*row, *column)));
        let elements = places.map(|((i, row_unit), (j, column_unit))| {
            let [here, there] =
                [self.at(i, j), self.at(j, i)].map(|it| row_unit * it * column_unit);
            let lengths = [self.columns[j].offset / column_unit, self.columns[i].offset / row_unit];
            let [own, other] = lengths.map(|it| it / libm::hypot(lengths[0], lengths[1]));
            error = error.max(((here - there) * own * other).abs() / here.abs().max(1.0));
            own * own * here + other * other * there
        });
        (elements.collect(), error)
    }

    pub fn is_noisy(&self) -> bool {
        self.scaled(&self.units()).1 > MAX_ERROR
    }

    pub fn analyse(
        &self,
        site: &Site<'_>,
        reach: f64,
        has_plateau: bool,
    ) -> Result<(Findings, Broyden)> {
        let units = self.units();
        let ((matrix, error), count, len) = (self.scaled(&units), units.len(), site.x.len());
        let (mut values, mut vectors) = (vec![0.0; count], vec![0.0; count * count]);
        let (out, matrix) =
            (MatMut::new(&mut vectors, count, count)?, MatRef::new(&matrix, count, count)?);
        let is_solved = eigh(&mut values, out, matrix, &mut Workspace::new()).is_ok();

        let wanted = self.columns.iter().filter(|column| !column.is_left_out).count();
        let mut findings = Findings {
            x: site.x.clone(),
            sizes: vec![0.0; len],
            weights: vec![0.0; len],
            escape: None,
            is_sound: is_solved && error <= MAX_ERROR && count == wanted,
            flat_directions: Vec::new(),
            // A flat floor at exactly 0, with a rise at its edge, is that of a hinge or a penalty.
            has_plateau: if has_plateau { site.values.now != 0.0 } else { wanted == 0 },
        };
        // Row `i` of the root of the inverse, in which negative curvature counts as positive.
        let mut root = vec![Vec::new(); len];
        self.columns.iter().for_each(|column| findings.sizes[column.index] = column.size);
        for (&(i, unit), vector) in units.iter().zip(vectors.chunks(count.max(1))) {
            let index = self.columns[i].index;
            let size = site.x[index].abs().max(f64::MIN_POSITIVE);
            findings.sizes[index] = size.max(FAINT * unit * self.scale.sqrt()).min(f64::MAX);
            findings.weights[index] = (1.0 / unit / unit).min(f64::MAX);
            let scale = |value: &f64| unit / value.abs().max(LEAST_EIGENVALUE).sqrt();
            root[index] = vector.iter().zip(&values).map(|(it, value)| it * scale(value)).collect();
        }
        for (k, value) in values.iter().enumerate() {
            if value.abs() <= (10.0 * error).max(LEAST_EIGENVALUE) {
                // Long probes mean noisy gradients, which have some slope in any direction.
                let stretch = (value.abs() / LEAST_EIGENVALUE.max(error * (1e3 * reach).max(1e-3)))
                    .max(1.0)
                    .sqrt();
                let direction = root.iter().map(|row| stretch * row.get(k).unwrap_or(&0.0));
                findings.flat_directions.push(direction.collect());
            }
        }
        if values.first().is_some_and(|&least| least < -(10.0 * error).max(1e-6)) {
            let downhill: Vec<_> = root.iter().map(|row| *row.first().unwrap_or(&0.0)).collect();
            let moves = self
                .columns
                .iter()
                .map(|it| downhill[it.index].abs() / it.size.max(findings.sizes[it.index]));
            let scale = ESCAPE / moves.fold(0.0, f64::max);
            let scale = scale.copysign(-dot(&downhill, &site.slopes));
            findings.escape = Some(downhill.iter().map(|it| it * scale).collect());
        }
        Ok((findings, Broyden::starting_from(len, |i, j| dot(&root[i], &root[j]))?))
    }
}

/// What an audit has found, apart from the inverse Hessian.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Findings {
    /// Where it was made.
    x: Vec<f64>,
    /// What each variable's distance is measured against, or 0 if it was not free.
    pub sizes: Vec<f64>,
    /// The Hessian's diagonal.
    weights: Vec<f64>,
    /// A step that leads lower although the slope does not show it: off a saddle or a plateau.
    pub escape: Option<Vec<f64>>,
    /// Whether the gradients were exact enough to give a Hessian.
    pub is_sound: bool,
    /// Those in which its error hides the curvature, as if that were far below the error.
    flat_directions: Vec<Vec<f64>>,
    pub has_plateau: bool,
}

impl Findings {
    /// Whether saved ones are of a run with so many variables.
    pub fn fits(&self, variables: usize) -> bool {
        let vectors = [&self.x, &self.sizes, &self.weights].into_iter().chain(&self.escape);
        vectors.chain(&self.flat_directions).map(Vec::len).all(|len| len == variables)
    }

    fn distance(&self, step: &[f64]) -> f64 {
        let moves = step.iter().zip(&self.sizes).filter(|(step, _)| **step != 0.0);
        moves.map(|(step, size)| step.abs() / size).max_by(f64::total_cmp).unwrap_or(0.0)
    }

    /// Whether the same variables are free as were then, and have hardly moved.
    pub fn hold_at(&self, site: &Site<'_>) -> bool {
        let moves: Vec<_> = site.x.iter().zip(&self.x).map(|(now, then)| now - then).collect();
        self.distance(&moves) <= VALID_WITHIN
            && (0..moves.len()).all(|index| site.is_free(index) == (self.sizes[index] > 0.0))
    }

    /// The step along the flat directions that comes nearest to 0, unless it is short.
    pub fn slide(&self, x: &[f64]) -> Option<Vec<f64>> {
        let mut step = vec![0.0; x.len()];
        for direction in &self.flat_directions {
            let weighted: Vec<_> =
                direction.iter().zip(&self.weights).map(|(a, b)| a * b).collect();
            let length = dot(&weighted, x) / dot(&weighted, direction);
            step.iter_mut().zip(direction).for_each(|(step, part)| *step -= length * part);
        }
        (self.distance(&step) > 0.1).then_some(step)
    }

    /// Whether it is flat in a direction in which variables have far outgrown these earlier sizes.
    /// Redundant variables stay about where they are, but a valley with no end draws them along.
    pub fn has_run_off(&self, earlier_sizes: &[f64]) -> bool {
        self.flat_directions.iter().any(|direction| {
            let longest = self.distance(direction);
            let mut all = direction.iter().zip(&self.sizes).zip(earlier_sizes);
            all.any(|((part, &size), &earlier)| {
                part.abs() > 0.1 * longest * size && earlier > 0.0 && size > RUN_OFF * earlier
            })
        })
    }

    /// From the Newton step, and from any slope along a flat direction.
    pub fn remaining(&self, site: &Site<'_>, step: &[f64]) -> Remaining {
        let flats = self.flat_directions.iter();
        let flats = flats.map(|it| self.distance(it) * dot(it, &site.slopes).abs());
        Remaining {
            gain: 0.5 * dot(&site.slopes, step).abs(),
            distance: flats.chain([self.distance(step)]).max_by(f64::total_cmp).unwrap_or(0.0),
            nears_origin: Remaining::nears_origin(&site.x, step, |index| self.weights[index]),
        }
    }
}
