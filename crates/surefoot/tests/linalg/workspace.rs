use surefoot::linalg::{Workspace, block_inverse, cholesky, eigh, inverse_root, qr};
use surefoot::{Dtype, ErrorKind, Result, Tensor};
use surefoot_kernels::device::{Routine, Stack};
use surefoot_kernels::program::Runner;

use crate::dense::Dense;

type Call<'a> = &'a mut dyn FnMut(&mut Workspace<f64>) -> Result<()>;

#[track_caller]
fn assert_fits(reserve: Call<'_>, run: Call<'_>) {
    let mut workspace = Workspace::new();
    reserve(&mut workspace).unwrap();
    // This shows its size.
    let reserved = format!("{workspace:?}");
    assert_ne!(reserved, format!("{:?}", Workspace::<f64>::new()));
    run(&mut workspace).unwrap();
    assert_eq!(format!("{workspace:?}"), reserved);
}

#[test]
fn a_reserved_workspace_does_not_grow() {
    for n in [1, 30, 101] {
        let a = Dense::with_condition(1, n, 10.0);
        let (mut out, mut values) = (a.clone(), vec![0.0; n]);
        assert_fits(&mut |w| w.reserve_qr(n, n), &mut |w| qr(out.view_mut(), None, a.view(), w));
        assert_fits(&mut |w| w.reserve_cholesky(n), &mut |w| cholesky(out.view_mut(), a.view(), w));
        assert_fits(&mut |w| w.reserve_eigh(n), &mut |w| {
            eigh(&mut values, out.view_mut(), a.view(), w)?;
            inverse_root(out.view_mut(), a.view(), 4, 0.0, w)
        });
        assert_fits(&mut |w| w.reserve_blocks(1, n), &mut |w| {
            block_inverse(&mut out.data, &a.data, n, 0.0, w)
        });
    }
}

/// Writes 1 to the weight, and then decomposes a matrix.
fn write_then_decompose(weight: &mut [f64; 1], side: usize) -> Result<()> {
    let tensors = [Tensor::from_mut_slice(&[1], weight)?, Tensor::from_slice(&[1], &[1.0_f64])?];
    let outputs = Runner::default().run_once(tensors, |program, [weight, one]| {
        program.copy(weight, one);
        let [out, input] = [(); 2].map(|()| program.scratch(Dtype::F64, &[1, side, side]));
        program.copy(&input, one);
        program.linalg(Routine::Eigenvectors, [Stack::new(out, input)]);
    });
    outputs.map(drop)
}

#[test]
fn a_step_has_its_memory_before_its_first_write() {
    let mut weight = [0.0];
    let error = write_then_decompose(&mut weight, 1 << 28).unwrap_err();
    assert_eq!((error.kind(), weight), (ErrorKind::OutOfMemory, [0.0]));
    write_then_decompose(&mut weight, 30).unwrap();
    assert_eq!(weight, [1.0]);
}
