use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use surefoot::lbfgs::{Lbfgs, Solver};

use crate::{KINDS, Kind, Setup, rosenbrock};

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const LEN: usize = 10_000;

/// The bytes that this thread allocates in so many more iterations.
fn allocated_in(iterations: u64, solver: &mut Solver<f64>, gradient: &mut [f64]) -> usize {
    let (before, end) = (ALLOCATED.get(), solver.iterations() + iterations);
    while solver.iterations() < end {
        let value = rosenbrock(solver.ask().expect("a long run"), gradient);
        solver.tell(value, gradient).unwrap();
    }
    ALLOCATED.get() - before
}

#[test]
fn an_iteration_allocates_nothing_once_the_history_is_full() {
    for kind in KINDS {
        let mut solver = Setup::new(kind, 0, LEN).solver(Lbfgs::new().history_size(5));
        let mut gradient = vec![0.0; LEN];
        allocated_in(10, &mut solver, &mut gradient);
        assert_eq!(allocated_in(10, &mut solver, &mut gradient), 0, "{kind:?}");
    }
}

#[test]
fn memory_is_under_2m_plus_7_vectors() {
    let (start, mut gradient) = (Setup::new(Kind::Free, 0, LEN).start, vec![0.0; LEN]);
    let before = ALLOCATED.get();
    let mut solver = Solver::new(Lbfgs::new().history_size(10), &start).unwrap();
    allocated_in(30, &mut solver, &mut gradient);
    assert!(ALLOCATED.get() - before < 27 * LEN * size_of::<f64>());
}
