//! The process-wide choice of thread count and instruction set. Neither changes any result.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::isa::Isa;
use crate::{Result, ensure, error};

/// Past this, a thread count is more likely a mistake than a machine.
pub const MAX_THREADS: usize = 1024;

struct Settings {
    isas: Vec<Isa>,
    isa: AtomicUsize,
    threads: AtomicUsize,
    /// Kernels cannot fail on a bad variable, so they use the default and [`check`] reports it.
    environment: Result<()>,
}

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let isas: Vec<Isa> = Isa::available().collect();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let isa = variable("SUREFOOT_ISA").map_or(Ok(isas.len() - 1), |name| find_isa(&isas, &name));
    let threads = variable("SUREFOOT_NUM_THREADS").map_or(Ok(cores), |text| parse_threads(&text));
    Settings {
        isa: isa.clone().unwrap_or(isas.len() - 1).into(),
        threads: threads.clone().unwrap_or(cores).into(),
        environment: isa.and(threads).map(drop),
        isas,
    }
});

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn find_isa(isas: &[Isa], name: &str) -> Result<usize> {
    isas.iter().position(|isa| isa.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names = isas.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ");
        error!(InvalidOption, "SUREFOOT_ISA is {name:?}, but this CPU offers: {names}")
    })
}

fn parse_threads(text: &str) -> Result<usize> {
    text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count)).ok_or_else(|| {
        error!(InvalidOption, "SUREFOOT_NUM_THREADS must be from 1 to {MAX_THREADS}, got {text:?}")
    })
}

/// Reports a `SUREFOOT_ISA` or `SUREFOOT_NUM_THREADS` that could not be followed.
pub fn check() -> Result<()> {
    SETTINGS.environment.clone()
}

/// The instruction set in use. Read it once per operation, since data layout may depend on it.
pub fn isa() -> Isa {
    SETTINGS.isas[SETTINGS.isa.load(Relaxed)]
}

/// Switches to the named instruction set.
pub fn set_isa(name: &str) -> Result<()> {
    SETTINGS.isa.store(find_isa(&SETTINGS.isas, name)?, Relaxed);
    Ok(())
}

/// The most threads that one operation uses.
pub fn num_threads() -> usize {
    SETTINGS.threads.load(Relaxed)
}

/// Sets the most threads that one operation uses, from 1 to 1024. Results do not depend on it.
pub fn set_num_threads(count: usize) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS).contains(&count),
        InvalidOption,
        "the thread count must be from 1 to {MAX_THREADS}, got {count}"
    );
    SETTINGS.threads.store(count, Relaxed);
    Ok(())
}
