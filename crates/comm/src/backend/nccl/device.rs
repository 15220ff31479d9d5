//! One CUDA device, and the runtime's result codes as errors.

use std::{ffi::c_int, path::Path, process};

use nccl_sys::{CUDA_NOT_READY, Cuda, CudaCalls};

use super::library::{not_loaded, text};
use crate::{CommError, CommErrorKind, error::BuildError, error::Result};

const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const RELAXED_CAPTURE_MODE: c_int = 2;

pub(super) struct Device {
    cuda: Cuda,
    pub ordinal: c_int,
    /// The major number of the compute capability: 9 on Hopper.
    pub generation: c_int,
    process: u32,
}

impl Device {
    pub fn open(runtime: Option<&Path>, ordinal: u32) -> Result<Self> {
        let cuda = Cuda::load(runtime).map_err(not_loaded)?;
        let mut device = Self {
            cuda,
            ordinal: ordinal.try_into().unwrap_or(c_int::MAX),
            generation: 0,
            process: process::id(),
        };
        let mut count = 0;
        // SAFETY: it writes one integer.
        let code = unsafe { (device.calls().cudaGetDeviceCount)(&raw mut count) };
        device.check("cudaGetDeviceCount", code).map_err(|error| {
            refused(error)
                .with_context("NCCL needs an NVIDIA GPU and driver, unlike the threads back end")
        })?;
        if device.ordinal >= count {
            let seen = util::text::counted(count.unsigned_abs(), "device");
            return Err(CommError::unavailable(format!(
                "there is no device {ordinal}: CUDA sees {seen}"
            ))
            .with_fix("start fewer ranks here, or check CUDA_VISIBLE_DEVICES"));
        }
        device.bind()?;
        let get_attribute = device.calls().cudaDeviceGetAttribute;
        // SAFETY: it writes one integer.
        let code = unsafe {
            get_attribute(&raw mut device.generation, COMPUTE_CAPABILITY_MAJOR, device.ordinal)
        };
        device.check("cudaDeviceGetAttribute", code)?;
        Ok(device)
    }

    #[inline]
    pub fn calls(&self) -> &CudaCalls {
        &self.cuda.calls
    }

    pub fn uuid(&self) -> Option<String> {
        self.cuda
            .device_uuid(self.ordinal)
            .map(|uuid| format!("UUID {:032x}", u128::from_be_bytes(uuid)))
    }

    /// The previous device is not restored: selecting one gives it a context, which costs memory.
    #[inline]
    pub fn bind(&self) -> Result<()> {
        // SAFETY: it takes any ordinal.
        self.check("cudaSetDevice", unsafe { (self.calls().cudaSetDevice)(self.ordinal) })
    }

    /// While any stream of the process captures a graph, CUDA takes a query of an event, an
    /// allocation or a free for a fault, and spoils the capture. Until the result is dropped, it
    /// allows them on this thread.
    #[inline]
    pub fn relax_capture_mode(&self) -> RelaxedCapture<'_> {
        RelaxedCapture { device: self, earlier: self.swap_capture_mode(RELAXED_CAPTURE_MODE) }
    }

    #[inline]
    fn swap_capture_mode(&self, mut mode: c_int) -> c_int {
        // SAFETY: it reads and writes one integer.
        unsafe { (self.calls().cudaThreadExchangeStreamCaptureMode)(&raw mut mode) };
        mode
    }

    #[inline]
    pub fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(call, code)) }
    }

    #[cold]
    fn error(&self, call: &str, code: c_int) -> CommError {
        // The user's code shares this runtime, and would blame the error on its next launch.
        // SAFETY: it has no preconditions.
        unsafe { (self.calls().cudaGetLastError)() };
        // SAFETY: it takes any code, and returns a static C string.
        let meaning = unsafe { text((self.calls().cudaGetErrorString)(code)) };
        CommError::new(CommErrorKind::Backend, format!("{call} gave CUDA error {code} ({meaning})"))
    }

    /// Reads the result of a query.
    #[inline]
    pub fn has_ended(&self, call: &str, code: c_int) -> Result<bool> {
        if code == CUDA_NOT_READY { Ok(false) } else { self.check(call, code).map(|()| true) }
    }

    /// CUDA does not survive a fork, and what it holds is the parent's.
    pub fn can_free(&self) -> bool {
        self.process == process::id() && self.bind().is_ok()
    }
}

pub(super) struct RelaxedCapture<'a> {
    device: &'a Device,
    earlier: c_int,
}

impl Drop for RelaxedCapture<'_> {
    #[inline]
    fn drop(&mut self) {
        self.device.swap_capture_mode(self.earlier);
    }
}

/// The same error, as one that leaves the mesh usable.
pub(super) fn refused(error: CommError) -> CommError {
    error.with_kind(CommErrorKind::Unavailable)
}
