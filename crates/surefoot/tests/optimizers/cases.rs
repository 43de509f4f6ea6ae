//! The table of optimizers. Each row goes through every test in `suite`.

use surefoot::*;

use crate::{matrix_cases, references};

/// One tensor's optimizer in plain `f64`: takes the step from 1, the weight and the gradient.
pub type Reference = Box<dyn FnMut(i32, &mut [f64], &[f64])>;

pub struct Case {
    pub algorithm: Algorithm,
    /// Makes the reference for a tensor of this shape.
    pub reference: Box<dyn Fn(&[usize]) -> Reference>,
    /// The shapes on which the reference is followed.
    pub shapes: &'static [&'static [usize]],
    /// The shapes on which bits are compared: awkward ones, and enough work to use threads.
    pub large_shapes: &'static [&'static [usize]],
    /// The largest error against the reference in `f32` and in `f64`, for weights of about 1.
    pub tolerance: (f64, f64),
    /// The fingerprint of the weights after a short run.
    pub golden: u64,
}

impl Case {
    pub fn new(
        algorithm: impl Into<Algorithm>,
        golden: u64,
        reference: impl Fn(&[usize]) -> Reference + 'static,
    ) -> Self {
        Self {
            algorithm: algorithm.into(),
            reference: Box::new(reference),
            shapes: &[&[7, 5], &[33], &[2, 3, 4], &[]],
            large_shapes: &[&[1], &[0], &[31], &[3, 11], &[2, 3, 5, 7], &[16385], &[131, 521]],
            tolerance: (1e-5, 1e-11),
            golden,
        }
    }

    /// The same optimizer with one option changed.
    pub fn with(&self, option: &str, value: impl Into<serde_json::Value>) -> Algorithm {
        let mut options = self.algorithm.options();
        options[option] = value.into();
        Algorithm::from_options(self.algorithm.name(), options).unwrap()
    }
}

pub fn all() -> Vec<Case> {
    use references::*;
    let (lr, betas, eps, decay) = (LR, BETAS, EPS, DECAY);
    macro_rules! usual {
        ($algorithm:ident) => {
            $algorithm::new().lr(lr).betas(betas).eps(eps).weight_decay(decay)
        };
    }
    let sgd_options = Sgd::new().lr(lr).weight_decay(decay);
    let rms_options = RmsProp::new().lr(lr).alpha(0.9).eps(eps).weight_decay(decay);
    let mut cases = vec![
        Case::new(sgd_options.clone().dampening(0.5), 0x1abd0a3c9b3df600, sgd(0.0, 0.5, false)),
        Case::new(
            sgd_options.clone().momentum(0.9).dampening(0.3),
            0x7d0f1df870563a24,
            sgd(0.9, 0.3, false),
        ),
        Case::new(
            sgd_options.momentum(0.8).nesterov(true),
            0xf56e153c053c468f,
            sgd(0.8, 0.0, true),
        ),
        Case::new(usual!(Adam), 0x523fd5398697a8c1, adam(false, false)),
        Case::new(usual!(Adam).amsgrad(true), 0x5309a597c1dd1918, adam(false, true)),
        Case::new(usual!(AdamW), 0x247f0871edc1f90d, adam(true, false)),
        Case::new(usual!(AdamW).amsgrad(true), 0x0499c9852f5e33e8, adam(true, true)),
        Case::new(usual!(NAdam).momentum_decay(0.5), 0x05f0dc9b3881c05a, nadam(0.5)),
        Case::new(usual!(NAdamW), 0x121ddc22d3850124, nadamw()),
        Case::new(usual!(RAdam), 0x9cd49513bbb3c1b1, radam()),
        Case::new(usual!(QHAdamW).nus((0.7, 0.9)), 0xcd2bff4172a2e30d, qhadamw(0.7, 0.9)),
        Case::new(rms_options.clone(), 0xa0c2292a70d9f047, rmsprop(0.9, 0.0, false)),
        Case::new(
            rms_options.momentum(0.5).centered(true),
            0x80e472629c316091,
            rmsprop(0.9, 0.5, true),
        ),
        Case::new(
            Adagrad::new()
                .lr(lr)
                .lr_decay(0.1)
                .weight_decay(decay)
                .initial_accumulator_value(0.2)
                .eps(eps),
            0xcbe94cf7a028cefb,
            adagrad(0.1, 0.2),
        ),
        Case::new(Lion::new().lr(lr).betas(betas).weight_decay(decay), 0x822257eb9c176258, lion()),
        Case::new(usual!(Sophia).eps(0.2), 0x98ead009b5e6662b, sophia_without_hessian(0.2)),
        Case::new(usual!(Mars).gamma(0.1), 0x6f8d928beaeb1a03, mars(0.1)),
        Case::new(
            Adan::new()
                .lr(lr)
                .betas((betas.0, 0.8, betas.1))
                .eps(eps)
                .eps_root(1e-4)
                .weight_decay(decay),
            0xdd08733e6ab8697d,
            adan(0.8, 1e-4),
        ),
        Case::new(
            AdEMAMix::new()
                .lr(lr)
                .betas((betas.0, betas.1, 0.99))
                .t_alpha_beta3(Some(10))
                .eps(eps)
                .weight_decay(decay),
            0xdd7a3ca567742cf3,
            ademamix(0.99, 5.0, 10.0),
        ),
        Case::new(
            usual!(AdamWScheduleFree).warmup_steps(4).r(0.5),
            0xc8c3eb18089a313a,
            schedule_free(4.0, 0.5),
        ),
        Case::new(usual!(Lamb), 0x2f4341ddaddf0240, lamb()),
        Case::new(
            Adafactor::new().lr(lr).eps((Some(1e-9), 1e-3)).weight_decay(decay),
            0xbdcbd0b6f4d2756e,
            adafactor(1e-9),
        ),
    ];
    cases.extend(matrix_cases::all());
    cases
}
