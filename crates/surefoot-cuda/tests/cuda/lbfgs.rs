//! Whole L-BFGS runs through the CUDA device.

use surefoot::lbfgs::Lbfgs;
use surefoot::lbfgs::raw::{Driver, TorchRules};
use surefoot_kernels::testing::{fingerprint, uniform};
use surefoot_kernels::vector::Real;

use crate::{download, same_on_every_device, upload};

/// Rosenbrock's function of each pair of variables, summed, and its gradient.
fn rosenbrock<T: Real>(x: &[T]) -> (f64, Vec<T>) {
    let (mut value, mut gradient) = (0.0, Vec::new());
    for pair in x.as_chunks().0 {
        let [a, b] = pair.map(T::to_double);
        let (valley, along) = (b - a * a, 1.0 - a);
        value += 100.0 * valley * valley + along * along;
        gradient.extend([-400.0 * a * valley - 2.0 * along, 200.0 * valley].map(T::from_double));
    }
    (value, gradient)
}

#[test]
fn a_whole_solve_asks_for_the_points_of_the_cpu() {
    fn check<T: Real>(options: Lbfgs) {
        let near = |(at, noise)| T::from_double([-1.2, 1.0][at % 2] + 0.01 * noise);
        let start: Vec<T> = uniform::<f64>(1, 38).into_iter().enumerate().map(near).collect();
        same_on_every_device((T::DTYPE, &options), |device| {
            let place = |values: &[T]| upload(device, &[values.len()], values);
            let mut driver = Driver::new(options.clone(), place(&start).tensor()).unwrap();
            let mut asked = Vec::new();
            while driver.reason().is_none() {
                let x = download::<T>(driver.ask());
                let (value, gradient) = rosenbrock(&x);
                driver.tell(value, place(&gradient).tensor()).unwrap();
                asked.push(fingerprint(&x));
            }
            let (x, (iterations, _)) = (download::<T>(driver.x()), driver.counts());
            assert!(x.iter().all(|x| (x.to_double() - 1.0).abs() < 1e-2), "{options:?}: {x:?}");
            // Enough for the history to wrap around many times.
            assert!(iterations > 20);
            (asked, fingerprint(&x), driver.reason())
        });
    }
    let options = Lbfgs::new().history_size(4);
    check::<f32>(options.clone().value_tolerance(0.0).gradient_tolerance(1e-3));
    check::<f64>(options.like_torch(TorchRules { lr: 1.0, line_search: true }));
}
