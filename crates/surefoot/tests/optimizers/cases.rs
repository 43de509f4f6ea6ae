//! The table of optimizers. Each row goes through every test in `suite`.

use surefoot::*;

use crate::{kfac_cases, matrix_cases, references};

/// One tensor's optimizer in plain `f64`: takes the step from 1, the weight and the gradient.
pub type Reference = Box<dyn FnMut(i32, &mut [f64], &[f64])>;

type MakeReference = dyn Fn(&[usize]) -> Reference;

pub struct Case {
    pub algorithm: Algorithm,
    /// Makes the reference for a tensor of this shape.
    pub reference: Box<MakeReference>,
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
        Case::new(sgd_options.clone().dampening(0.5), 0x5c42974d76e4b9a8, sgd(0.0, 0.5, false)),
        Case::new(
            sgd_options.clone().momentum(0.9).dampening(0.3),
            0x0ce4368103123165,
            sgd(0.9, 0.3, false),
        ),
        Case::new(
            sgd_options.momentum(0.8).nesterov(true),
            0xd05b5e421c274146,
            sgd(0.8, 0.0, true),
        ),
        Case::new(usual!(Adam), 0xcf9f1bdc75070d98, adam(false, false)),
        Case::new(usual!(Adam).amsgrad(true), 0xc462a5d44e776e30, adam(false, true)),
        Case::new(usual!(AdamW), 0x64e52129df29185f, adam(true, false)),
        Case::new(usual!(AdamW).amsgrad(true), 0x6068d2a7aac6f874, adam(true, true)),
        Case::new(usual!(NAdam).momentum_decay(0.5), 0x2670abde6caddacb, nadam(0.5)),
        Case::new(usual!(NAdamW), 0x24203aa6e3c3451d, nadamw()),
        Case::new(usual!(RAdam), 0xbabcdabb4c64fe94, radam()),
        Case::new(usual!(QHAdamW).nus((0.7, 0.9)), 0x2816480ffe94ed60, qhadamw(0.7, 0.9)),
        Case::new(rms_options.clone(), 0x3b39882a4ff56fe9, rmsprop(0.9, 0.0, false)),
        Case::new(
            rms_options.momentum(0.5).centered(true),
            0x0545c515f1548620,
            rmsprop(0.9, 0.5, true),
        ),
        Case::new(
            Adagrad::new()
                .lr(lr)
                .lr_decay(0.1)
                .weight_decay(decay)
                .initial_accumulator_value(0.2)
                .eps(eps),
            0xfeae7a4731d75890,
            adagrad(0.1, 0.2),
        ),
        Case::new(Lion::new().lr(lr).betas(betas).weight_decay(decay), 0xb4c6a72cce0d6821, lion()),
        Case::new(usual!(Sophia).eps(0.2).rho(RHO), 0x1304f3a5d14db208, sophia(0.2)),
        Case::new(usual!(Mars).gamma(0.1), 0x6c8e753117c52c1b, mars(0.1)),
        Case::new(
            Adan::new()
                .lr(lr)
                .betas((betas.0, 0.8, betas.1))
                .eps(eps)
                .eps_root(1e-4)
                .weight_decay(decay),
            0xce20f11bc3ec911a,
            adan(0.8, 1e-4),
        ),
        Case::new(
            AdEMAMix::new()
                .lr(lr)
                .betas((betas.0, betas.1, 0.99))
                .t_alpha_beta3(Some(10))
                .eps(eps)
                .weight_decay(decay),
            0xa49dac51596486e2,
            ademamix(0.99, 5.0, 10.0),
        ),
        Case::new(
            usual!(AdamWScheduleFree).warmup_steps(4).r(0.5),
            0xf82302b901cc680a,
            schedule_free(4.0, 0.5),
        ),
        Case::new(usual!(Lamb), 0xd3dd236b09917e21, lamb()),
        Case::new(
            Adafactor::new().lr(lr).eps((Some(1e-9), 1e-3)).weight_decay(decay),
            0x9a47f2ef81f4addc,
            adafactor(1e-9),
        ),
    ];
    cases.extend(matrix_cases::all());
    cases.extend(kfac_cases::all());
    cases
}
