//! Uses each published crate for a moment. `scripts/check-install` makes a new crate of this.

use candle_core::{Device, Tensor, Var};
use surefoot::{AdamW, Guard, Optimizer, Param};
use surefoot_candle::Variables;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let adamw = || Optimizer::new(AdamW::new().lr(0.5))?.with_guard(Guard::new().max_norm(1.0));

    let (mut weight, grad) = ([0.0_f32; 2], [3.0_f32, -4.0]);
    let report = adamw()?.step([Param::new("w", &[2], &mut weight, &grad)])?;
    assert_eq!(report.grad_norm(), Some(5.0));
    assert!((weight[0] + 0.5).abs() < 1e-6 && (weight[1] - 0.5).abs() < 1e-6, "{weight:?}");

    let var = Var::new(&[0.0_f32; 2], &Device::Cpu)?;
    let variables = Variables::new([("w", var.clone())])?;
    let loss = var.mul(&Tensor::new(&grad, &Device::Cpu)?)?.sum_all()?;
    surefoot_candle::Optimizer::from_variables(variables, adamw()?).backward_step(&loss)?;
    assert_eq!(var.to_vec1::<f32>()?, weight);

    println!("the crates work: {:?}, {} GPUs", surefoot::info()?, surefoot_cuda::device_count());
    Ok(())
}
