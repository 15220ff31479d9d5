//! NCCL used directly: the peer in benchmarks, and the other library in tests of interop.
#![allow(unsafe_code, reason = "it calls NCCL's C interface")]

use std::{ffi::c_void, path::Path, ptr, thread, time::Duration};

use libloading::os::unix::Library;
use meshplan::{Rank, Split, Store};
use nccl_sys::{
    Config, Cuda, Nccl,
    bindings::{ncclComm_t, ncclInProgress, ncclResult_t, ncclUniqueId},
};

pub struct Raw {
    pub nccl: Nccl,
    pub cuda: Cuda,
}

/// A live communicator.
pub struct RawComm(ncclComm_t);

impl RawComm {
    pub fn handle(&self) -> ncclComm_t {
        self.0
    }
}

impl Raw {
    /// Loads `library` as both NCCL and CUDA, or searches for each, and selects `device`.
    pub fn on_device(library: Option<&Path>, device: u32) -> Self {
        let raw = Self { nccl: Nccl::load(library).unwrap(), cuda: Cuda::load(library).unwrap() };
        // SAFETY: it takes any ordinal.
        assert_eq!(unsafe { (raw.cuda.calls.cudaSetDevice)(device as i32) }, 0);
        raw
    }

    pub fn share_id(&self, store: &impl Store, key: &str, rank: Rank) -> ncclUniqueId {
        let mut id = ncclUniqueId { internal: [0; 128] };
        if rank == Rank(0) {
            // SAFETY: it fills the id.
            assert_eq!(unsafe { self.nccl.required.ncclGetUniqueId(&raw mut id) }, 0);
            store.set(key, &id.internal.map(|byte| byte.to_ne_bytes()[0])).unwrap();
        }
        let bytes = store.get(key, Duration::from_secs(60)).unwrap().expect("rank 0 sent no id");
        ncclUniqueId { internal: std::array::from_fn(|at| bytes[at] as _) }
    }

    pub fn init(&self, id: ncclUniqueId, rank: Rank, world: u32) -> RawComm {
        let mut comm = ptr::null_mut();
        let mut config = Config::new(self.nccl.version, false);
        // SAFETY: the places outlive the operation, which is polled to its end.
        let code = unsafe {
            self.nccl.required.ncclCommInitRankConfig(
                &raw mut comm,
                world as i32,
                id,
                rank.0 as i32,
                config.as_mut_ptr(),
            )
        };
        self.settle(code, &RawComm(comm));
        RawComm(comm)
    }

    pub fn split(&self, parent: &RawComm, split: Split, blocking: bool) -> RawComm {
        let Split { colour, key, .. } = split;
        let mut child = ptr::null_mut();
        let mut config = Config::new(self.nccl.version, blocking);
        // SAFETY: the parent is live, and the places outlive the operation.
        let code = unsafe {
            self.nccl.required.ncclCommSplit(
                parent.0,
                colour as i32,
                key as i32,
                &raw mut child,
                config.as_mut_ptr(),
            )
        };
        self.settle(code, parent);
        self.settle(0, &RawComm(child));
        RawComm(child)
    }

    pub fn close(&self, comm: RawComm) {
        // SAFETY: it is live.
        self.settle(unsafe { self.nccl.required.ncclCommFinalize(comm.0) }, &comm);
        // SAFETY: it is finalized, and consumed.
        assert_eq!(unsafe { self.nccl.required.ncclCommDestroy(comm.0) }, 0);
    }

    /// NCCL's own rank and count.
    ///
    /// # Safety
    /// `comm` is live.
    pub unsafe fn identity(&self, comm: ncclComm_t) -> [u32; 2] {
        let [mut rank, mut count] = [-1; 2];
        // SAFETY: the caller vouches for the communicator.
        let codes = unsafe {
            [
                self.nccl.required.ncclCommUserRank(comm, &raw mut rank),
                self.nccl.required.ncclCommCount(comm, &raw mut count),
            ]
        };
        assert_eq!(codes, [0, 0]);
        [rank as u32, count as u32]
    }

    /// Fails, or crashes on poisoned memory, if NCCL has freed `comm`.
    ///
    /// # Safety
    /// `comm` is live.
    pub unsafe fn assert_live(&self, comm: ncclComm_t) {
        let mut state = ncclResult_t::MAX;
        // SAFETY: the caller vouches for the communicator, and this writes one integer.
        assert_eq!(unsafe { self.nccl.required.ncclCommGetAsyncError(comm, &raw mut state) }, 0);
        assert!(state <= ncclInProgress, "the communicator's state is {state}");
    }

    /// The major number of the device's compute capability.
    pub fn generation(&self, device: u32) -> i32 {
        let mut major = 0;
        // SAFETY: it writes one integer.
        let code =
            unsafe { (self.cuda.calls.cudaDeviceGetAttribute)(&raw mut major, 75, device as i32) };
        assert_eq!(code, 0);
        major
    }

    /// Runs `work` while `stream` captures a graph in global mode. The capture must not be spoilt.
    pub fn capturing(&self, stream: *mut c_void, work: impl FnOnce()) {
        type Begin = unsafe extern "C" fn(*mut c_void, i32) -> i32;
        type End = unsafe extern "C" fn(*mut c_void, *mut *mut c_void) -> i32;
        // SAFETY: all zeros is a valid `Dl_info`, which `dladdr` fills with the path of the runtime
        // that is already loaded. These are CUDA's signatures, and the graph is left to leak.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            let known = self.cuda.calls.cudaStreamIsCapturing as *const c_void;
            assert_ne!(libc::dladdr(known, &raw mut found), 0);
            let path = std::ffi::CStr::from_ptr(found.dli_fname).to_str().unwrap();
            let runtime = Library::new(path).unwrap();
            assert_eq!(runtime.get::<Begin>("cudaStreamBeginCapture").unwrap()(stream, 0), 0);
            work();
            let end = runtime.get::<End>("cudaStreamEndCapture").unwrap();
            assert_eq!(end(stream, &mut ptr::null_mut()), 0, "the capture was spoilt");
        }
    }

    fn settle(&self, code: ncclResult_t, comm: &RawComm) {
        assert!(code == 0 || code == ncclInProgress, "NCCL error {code}");
        let mut state = ncclInProgress;
        loop {
            // SAFETY: it is live.
            let code = unsafe { self.nccl.required.ncclCommGetAsyncError(comm.0, &raw mut state) };
            assert_eq!(code, 0);
            if state != ncclInProgress {
                break assert_eq!(state, 0);
            }
            // With more ranks than cores, spinning would starve NCCL's own threads.
            thread::sleep(Duration::from_micros(200));
        }
        // From 2.19 to 2.25, only another call finishes the job.
        // SAFETY: it is live, and this writes one integer.
        assert_eq!(unsafe { self.nccl.required.ncclCommCount(comm.0, &mut 0) }, 0);
    }
}
