//! The CUDA driver: contexts, memory, modules and launches.

use std::ffi::{CString, c_char, c_int, c_void};

use surefoot_kernels::{Error, Result, ensure, error};

use super::library::{bindings, c_text, open};

/// A context, stream, event, module or function.
type Handle = usize;

bindings! {
    struct Driver from open("the CUDA driver", &[if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }], "install NVIDIA's GPU driver");
    fn cuInit(u32) -> c_int;
    fn cuGetErrorString(c_int, *mut *const c_char) -> c_int;
    fn cuDeviceGetCount(*mut c_int) -> c_int;
    fn cuDeviceGet(*mut c_int, c_int) -> c_int;
    fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
    fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
    fn cuCtxPushCurrent_v2(Handle) -> c_int;
    fn cuCtxPopCurrent_v2(*mut Handle) -> c_int;
    fn cuCtxSynchronize() -> c_int;
    fn cuMemAlloc_v2(*mut usize, usize) -> c_int;
    fn cuMemFree_v2(usize) -> c_int;
    fn cuMemAllocHost_v2(*mut usize, usize) -> c_int;
    fn cuMemFreeHost(usize) -> c_int;
    fn cuMemsetD8Async(usize, u8, usize, Handle) -> c_int;
    fn cuMemcpyHtoDAsync_v2(usize, *const u8, usize, Handle) -> c_int;
    fn cuMemcpyDtoHAsync_v2(*mut u8, usize, usize, Handle) -> c_int;
    fn cuStreamSynchronize(Handle) -> c_int;
    fn cuEventCreate(*mut Handle, u32) -> c_int;
    fn cuEventRecord(Handle, Handle) -> c_int;
    fn cuEventQuery(Handle) -> c_int;
    fn cuEventSynchronize(Handle) -> c_int;
    fn cuEventDestroy_v2(Handle) -> c_int;
    fn cuModuleLoadData(*mut Handle, *const u8) -> c_int;
    fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
    fn cuLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut *mut c_void, *mut *mut c_void) -> c_int;
}

const OUT_OF_MEMORY: c_int = 2;
const NOT_READY: c_int = 600;
const EVENT_DISABLE_TIMING: u32 = 2;
const COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];

/// In the words by which programs that search for a batch size know it.
pub(super) fn out_of_memory(cause: &str) -> Error {
    error!(OutOfMemory, "CUDA out of memory. {cause}")
}

impl Driver {
    fn check(&self, doing: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver sets the pointer to a static string, or to null.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            c_text(text)
        };
        let advice = match status {
            OUT_OF_MEMORY => return Err(out_of_memory(&format!("The driver failed to {doing}"))),
            700..=719 => "a kernel of this process has failed, so restart it and load a checkpoint",
            _ => {
                "check that `nvidia-smi` works, and that the driver is as new as the CUDA libraries"
            }
        };
        Err(error!(Device, "CUDA failed to {doing}: {text} (error {status}); {advice}"))
    }

    pub fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the second call writes one integer.
        unsafe {
            self.check("start", (self.cuInit)(0))?;
            self.check("count GPUs", (self.cuDeviceGetCount)(&mut count))?;
        }
        Ok(count as usize)
    }
}

/// A stream in a GPU's primary context, which is kept for the life of the process.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    driver: &'static Driver,
    pub context: Handle,
    pub handle: Handle,
    /// The compute capability, as in `sm_90`.
    pub architecture: u32,
}

impl Stream {
    pub fn new(ordinal: usize, handle: Handle) -> Result<Self> {
        let driver = Driver::get()?;
        let count = driver.device_count()?;
        ensure!(ordinal < count, Device, "there is no GPU {ordinal}; the driver sees {count}");
        let (mut device, mut context, mut capability) = (0, 0, [0; 2]);
        // SAFETY: each call writes one value of the type that it is given.
        unsafe {
            driver.check("find the GPU", (driver.cuDeviceGet)(&mut device, ordinal as c_int))?;
            for (value, attribute) in capability.iter_mut().zip(COMPUTE_CAPABILITY) {
                driver.check(
                    "describe the GPU",
                    (driver.cuDeviceGetAttribute)(value, attribute, device),
                )?;
            }
            driver
                .check("open the GPU", (driver.cuDevicePrimaryCtxRetain)(&mut context, device))?;
        }
        Ok(Self {
            driver,
            context,
            handle,
            architecture: (10 * capability[0] + capability[1]) as u32,
        })
    }

    /// Runs `work` with this GPU current, and leaves the thread's own choice as it was.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained.
        let status = unsafe { (self.driver.cuCtxPushCurrent_v2)(self.context) };
        self.driver.check("select the GPU", status)?;
        let result = work();
        // SAFETY: this pops what was just pushed.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut 0) };
        result
    }

    fn call(&self, doing: &str, call: impl FnOnce(&Driver) -> c_int) -> Result<()> {
        self.enter(|| self.driver.check(doing, call(self.driver)))
    }

    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        self.call(&format!("allocate {bytes} bytes"), |driver| unsafe {
            (driver.cuMemAlloc_v2)(&mut address, bytes)
        })?;
        Ok(address)
    }

    pub unsafe fn clear(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        self.call("clear memory", |driver| unsafe {
            (driver.cuMemsetD8Async)(address, 0, bytes, self.handle)
        })
    }

    pub unsafe fn free(&self, address: usize) {
        // It fails only if the context has, or the process is ending. The memory goes with either.
        // SAFETY: the caller gives up the allocation, and no queued work outlives the wait.
        let _ = self.call("free memory", |driver| unsafe {
            (driver.cuCtxSynchronize)();
            (driver.cuMemFree_v2)(address)
        });
    }

    pub unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the copy ends before the borrow does.
        unsafe {
            self.call("copy from the GPU", |driver| {
                (driver.cuMemcpyDtoHAsync_v2)(
                    target.as_mut_ptr(),
                    address,
                    target.len(),
                    self.handle,
                )
            })?;
            self.call("finish its work", |driver| (driver.cuStreamSynchronize)(self.handle))
        }
    }

    /// Loads NVRTC's output for the life of the process.
    pub fn load(&self, image: &[u8]) -> Result<Handle> {
        let mut module = 0;
        // SAFETY: the image is a whole cubin, or PTX that ends in a zero.
        self.call("load a kernel", |driver| unsafe {
            (driver.cuModuleLoadData)(&mut module, image.as_ptr())
        })?;
        Ok(module)
    }

    pub fn function(&self, module: Handle, entry: &str) -> Result<Handle> {
        let (mut function, entry) =
            (0, CString::new(entry).map_err(|cause| error!(Device, "{cause}"))?);
        // SAFETY: modules are never unloaded.
        self.call("find a kernel", |driver| unsafe {
            (driver.cuModuleGetFunction)(&mut function, module, entry.as_ptr())
        })?;
        Ok(function)
    }

    pub unsafe fn launch(
        &self,
        function: Handle,
        blocks: u32,
        threads: u32,
        mut table: usize,
    ) -> Result<()> {
        let mut arguments = [(&raw mut table).cast()];
        // SAFETY: every kernel takes one address, for which the caller vouches.
        self.call("launch a kernel", |driver| unsafe {
            (driver.cuLaunchKernel)(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                self.handle,
                arguments.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        })
    }
}

/// Pinned host memory, and an event that marks the end of the copies that use it.
pub(super) struct Pinned {
    stream: Stream,
    address: usize,
    capacity: usize,
    event: Handle,
}

impl Pinned {
    pub fn new(stream: Stream, capacity: usize) -> Result<Self> {
        let mut pinned = Self { stream, address: 0, capacity, event: 0 };
        // SAFETY: each call writes one handle, and then the new memory is filled.
        unsafe {
            stream.call("make an event", |driver| {
                (driver.cuEventCreate)(&mut pinned.event, EVENT_DISABLE_TIMING)
            })?;
            stream.call("pin memory", |driver| {
                (driver.cuMemAllocHost_v2)(&mut pinned.address, capacity)
            })?;
            pinned.first().write_bytes(0, capacity);
        }
        Ok(pinned)
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    fn first(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// # Safety
    /// The bytes at `address` must be the caller's to read, and no more than the capacity.
    pub unsafe fn queue_download(&mut self, address: usize, bytes: usize) -> Result<()> {
        let stream = self.stream;
        // SAFETY: as for this function. The memory is read only by `wait`, and freed after a wait.
        stream.call("copy from the GPU", |driver| unsafe {
            (driver.cuMemcpyDtoHAsync_v2)(self.first(), address, bytes, stream.handle)
        })?;
        self.record()
    }

    /// Puts `source` at an offset, and queues a copy from there.
    ///
    /// # Safety
    /// The bytes at `address` must be the caller's to write. Those at the offset must lie within the
    /// capacity, and be used by no copy that is still to come.
    pub unsafe fn queue_upload(
        &mut self,
        address: usize,
        offset: usize,
        source: &[u8],
    ) -> Result<()> {
        // SAFETY: as for this function.
        self.stream.call("copy to the GPU", |driver| unsafe {
            let staged = self.first().add(offset);
            staged.copy_from_nonoverlapping(source.as_ptr(), source.len());
            (driver.cuMemcpyHtoDAsync_v2)(address, staged, source.len(), self.stream.handle)
        })
    }

    /// Moves the event behind all that has been queued.
    pub fn record(&mut self) -> Result<()> {
        // SAFETY: the event lives as long as `self`.
        self.stream.call("record an event", |driver| unsafe {
            (driver.cuEventRecord)(self.event, self.stream.handle)
        })
    }

    /// A failure counts too, since [`wait`](Self::wait) reports it at once.
    pub fn is_done(&self) -> bool {
        // SAFETY: the event lives as long as `self`.
        let status =
            self.stream.enter(|| Ok(unsafe { (self.stream.driver.cuEventQuery)(self.event) }));
        status != Ok(NOT_READY)
    }

    pub fn wait(&mut self) -> Result<&[u8]> {
        // SAFETY: after the event no copy is under way, and none can start during the borrow.
        unsafe {
            self.stream
                .call("finish its work", |driver| (driver.cuEventSynchronize)(self.event))?;
            Ok(std::slice::from_raw_parts(self.first(), self.capacity))
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.event == 0 {
            return;
        }
        // As in `Stream::free`, a failure leaves nothing to do.
        // SAFETY: no copy outlives the wait, and nothing else has the event or the memory.
        let _ = self.stream.call("free pinned memory", |driver| unsafe {
            (driver.cuStreamSynchronize)(self.stream.handle);
            if self.address != 0 {
                (driver.cuMemFreeHost)(self.address);
            }
            (driver.cuEventDestroy_v2)(self.event)
        });
    }
}
