//! What Surefoot is running on.

use surefoot_kernels::{Result, settings};

/// The instruction set and thread count in use. Neither changes any result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Info {
    isa: &'static str,
    threads: usize,
}

impl Info {
    /// `"scalar"`, `"avx2"`, `"avx512"` or `"neon"`: the fastest, unless `SUREFOOT_ISA` names one.
    pub fn isa(&self) -> &'static str {
        self.isa
    }

    /// The most threads that one operation uses: one per core, unless `SUREFOOT_NUM_THREADS` or
    /// [`set_num_threads`](crate::set_num_threads) says otherwise.
    pub fn threads(&self) -> usize {
        self.threads
    }
}

/// Reports what Surefoot is running on, or that one of its environment variables is invalid.
pub fn info() -> Result<Info> {
    settings::check()?;
    Ok(Info { isa: settings::isa().name(), threads: settings::num_threads() })
}
