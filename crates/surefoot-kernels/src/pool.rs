//! The thread pool: private, started on first use, and started again in a forked child.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rayon::{Scope, ThreadPool, ThreadPoolBuilder};

use crate::float_mode::DefaultFloatMode;
use crate::settings::num_threads;

/// Calls `task` on every item, from up to [`num_threads`] threads that include the caller's.
///
/// Threads take items as they come free, so a result must not depend on which thread ran it. One
/// item runs on the calling thread, which is how small work avoids the pool: size items at tens of
/// microseconds or more. Calls may nest, and a call from inside any rayon pool stays in that pool.
pub fn for_each<I>(items: I, task: impl Fn(I::Item) + Sync)
where
    I: IntoIterator<IntoIter: ExactSizeIterator + Send>,
{
    let items = items.into_iter();
    share(items.len(), items, |own| own.for_each(&task));
}

/// Calls `work` on up to `most` threads, each with an iterator over the items that it comes to take.
pub fn share<T>(
    most: usize,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut dyn Iterator<Item = T>) + Sync,
) {
    let items = Mutex::new(items);
    run_on(num_threads().min(most), &|| {
        let _mode = DefaultFloatMode::enter();
        work(&mut std::iter::from_fn(|| lock(&items).next()));
    });
}

/// [`for_each`] where a thread needs something of its own, such as scratch. No more threads run than
/// there are `tools`, of which there must be one.
pub fn for_each_with<W, I>(tools: W, items: I, task: impl Fn(&mut W::Item, I::Item) + Sync)
where
    W: IntoIterator<IntoIter: ExactSizeIterator + Send>,
    I: IntoIterator<IntoIter: ExactSizeIterator + Send>,
{
    let (tools, items) = (tools.into_iter(), items.into_iter());
    assert!(tools.len() > 0 || items.len() == 0, "the items would be left undone");
    let (tools, items) = (tools.take(items.len()), Mutex::new(items));
    for_each(tools, |mut tool| {
        std::iter::from_fn(|| lock(&items).next()).for_each(|item| task(&mut tool, item));
    });
}

/// Runs long work whose parallel loops nest. The caller sleeps meanwhile, so that inner loops get
/// the threads that outer ones leave idle, and none has to share a core.
pub fn nest<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    let work = || {
        let _mode = DefaultFloatMode::enter();
        work()
    };
    let is_outside = num_threads() > 1 && rayon::current_thread_index().is_none();
    match is_outside.then(private_pool).flatten() {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

/// Locks a mutex whose contents a panic cannot leave half changed.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the work once on each of that many threads, the caller's among them, and waits for all.
pub type Team = fn(usize, &(dyn Fn() + Sync));

thread_local!(static TEAM: Cell<Option<Team>> = const { Cell::new(None) });

/// Has this thread's calls run on another library's threads, which would otherwise spin on the
/// cores that ours need. Nested calls use the pool.
///
/// # Safety
/// The team must run the work to its end at least once, or else panic.
pub unsafe fn lend_team(team: Option<Team>) {
    TEAM.set(team);
}

fn run_on(threads: usize, work: &(dyn Fn() + Sync)) {
    if threads <= 1 {
        return work();
    }
    if let Some(team) = TEAM.take() {
        team(threads, work);
        return TEAM.set(Some(team));
    }
    let running = AtomicUsize::new(threads - 1);
    if rayon::current_thread_index().is_some() {
        return rayon::in_place_scope(|scope| spawn_and_join(scope, &running, work));
    }
    // Results do not depend on the thread count, so threads that cannot start only cost time.
    let Some(pool) = private_pool() else { return work() };
    pool.in_place_scope(|scope| {
        spawn_and_join(scope, &running, work);
        // The others are on their last items. Sleeping and waking would take longer than those.
        for _ in 0..200 {
            if running.load(Ordering::Relaxed) == 0 {
                break;
            }
            std::thread::yield_now();
        }
    });
}

fn spawn_and_join<'a>(scope: &Scope<'a>, running: &'a AtomicUsize, work: &'a (dyn Fn() + Sync)) {
    for _ in 0..running.load(Ordering::Relaxed) {
        scope.spawn(move |_| {
            work();
            running.fetch_sub(1, Ordering::Relaxed);
        });
    }
    work();
}

fn private_pool() -> Option<Arc<ThreadPool>> {
    static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

    let (process, threads) = (std::process::id(), num_threads());
    let mut slot = lock(&POOL);
    // A forked child has the parent's pool without its threads, and even dropping it could block.
    std::mem::forget(slot.take_if(|(owner, _)| *owner != process));
    slot.take_if(|(_, pool)| pool.current_num_threads() != threads);
    if slot.is_none() {
        // One thread more than a call asks for: it takes nested work while the caller waits.
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        let pool = builder.thread_name(|index| format!("surefoot-{index}")).build().ok()?;
        *slot = Some((process, Arc::new(pool)));
    }
    slot.as_ref().map(|(_, pool)| Arc::clone(pool))
}
