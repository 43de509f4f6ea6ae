//! The thread's floating-point mode, which other libraries change.
//!
//! `torch.set_flush_denormal` and code built with `-ffast-math` have subnormals count as zero, on
//! some threads and not on others. The bits of a result would then depend on which thread got a task.

use std::marker::PhantomData;

/// Has this thread round to nearest and keep subnormals. Dropping it restores the caller's mode.
///
/// Every public function that computes starts with one, as does every task of the pool.
#[must_use]
pub struct DefaultFloatMode {
    /// The caller's mode, unless that is the default.
    saved: Option<register::Mode>,
    stays_on_its_thread: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    /// It takes a few cycles, unless the mode has to change.
    #[inline]
    pub fn enter() -> Self {
        let saved = Some(register::read()).filter(|&mode| !register::is_default(mode));
        if saved.is_some() {
            register::write(register::DEFAULT);
        }
        Self { saved, stays_on_its_thread: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = self.saved {
            register::write(mode);
        }
    }
}

// No block is marked `nomem`, so the compiler keeps loads and stores on their own side of it.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Mode = u32;
    pub const DEFAULT: Mode = 0x1f80;

    /// The low bits of MXCSR only record past exceptions.
    #[inline]
    pub fn is_default(mode: Mode) -> bool {
        mode & !0x3f == DEFAULT
    }

    #[inline]
    pub fn read() -> Mode {
        let mut mode = 0;
        // SAFETY: this writes the four bytes of `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub fn write(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller already had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Mode = u64;
    pub const DEFAULT: Mode = 0;

    #[inline]
    pub fn is_default(mode: Mode) -> bool {
        mode == DEFAULT
    }

    #[inline]
    pub fn read() -> Mode {
        let mode;
        // SAFETY: this only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    #[inline]
    pub fn write(mode: Mode) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the caller already had.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
    }
}

/// PyTorch changes the mode on no other architecture.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Mode = bool;
    pub const DEFAULT: Mode = true;

    pub fn is_default(mode: Mode) -> bool {
        mode
    }

    pub fn read() -> Mode {
        DEFAULT
    }

    pub fn write(_: Mode) {}
}
