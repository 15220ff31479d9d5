//! CUDA's streams and events.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use nccl_sys::{CudaEvent, bindings::cudaStream_t};
use parking_lot::Mutex;

use super::device::{Device, refused};
use crate::{
    CommError,
    backend::{Ordered, Owner},
    error::BuildError,
    error::Result,
    error::require,
};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
/// `cudaMemcpyDefault`: the addresses tell the direction.
const ANY_DIRECTION: c_int = 4;
/// `cudaErrorStreamCaptureImplicit`: the default stream would join another stream's capture.
const WOULD_JOIN_A_CAPTURE: c_int = 906;
/// `cudaStreamPerThread`, which means another stream on each thread.
pub(super) const PER_THREAD: cudaStream_t = ptr::without_provenance_mut(2);

/// What is behind a [`Stream`](crate::Stream).
///
/// NCCL may launch from a thread of its own, where [`PER_THREAD`] is another stream. So work for
/// that handle goes to a stream of ours, and events tie it to the calling thread's stream.
#[derive(Clone)]
pub struct DeviceQueue {
    pub(super) stream: Arc<CudaStream>,
    /// For [`PER_THREAD`]. The lock keeps each record of the event together with its wait.
    bridge: Option<Arc<Mutex<Event>>>,
}

impl DeviceQueue {
    pub(super) fn new(stream: CudaStream) -> Self {
        Self { stream: Arc::new(stream), bridge: None }
    }

    pub(super) fn per_thread(device: &Arc<Device>) -> Result<Self> {
        let stream = Arc::new(CudaStream::create(device, 0)?);
        Ok(Self { stream, bridge: Some(Arc::new(Mutex::new(Event::create(device)?))) })
    }

    #[inline]
    pub(super) fn is_per_thread(&self) -> bool {
        self.bridge.is_some()
    }

    /// The handle that the user launches kernels on.
    #[inline]
    pub(super) fn handle(&self) -> cudaStream_t {
        if self.is_per_thread() { PER_THREAD } else { self.stream.raw }
    }

    /// Makes [`stream`](Self::stream) follow what the user has put on the handle.
    #[inline]
    pub(super) fn follow_user(&self) -> Result<()> {
        self.bridge(PER_THREAD, self.stream.raw)
    }

    /// Makes what the user puts on the handle next follow [`stream`](Self::stream).
    #[inline]
    pub(super) fn precede_user(&self) -> Result<()> {
        self.bridge(self.stream.raw, PER_THREAD)
    }

    #[inline]
    fn bridge(&self, first: cudaStream_t, then: cudaStream_t) -> Result<()> {
        let Some(event) = &self.bridge else { return Ok(()) };
        let event = event.lock();
        // SAFETY: each handle is our stream, which `self` keeps alive, or the per-thread stream.
        unsafe { event.record(first).and_then(|()| event.hold_back(then)) }
    }

    /// Captured work does not run, so it could be neither waited for nor given a deadline. The
    /// device must be bound.
    #[inline]
    pub(super) fn check_not_capturing(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        require(!unsafe { is_capturing(&self.stream.device, self.handle()) }, || {
            (
                "the stream is capturing a CUDA graph, which cannot hold meshplan's work",
                "end the capture, or use another stream",
            )
        })
    }
}

impl Ordered for DeviceQueue {
    fn wait_for(&self, other: &Self) -> Result<()> {
        let device = &self.stream.device;
        device.bind()?;
        self.check_not_capturing()?;
        other.check_not_capturing()?;
        let event = Event::create(device)?;
        other.follow_user()?;
        other.stream.record(&event)?;
        self.stream.follow(&event)?;
        self.precede_user()
    }
}

/// Another error is left to the next call on the stream, which gets it too.
///
/// # Safety
/// `stream` is live.
#[inline]
unsafe fn is_capturing(device: &Device, stream: cudaStream_t) -> bool {
    let mut status = 0;
    // SAFETY: the caller vouches for the stream, and this writes one integer.
    let code = unsafe { (device.calls().cudaStreamIsCapturing)(stream, &raw mut status) };
    match device.check("cudaStreamIsCapturing", code) {
        Ok(()) => status != 0,
        Err(_) => code == WOULD_JOIN_A_CAPTURE,
    }
}

pub(super) struct CudaStream {
    pub device: Arc<Device>,
    pub raw: cudaStream_t,
    /// Unlike the handle, never reused.
    pub id: u64,
    /// `None` for a stream of our own.
    owner: Option<Owner>,
}

// SAFETY: CUDA lets any thread use a stream.
unsafe impl Send for CudaStream {}
// SAFETY: as above, at the same time too.
unsafe impl Sync for CudaStream {}

impl CudaStream {
    pub fn create(device: &Arc<Device>, priority: i32) -> Result<Self> {
        device.bind().map_err(refused)?;
        let mut raw = ptr::null_mut();
        let code = if priority == 0 {
            // SAFETY: it writes one handle.
            unsafe { (device.calls().cudaStreamCreateWithFlags)(&raw mut raw, STREAM_NON_BLOCKING) }
        } else {
            let create = device.calls().cudaStreamCreateWithPriority.ok_or_else(|| {
                CommError::unavailable("this CUDA runtime has no stream priorities")
                    .with_fix("use priority 0")
            })?;
            // SAFETY: it writes one handle, and clamps the priority.
            unsafe { create(&raw mut raw, STREAM_NON_BLOCKING, priority) }
        };
        device.check("creating a stream", code).map_err(refused)?;
        // SAFETY: the stream is new, and only this value destroys it.
        Ok(unsafe { Self::from_raw(device, raw, None) })
    }

    /// # Safety
    /// `raw` is a stream of `device` that lives as long as `owner`, or is ours if there is none.
    pub unsafe fn from_raw(device: &Arc<Device>, raw: cudaStream_t, owner: Option<Owner>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { device: Arc::clone(device), raw, id: NEXT_ID.fetch_add(1, Ordering::Relaxed), owner }
    }

    pub fn is_capturing(&self) -> bool {
        // SAFETY: the stream lives as long as `self`.
        unsafe { is_capturing(&self.device, self.raw) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream lives as long as `self`.
        let code = unsafe { (self.device.calls().cudaStreamQuery)(self.raw) };
        self.device.has_ended("cudaStreamQuery", code)
    }

    /// Only for work that waits for no other rank.
    pub fn block(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        let code = unsafe { (self.device.calls().cudaStreamSynchronize)(self.raw) };
        self.device.check("cudaStreamSynchronize", code)
    }

    #[inline]
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { event.record(self.raw) }
    }

    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { event.hold_back(self.raw) }
    }

    /// # Safety
    /// Both ranges are valid for `bytes` until the stream has run the copy.
    pub unsafe fn copy(&self, to: *mut c_void, from: *const c_void, bytes: usize) -> Result<()> {
        if bytes == 0 || ptr::eq(to, from) {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges, and the stream lives as long as `self`.
        self.device.check("cudaMemcpyAsync", unsafe {
            (self.device.calls().cudaMemcpyAsync)(to, from, bytes, ANY_DIRECTION, self.raw)
        })
    }

    /// # Safety
    /// Both ranges are valid for `bytes` until this returns.
    pub unsafe fn copy_now(
        &self,
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the copy has ended, or the device has failed for good, when `block` returns.
        unsafe { self.copy(to, from, bytes) }.and_then(|()| self.block())
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.owner.is_none() && self.device.can_free() {
            // SAFETY: the stream is ours. CUDA finishes its queued work without blocking us.
            unsafe { (self.device.calls().cudaStreamDestroy)(self.raw) };
        }
    }
}

pub(super) struct Event {
    device: Arc<Device>,
    raw: CudaEvent,
}

// SAFETY: CUDA lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above, at the same time too.
unsafe impl Sync for Event {}

impl Event {
    pub fn create(device: &Arc<Device>) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: it writes one handle.
        let code = unsafe {
            (device.calls().cudaEventCreateWithFlags)(&raw mut raw, EVENT_DISABLE_TIMING)
        };
        device.check("cudaEventCreateWithFlags", code)?;
        Ok(Self { device: Arc::clone(device), raw })
    }

    /// # Safety
    /// `stream` is live.
    #[inline]
    unsafe fn record(&self, stream: cudaStream_t) -> Result<()> {
        // SAFETY: the caller vouches for the stream, and the event lives as long as `self`.
        let code = unsafe { (self.device.calls().cudaEventRecord)(self.raw, stream) };
        self.device.check("cudaEventRecord", code)
    }

    /// Makes `stream` wait for the latest record.
    ///
    /// # Safety
    /// `stream` is live.
    unsafe fn hold_back(&self, stream: cudaStream_t) -> Result<()> {
        // SAFETY: the caller vouches for the stream, and the event lives as long as `self`.
        let code = unsafe { (self.device.calls().cudaStreamWaitEvent)(stream, self.raw, 0) };
        self.device.check("cudaStreamWaitEvent", code)
    }

    /// The caller has [relaxed the capture mode](Device::relax_capture_mode).
    #[inline]
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event lives as long as `self`.
        let code = unsafe { (self.device.calls().cudaEventQuery)(self.raw) };
        self.device.has_ended("cudaEventQuery", code)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.device.can_free() {
            // SAFETY: the event is ours. CUDA keeps it until it has passed.
            unsafe { (self.device.calls().cudaEventDestroy)(self.raw) };
        }
    }
}
