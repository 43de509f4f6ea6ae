//! What an optimizer allocates. One test in a binary of its own, since the counters are global.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use surefoot::{AdamW, Guard, Optimizer, Param};

struct Counting;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static TOTAL: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        TOTAL.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract is the system allocator's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How far live memory rises during `work`, and how many bytes it asks for in all.
fn measure(work: impl FnOnce()) -> (usize, usize) {
    let (live, total) = (LIVE.load(Relaxed), TOTAL.load(Relaxed));
    PEAK.store(live, Relaxed);
    work();
    (PEAK.load(Relaxed) - live, TOTAL.load(Relaxed) - total)
}

#[test]
fn memory_is_the_state_and_little_else() {
    surefoot::set_num_threads(2).unwrap();
    let new =
        || Optimizer::new(AdamW::new()).unwrap().with_guard(Guard::new().max_norm(1.0)).unwrap();
    let (mut weight, grad) = (vec![1.0_f32; 1 << 24], vec![1.0_f32; 1 << 24]);
    let state = 2 * size_of_val(&weight[..]);
    let mut step = |optimizer: &mut Optimizer, len: usize| {
        measure(|| {
            drop(
                optimizer
                    .step([Param::new("w", &[len], &mut weight[..len], &grad[..len])])
                    .unwrap(),
            )
        })
    };

    let (mut small, mut large) = (new(), new());
    let (peak, _) = step(&mut large, 1 << 24);
    assert!((state..state + state / 100).contains(&peak), "{peak} bytes for a state of {state}");
    step(&mut small, 1 << 18);
    let ((_, for_small), (_, for_large)) = (step(&mut small, 1 << 18), step(&mut large, 1 << 24));
    // The pool's queue takes a new block now and then, whatever the size.
    assert!(
        for_large <= for_small + 2048,
        "a later step takes {for_large} bytes, or {for_small} at 1/64 the size"
    );

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    assert!(measure(|| large.save(&path).unwrap()).0 < state / 100);
    assert!(measure(|| large.load(&path).unwrap()).0 < state / 100);
    assert!(measure(|| new().load(&path).unwrap()).0 < state + state / 100);

    std::fs::write(&path, [&90_000_000_u64.to_le_bytes()[..], b"{}"].concat()).unwrap();
    assert!(measure(|| drop(large.load(&path).unwrap_err())).1 < 4096);
}
