//! The loaded NCCL, and its result codes as errors.

use std::{
    ffi::{CStr, c_char},
    ops::Deref,
    path::Path,
    ptr,
};

use nccl_sys::{
    LoadError, Version,
    bindings::{Optional, Required, ncclInProgress, ncclResult_t, ncclSuccess, ncclUniqueId},
};

use crate::{CommError, CommErrorKind, error::BuildError, error::Result};

pub(super) struct Library(nccl_sys::Nccl);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Done,
    Pending,
}

impl Library {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        nccl_sys::Nccl::load(path).map(Self).map_err(not_loaded)
    }

    pub fn version(&self) -> Version {
        self.0.version
    }

    /// The optional calls, if `ncclCommInitRankScalable` is among them.
    pub fn scalable_init(&self) -> Option<&Optional> {
        let calls = &self.0.optional;
        let has_it = calls.ncclCommInitRankScalable.is_ok();
        (has_it && self.version() >= Version::SCALABLE_INIT).then_some(calls)
    }

    /// The optional calls, if those for registered memory are among them.
    pub fn registration(&self) -> Option<&Optional> {
        let calls = &self.0.optional;
        let has_them = calls.ncclMemAlloc.is_ok()
            && calls.ncclMemFree.is_ok()
            && calls.ncclCommRegister.is_ok()
            && calls.ncclCommDeregister.is_ok();
        (has_them && self.version() >= Version::REGISTRATION).then_some(calls)
    }

    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: it fills the id before it returns.
        self.check("ncclGetUniqueId", unsafe { self.ncclGetUniqueId(&raw mut id) })?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }

    #[inline]
    pub fn check(&self, call: &str, code: ncclResult_t) -> Result<Progress> {
        match code {
            _ if code == ncclSuccess => Ok(Progress::Done),
            _ if code == ncclInProgress => Ok(Progress::Pending),
            _ => Err(self.error(call, code)),
        }
    }

    #[cold]
    fn error(&self, call: &str, code: ncclResult_t) -> CommError {
        // SAFETY: it takes any code, and returns a static C string.
        let meaning = unsafe { text(self.ncclGetErrorString(code)) };
        // SAFETY: it ignores its argument, and returns a static buffer that always ends in a NUL.
        let last = unsafe { text(self.ncclGetLastError(ptr::null_mut())) };
        // That buffer is shared and never cleared, so it may be about something else.
        let hint = if last.is_empty() {
            String::new()
        } else {
            format!("; NCCL's latest message was {last:?}")
        };
        let cause = format!("{call} gave NCCL error {code} ({meaning}){hint}");
        let fix = "NCCL_DEBUG=INFO shows more";
        CommError::new(CommErrorKind::Backend, cause).with_fix(fix)
    }
}

pub(super) fn not_loaded(error: LoadError) -> CommError {
    CommError::unavailable(error.to_string()).with_fix(error.fix())
}

impl Deref for Library {
    type Target = Required;

    fn deref(&self) -> &Required {
        &self.0.required
    }
}

/// # Safety
/// `string` is null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller promises a C string.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().trim().to_owned()
}
