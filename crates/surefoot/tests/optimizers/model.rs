//! Seeded weights and gradients to step, and a look inside an optimizer by way of its checkpoint.

use std::sync::Arc;

use surefoot::{
    Dtype, Element, Layer, Optimizer, Param, Report, Result, Rounding, SparseGrad, bf16, f16,
};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::device::Device;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::testing::{fingerprint, uniform};

pub trait Number: Element + PartialEq + std::fmt::Debug {
    fn rounded(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $from:expr),*) => {$(
        impl Number for $type {
            fn rounded(value: f64) -> Self {
                $from(value)
            }

            fn value(self) -> f64 {
                self.into()
            }
        }
    )*};
}
// Halves go by way of f32, since the crate's direct conversion varies with the CPU.
numbers!(f64: |x| x, f32: |x| x as f32, bf16: |x| bf16::from_f32(x as f32), f16: |x| f16::from_f32(x as f32));

#[derive(Clone, Debug, PartialEq)]
pub struct Model<T> {
    pub shapes: Vec<Vec<usize>>,
    pub weights: Vec<Vec<T>>,
}

impl<T: Number> Model<T> {
    pub fn new(shapes: &[&[usize]]) -> Self {
        let mut model = Self {
            shapes: shapes.iter().map(|shape| shape.to_vec()).collect(),
            weights: Vec::new(),
        };
        model.weights = model.grads(0);
        model
    }

    /// The gradients of a step from 1, which depend on nothing else.
    pub fn grads(&self, step: u64) -> Vec<Vec<T>> {
        let tensor = |(index, shape): (usize, &Vec<usize>)| {
            uniform(1000 * step + index as u64, shape.iter().product())
                .into_iter()
                .map(T::rounded)
                .collect()
        };
        self.shapes.iter().enumerate().map(tensor).collect()
    }

    pub fn params<'a>(&'a mut self, grads: &'a [Vec<T>]) -> Vec<Param<'a>> {
        let parts = self.shapes.iter().zip(&mut self.weights).zip(grads).enumerate();
        parts
            .map(|(index, ((shape, weight), grad))| {
                Param::new(format!("p{index}"), shape, weight, grad)
            })
            .collect()
    }

    pub fn step(&mut self, optimizer: &mut Optimizer, step: u64) -> Result<Report> {
        self.step_with(optimizer, &self.grads(step))
    }

    pub fn step_with(&mut self, optimizer: &mut Optimizer, grads: &[Vec<T>]) -> Result<Report> {
        self.show_layers(optimizer, &[cpu()]);
        if optimizer.steps() == HESSIAN_STEP {
            let ones: Vec<_> = grads.iter().map(|it| vec![T::rounded(1.0); it.len()]).collect();
            optimizer.update_hessian(self.params(&ones))?;
        }
        optimizer.step(self.params(grads))
    }

    /// Gives K-FAC a batch for each tensor of two axes or more. The tensors take turns among the devices.
    pub fn show_layers(&self, optimizer: &mut Optimizer, devices: &[&Arc<dyn Device>]) {
        if optimizer.algorithm(0).unwrap().name() != "kfac" {
            return;
        }
        optimizer.clear_observations();
        for (index, shape) in self.shapes.iter().enumerate().filter(|(_, shape)| shape.len() > 1) {
            let (name, widths) = (format!("p{index}"), [shape[1..].iter().product(), shape[0]]);
            // Refused from the second step on, when the optimizer knows it already.
            optimizer.add_layer(Layer::new(&name)).ok();
            let batch = observed(optimizer.steps() + 1, widths);
            let [inputs, grads] = [(0, 1.0), (1, optimizer.loss_scale())].map(|(which, scale)| {
                let values: Vec<_> = batch[which].iter().map(|it| T::rounded(it * scale)).collect();
                upload(devices[index % devices.len()], &[ROWS, widths[which]], &values)
            });
            optimizer.observe(&name, inputs.tensor(), grads.tensor(), ROWS).unwrap();
        }
    }

    pub fn run(&mut self, optimizer: &mut Optimizer, steps: std::ops::RangeInclusive<u64>) -> u64 {
        for step in steps {
            assert!(!self.step(optimizer, step).unwrap().skipped());
        }
        self.fingerprint()
    }

    pub fn fingerprint(&self) -> u64 {
        let all = self.weights.concat();
        assert!(all.iter().all(|weight| weight.value().is_finite()));
        fingerprint(&all)
    }
}

/// After this many steps Sophia gets its one estimate of the Hessian, which is all ones.
pub const HESSIAN_STEP: u64 = 15;

/// The height of an observed batch.
pub const ROWS: usize = 6;

/// A layer's inputs and output gradients at a step. They are exact in every dtype.
pub fn observed(step: u64, [inputs, outputs]: [usize; 2]) -> [Vec<f64>; 2] {
    [(0, inputs, 64.0), (1, outputs, 256.0)].map(|(which, width, divisor)| {
        let values = uniform::<f64>(1000 * step + 900 + which, ROWS * width);
        values.into_iter().map(|value| (64.0 * value).round() / divisor).collect()
    })
}

pub fn upload<T: Element>(device: &Arc<dyn Device>, shape: &[usize], values: &[T]) -> Buffer {
    let mut buffer = Buffer::zeros(device, T::DTYPE, shape).unwrap();
    buffer.tensor_mut().upload(0, bytemuck::cast_slice(values)).unwrap();
    buffer
}

/// Steps of a table on sparse gradients with repeated rows, or on their dense forms. Returns its bytes.
pub fn run_sparse<T: Number>(
    optimizer: &mut Optimizer,
    device: &Arc<dyn Device>,
    [rows, width]: [usize; 2],
    is_densified: bool,
) -> Vec<u8> {
    let numbers = |seed, len| Vec::from_iter(uniform(seed, len).into_iter().map(T::rounded));
    let mut table = upload(device, &[rows, width], &numbers(0, rows * width));
    for step in 1..=3 {
        let listed =
            uniform::<f64>(step, rows / 2).into_iter().map(|it| (it.abs() * rows as f64) as usize);
        let (listed, values) = (Vec::from_iter(listed), numbers(10 + step, rows / 2 * width));
        let mut sums = vec![0.0; rows * width];
        for (row, values) in listed.iter().zip(values.chunks(width)) {
            for (sum, value) in sums[row * width..].iter_mut().zip(values) {
                *sum += value.value();
                *sum = if size_of::<T>() == 8 { *sum } else { f64::from(*sum as f32) };
            }
        }
        let dense =
            upload(device, &[rows, width], &Vec::from_iter(sums.into_iter().map(T::rounded)));
        let values = upload(device, &[listed.len(), width], &values);
        let sparse = SparseGrad::new(&listed, &values.tensor()).unwrap();
        let param = Param::from_tensors("table", table.tensor_mut(), Some(dense.tensor()));
        optimizer
            .step([if is_densified { param } else { param.with_sparse_grad(&sparse) }])
            .unwrap();
    }
    let mut bytes = vec![0; rows * width * size_of::<T>()];
    table.tensor().download(0, &mut bytes).unwrap();
    bytes
}

/// The set-up that takes the least memory.
pub fn lean(optimizer: Optimizer) -> Optimizer {
    optimizer.with_rounding(Rounding::Split).with_state_dtype(Dtype::U8).unwrap()
}

/// Rows of whole blocks, with a short last block, and shorter than one; and a long vector.
pub const BLOCK_SHAPES: &[&[usize]] =
    &[&[70, 256], &[19, 1600], &[131, 131], &[1500, 1], &[200, 3, 3], &[65_600], &[0, 5], &[5, 0]];

/// One step of a lone vector named "w".
pub fn step<W: Element, G: Element>(
    optimizer: &mut Optimizer,
    weight: &mut [W],
    grad: &[G],
) -> Result<Report> {
    optimizer.step([Param::new("w", &[weight.len()], weight, grad)])
}

/// The bytes of a checkpoint, which are equal exactly when the optimizers are.
pub fn saved(optimizer: &Optimizer) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    optimizer.save(folder.path().join("saved")).unwrap();
    std::fs::read(folder.path().join("saved")).unwrap()
}

pub fn load(optimizer: &mut Optimizer, bytes: &[u8]) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("saved"), bytes).unwrap();
    optimizer.load(folder.path().join("saved"))
}

/// Every slot's name, dtype and bytes.
pub fn slots(optimizer: &Optimizer) -> Vec<(String, safetensors::Dtype, Vec<u8>)> {
    let bytes = saved(optimizer);
    let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let slot = |(name, view): (String, safetensors::tensor::TensorView<'_>)| {
        Some((name.strip_prefix("surefoot/state/")?.to_owned(), view.dtype(), view.data().to_vec()))
    };
    tensors.into_iter().filter_map(slot).collect()
}

/// Settings for property tests: seeded, and quick.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
