use surefoot::Result;
use surefoot::linalg::{Workspace, block_inverse, cholesky, eigh, inverse_root, qr};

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
