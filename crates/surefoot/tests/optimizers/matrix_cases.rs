//! The matrix methods' rows of the table.

// The paths are spelled out because the CUDA tests include this file from elsewhere.
#[path = "matrix_cases/dense.rs"]
mod dense;
#[path = "matrix_cases/references.rs"]
mod references;

use surefoot::{
    Estimator, Grafting, Kron, LrAdjustment, Muon, NorMuon, Shampoo, Soap, SoapMuon, Stiefel,
};

use crate::cases::Case;
use crate::references::{BETAS, DECAY, EPS, LR};
use references::*;

type Shapes = &'static [&'static [usize]];

const LARGE: Shapes = &[&[1], &[0], &[0, 3], &[31], &[1, 9], &[2, 3, 5, 7], &[67, 261]];
/// SOAP's first basis is arbitrary wherever the first covariance has a null space wider than a line.
const NEARLY_SQUARE: Shapes = &[&[7, 7], &[33], &[2, 3, 4], &[], &[4, 1, 3]];

pub fn all() -> Vec<Case> {
    let muon_options = Muon::new().lr(LR).weight_decay(DECAY).momentum(BETAS.0);
    let muon_options = muon_options.adamw_lr(LR).adamw_betas(BETAS).adamw_eps(EPS);
    let soap_options = Soap::new().lr(LR).betas(BETAS).eps(EPS).weight_decay(DECAY);
    let soap_options = soap_options.shampoo_beta(Some(SHAMPOO_BETA)).precondition_frequency(PERIOD);
    let shampoo_options = Shampoo::new().lr(LR).betas(BETAS).eps(EPS).weight_decay(DECAY);
    let shampoo_options =
        shampoo_options.matrix_eps(RIDGE).precondition_frequency(PERIOD).precondition_warmup(2);
    let kron_options = Kron::new().lr(LR).momentum(BETAS.0).eps(EPS).weight_decay(DECAY);
    let kron_options = kron_options.precondition_frequency(PERIOD).precondition_warmup(2);
    let stiefel_options = Stiefel::new().lr(LR).weight_decay(DECAY);
    let normuon_options =
        NorMuon::new().lr(LR).weight_decay(DECAY).momentum(BETAS.0).beta2(BETAS.1);
    let soap_muon_options =
        SoapMuon::new().lr(LR).weight_decay(DECAY).momentum(BETAS.0).beta2(BETAS.1);
    let soap_muon_options = soap_muon_options
        .soap_eps(EPS)
        .precondition_frequency(PERIOD)
        .adamw_lr(LR)
        .adamw_betas(BETAS)
        .adamw_eps(EPS);

    let cases = [
        Case {
            shapes: &[&[7, 5], &[3, 11], &[2, 3, 4], &[6, 6]],
            ..Case::new(normuon_options.cautious_weight_decay(true), 0x152268fe208ac2a1, normuon)
        },
        Case {
            shapes: &[&[7, 7], &[33], &[5, 2, 3], &[]],
            tolerance: (2e-4, 1e-11),
            ..Case::new(soap_muon_options, 0xb7505a2b442e2cc5, soap_muon)
        },
        Case::new(muon_options.clone(), 0xf5b14bb796ab840d, muon(true, original)),
        Case {
            shapes: &[&[6, 6], &[4, 2, 3, 3]],
            ..Case::new(
                muon_options.nesterov(false).adjust_lr_fn(LrAdjustment::MatchRmsAdamw),
                0x2d29c6417ba75847,
                muon(false, |outputs, inputs| 0.2 * outputs.max(inputs).sqrt()),
            )
        },
        Case {
            shapes: NEARLY_SQUARE,
            tolerance: (2e-4, 1e-11),
            ..Case::new(soap_options.clone(), 0xfef5618acf1ef7d8, soap)
        },
        Case {
            shapes: &[&[7, 7], &[33], &[2, 3, 4]],
            large_shapes: &[&[19, 6, 5]],
            tolerance: (2e-4, 1e-11),
            ..Case::new(soap_options.clone().estimator(Estimator::Kl), 0x0793b55f5f236079, kl_soap)
        },
        Case {
            shapes: &[&[7, 7], &[3, 7, 4]],
            large_shapes: &[&[9, 6, 5]],
            tolerance: (2e-4, 1e-11),
            ..Case::new(soap_options.block_size(Some(4)), 0xeada5c5575fa23cb, in_blocks(4, soap))
        },
        Case::new(
            shampoo_options.clone().merge_dims(false),
            0x84544856c9431d1a,
            shampoo(Grafting::Adam, usize::MAX),
        ),
        Case {
            shapes: &[&[7, 5], &[3, 7, 6]],
            large_shapes: &[&[9, 6, 5]],
            ..Case::new(
                shampoo_options.clone().grafting(Grafting::Adagrad).block_size(Some(3)),
                0x0ba6789e14e1eb53,
                in_blocks(3, shampoo(Grafting::Adagrad, usize::MAX)),
            )
        },
        Case {
            shapes: &[&[7, 5], &[4]],
            large_shapes: &[&[40, 6]],
            ..Case::new(
                shampoo_options.grafting(Grafting::Sgd).max_precondition_dim(6),
                0x9688692f4154fa13,
                shampoo(Grafting::Sgd, 6),
            )
        },
        Case {
            shapes: KRON_SHAPES,
            ..Case::new(
                kron_options.clone().merge_dims(false),
                0xb0f9dd003e2387df,
                kron(usize::MAX),
            )
        },
        Case {
            shapes: KRON_SHAPES,
            large_shapes: &[&[40, 4]],
            ..Case::new(kron_options.max_precondition_dim(5), 0x7b81efc9b9063ab6, kron(5))
        },
        Case::new(stiefel_options.clone().momentum(BETAS.0), 0x892aadec277cf2f9, stiefel(BETAS.0)),
        Case {
            large_shapes: &[&[9, 9]],
            ..Case::new(stiefel_options, 0x6edf356074c12bc4, stiefel(0.0))
        },
    ];
    // The table's own large shapes would take long to decompose on the scalar path.
    let smaller = |case: Case| match case.large_shapes.len() {
        1 => case,
        _ => Case { large_shapes: LARGE, ..case },
    };
    cases.into_iter().map(smaller).collect()
}
