//! AdamW on 64M parameters, against candle's own. Run it through `scripts/bench candle`.

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::{Optimizer as _, ParamsAdamW};
use surefoot::{AdamW, Guard};
use surefoot_bench::{heading, medians, row};
use surefoot_candle::{Optimizer, Result};
use surefoot_kernels::testing::uniform;

const ROUNDS: usize = 5;

fn main() -> Result<()> {
    // Cargo passes `--bench`.
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    heading("AdamW in candle, 64M parameters");
    // candle allocates a tensor for each operation, which costs more for large ones.
    for (name, count, side) in [("large", 4, 4096), ("medium", 64, 1024), ("small", 4096, 128)] {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            compare(count, side)?;
        }
    }
    Ok(())
}

fn compare(count: u64, side: usize) -> Result<()> {
    let draw =
        |seed| Tensor::from_vec(uniform::<f32>(seed, side * side), (side, side), &Device::Cpu);
    let (mut vars, mut grads) = (Vec::new(), GradStore::default());
    for seed in 0..count {
        let var = Var::from_tensor(&draw(seed)?)?;
        grads.insert(&var, draw(count + seed)?);
        vars.push(var);
    }
    let adamw = || surefoot::Optimizer::new(AdamW::new());
    let mut plain = Optimizer::new(vars.clone(), adamw()?)?;
    let mut guarded =
        Optimizer::new(vars.clone(), adamw()?.with_guard(Guard::new().max_norm(1.0))?)?;
    let mut peer = candle_nn::AdamW::new(vars, ParamsAdamW::default())?;
    let [plain, guarded, peer] = medians(
        ROUNDS,
        [
            &mut || drop(plain.step(&grads).unwrap()),
            &mut || drop(guarded.step(&grads).unwrap()),
            &mut || peer.step(&grads).unwrap(),
        ],
    );
    let work = format!("{count} of {side} x {side}");
    row(&work, plain, "candle's AdamW", peer, Some(5.0));
    row(&format!("{work}, guarded"), guarded, "candle's AdamW, no clipping", peer, None);
    Ok(())
}
