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
        Case::new(sgd_options.clone().dampening(0.5), 0xb0b065998dc57c32, sgd(0.0, 0.5, false)),
        Case::new(
            sgd_options.clone().momentum(0.9).dampening(0.3),
            0xf775aaea946d3cbc,
            sgd(0.9, 0.3, false),
        ),
        Case::new(
            sgd_options.momentum(0.8).nesterov(true),
            0x78ad152758719984,
            sgd(0.8, 0.0, true),
        ),
        Case::new(usual!(Adam), 0xbc0f845df4f61fe7, adam(false, false)),
        Case::new(usual!(Adam).amsgrad(true), 0xe8c7b72a5459698d, adam(false, true)),
        Case::new(usual!(AdamW), 0x6a359eeef9ad551e, adam(true, false)),
        Case::new(usual!(AdamW).amsgrad(true), 0x1420d452516c41fb, adam(true, true)),
        Case::new(usual!(NAdam).momentum_decay(0.5), 0xf0506032f77bd3cd, nadam(0.5)),
        Case::new(usual!(Adamax), 0xa6e1f2d7916e03ce, adamax()),
        Case::new(usual!(NAdamW), 0xd5c8d28bb44c1f88, nadamw()),
        Case::new(usual!(RAdam), 0xd32cf14a5a13d9c6, radam()),
        Case::new(usual!(QHAdamW).nus((0.7, 0.9)), 0xc6bbcec2379e8496, qhadamw(0.7, 0.9)),
        Case::new(rms_options.clone(), 0x2d7a11906d5dc006, rmsprop(0.9, 0.0, false)),
        Case::new(
            rms_options.momentum(0.5).centered(true),
            0x02c0ebbd47e38ffa,
            rmsprop(0.9, 0.5, true),
        ),
        Case::new(
            Adagrad::new()
                .lr(lr)
                .lr_decay(0.1)
                .weight_decay(decay)
                .initial_accumulator_value(0.2)
                .eps(eps),
            0x6630ed98b456660f,
            adagrad(0.1, 0.2),
        ),
        Case::new(
            Adadelta::new().lr(0.5).rho(0.8).eps(eps).weight_decay(decay),
            0x025aef8956444df6,
            adadelta(0.5, 0.8),
        ),
        Case::new(
            Asgd::new().lr(lr).lambd(0.5).alpha(0.6).t0(3.0).weight_decay(decay),
            0x1f6fb4c1e2d2a67b,
            asgd(0.5, 0.6),
        ),
        Case::new(
            Rprop::new().lr(lr).etas((0.6, 1.5)).step_sizes((0.005, 0.05)),
            0xea7be6180a6ef5fb,
            rprop((0.6, 1.5), (0.005, 0.05)),
        ),
        Case::new(
            SparseAdam::new().lr(lr).betas(betas).eps(eps),
            0x7162bbe1ddbe738a,
            sparse_adam(),
        ),
        Case::new(Lion::new().lr(lr).betas(betas).weight_decay(decay), 0xb4c6a72cce0d6821, lion()),
        Case::new(usual!(Sophia).eps(0.2).rho(RHO), 0x249e58cc0a1a3c69, sophia(0.2)),
        Case::new(usual!(Mars).gamma(0.1), 0x9e144d51d0a8a8ac, mars(0.1)),
        Case::new(
            Adan::new()
                .lr(lr)
                .betas((betas.0, 0.8, betas.1))
                .eps(eps)
                .eps_root(1e-4)
                .weight_decay(decay),
            0x93a7fb67d3ec2cef,
            adan(0.8, 1e-4),
        ),
        Case::new(
            AdEMAMix::new()
                .lr(lr)
                .betas((betas.0, betas.1, 0.99))
                .t_alpha_beta3(Some(10))
                .eps(eps)
                .weight_decay(decay),
            0xdd46253de222e1a2,
            ademamix(0.99, 5.0, 10.0),
        ),
        Case::new(
            usual!(AdamWScheduleFree).warmup_steps(4).r(0.5),
            0x4d0ba79fc44400d8,
            schedule_free(4.0, 0.5),
        ),
        Case::new(usual!(Lamb), 0x59c7f8d541ce4f4b, lamb()),
        Case::new(
            Adafactor::new().lr(lr).eps((Some(1e-9), 1e-3)).weight_decay(decay),
            0xe3a0cf3c0f9ea170,
            adafactor(1e-9),
        ),
        // The references know one tensor each, and Prodigy's estimate covers them all. Its growth
        // multiplies the rounding errors.
        Case {
            shapes: &[&[7, 5]],
            tolerance: (1e-3, 1e-11),
            ..Case::new(
                usual!(Prodigy).lr(0.5).d0(D0).d_coef(15.0),
                0x0fa138ca17210c3a,
                prodigy(0.5, 15.0, 1),
            )
        },
        Case {
            shapes: &[&[7, 5]],
            large_shapes: &[&[1], &[0], &[3, 11], &[131, 521]],
            tolerance: (1e-3, 1e-11),
            ..Case::new(
                usual!(Prodigy).lr(0.5).d0(D0).d_coef(9.0).slice_p(3),
                0xbb220efa1d40c71e,
                prodigy(0.5, 9.0, 3),
            )
        },
    ];
    cases.extend(matrix_cases::all());
    cases.extend(kfac_cases::all());
    cases
}
