//! What an optimizer allocates. One test in a binary of its own, since the counters are global.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use surefoot::{AdamW, Algorithm, Guard, Layer, Optimizer, Param, Tensor};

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
fn memory_is_what_the_job_needs() {
    the_state_and_little_else();
    // On one thread, since the pool's queue takes a new block now and then.
    surefoot::set_num_threads(1).unwrap();
    for &name in Algorithm::NAMES {
        for is_guarded in [false, true] {
            let [few, many] = [12, 300].map(|tensors| later_step(name, is_guarded, tensors));
            assert_eq!(few, many, "{name} allocates more for more tensors");
        }
    }
}

/// The bytes that the third step asks for. No preconditioner is due for a refresh in it.
fn later_step(name: &str, is_guarded: bool, tensors: usize) -> usize {
    let mut algorithm = Algorithm::named(name).unwrap();
    algorithm.set("precondition_warmup", 0.into()).ok();
    algorithm.set("precondition_frequency", 10.into()).ok();
    let is_matrix_method = algorithm.sharding(&[4, 4]).needs_whole_tensor();
    let mut optimizer = Optimizer::new(algorithm).unwrap();
    if is_guarded {
        optimizer.set_guard(Guard::new().max_norm(1.0)).unwrap();
    }
    // A matrix method works out its blocks for each distinct shape. The others get no two alike.
    let shape = |at: usize| match (at % 3, if is_matrix_method { 3 } else { 3 + at }) {
        (0, len) => vec![len],
        (1, len) => vec![4, len],
        (_, len) => vec![2, len, 1, 2],
    };
    let mut params: Vec<_> =
        (0..tensors).map(|at| (at.to_string(), shape(at), vec![0.5_f32; 4 * (3 + at)])).collect();
    let numbers = surefoot_kernels::testing::uniform::<f32>(1, 4 * (3 + tensors));
    let layers = params.iter().filter(|(_, shape, _)| name == "kfac" && shape.len() == 2);
    let layers: Vec<_> = layers.map(|(name, shape, _)| (name.clone(), shape[1])).collect();
    layers.iter().for_each(|(name, _)| optimizer.add_layer(Layer::new(name)).unwrap());

    let mut step = || {
        for (name, inputs) in &layers {
            let [inputs, outputs] =
                [*inputs, 4].map(|len| Tensor::from_slice(&[2, len], &numbers[..2 * len]));
            optimizer.observe(name, inputs.unwrap(), outputs.unwrap(), 2).unwrap();
        }
        let params = params.iter_mut().map(|(name, shape, weight)| {
            let len = shape.iter().product();
            Param::new(&**name, shape, &mut weight[..len], &numbers[..len])
        });
        measure(|| drop(optimizer.step(params).unwrap())).1
    };
    [step(), step(), step()][2]
}

fn the_state_and_little_else() {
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
