//! The handle on the test double.
#![allow(unsafe_code, reason = "it calls the double's C interface")]

use std::{
    env,
    ffi::{CString, c_char},
    path::PathBuf,
    ptr,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use libloading::Library;
use meshplan::{Nccl, Rank};

/// Cargo puts it beside test binaries, and one folder below other binaries.
pub fn path() -> PathBuf {
    let name = libloading::library_filename("nccl_double");
    let beside = env::current_exe().unwrap().with_file_name("");
    [beside.join("deps").join(&name), beside.join(&name)]
        .into_iter()
        .find(|path| path.exists())
        .expect("the double is not built")
}

/// # Safety
/// `T` is the signature of the double's function `name`.
unsafe fn function<T: Copy>(name: &str) -> T {
    // SAFETY: the double has no initialisers.
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(path()) }.unwrap());
    // SAFETY: the caller vouches for the signature, and the library is never unloaded.
    *unsafe { LIBRARY.get::<T>(name) }.unwrap()
}

/// Makes any further use of the double end this process with status 9.
pub fn exit_on_any_call() {
    // SAFETY: this is its signature.
    unsafe { function::<extern "C" fn()>("double_exit_on_any_call")() }
}

/// Devices of the double that no other test uses, one for each rank.
pub struct Devices {
    first: u32,
    count: u32,
}

impl Devices {
    pub fn reserve(count: u32) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self { first: NEXT.fetch_add(count, Ordering::Relaxed), count }
    }

    /// The devices report this version of NCCL, such as 23207, in place of 2.18.1.
    pub fn with_version(self, version: i32) -> Self {
        // SAFETY: this is its signature.
        let set = unsafe { function::<extern "C" fn(u32, i32)>("double_set_version") };
        (self.first..self.first + self.count).for_each(|device| set(device, version));
        self
    }

    pub fn ordinal(&self, rank: Rank) -> u32 {
        self.first + rank.0
    }

    /// It selects the device, whose version the double then reports to this thread.
    pub fn backend(&self, rank: Rank) -> Nccl {
        // SAFETY: this is its signature.
        let select = unsafe { function::<extern "C" fn(u32) -> i32>("cudaSetDevice") };
        select(self.ordinal(rank));
        Nccl::on_device(self.ordinal(rank)).library(path()).cuda_runtime(path())
    }

    /// The names are in `double/src/control.rs`; `none` clears the fault.
    pub fn inject(&self, rank: Rank, fault: &str) {
        let name = CString::new(fault).unwrap();
        // SAFETY: this is its signature.
        unsafe {
            function::<extern "C" fn(u32, *const c_char)>("double_inject")(
                self.ordinal(rank),
                name.as_ptr(),
            )
        }
    }

    pub fn breaches(&self, rank: Rank) -> Vec<String> {
        self.report(rank, 0)
    }

    /// Each init, split, registration, finalize, destroy and abort.
    pub fn log(&self, rank: Rank) -> Vec<String> {
        self.report(rank, 1)
    }

    /// The communicators, memory and streams that are not freed yet.
    pub fn held(&self, rank: Rank) -> Vec<String> {
        self.report(rank, 2)
    }

    /// No rule was broken, and everything is freed, if need be by an abort that is still running.
    pub fn assert_clean(&self) {
        let start = Instant::now();
        for rank in (0..self.count).map(Rank) {
            while !self.held(rank).is_empty() && start.elapsed() < Duration::from_secs(20) {
                thread::sleep(Duration::from_millis(1));
            }
            assert_eq!((self.breaches(rank), self.held(rank)), (vec![], vec![]), "rank {rank}");
        }
    }

    fn report(&self, rank: Rank, kind: i32) -> Vec<String> {
        type Line = extern "C" fn(*mut Vec<String>, *const u8, usize);
        extern "C" fn keep(lines: *mut Vec<String>, text: *const u8, len: usize) {
            // SAFETY: the double passes back our list, with `len` bytes of text.
            unsafe {
                (*lines).push(
                    String::from_utf8_lossy(std::slice::from_raw_parts(text, len)).into_owned(),
                )
            }
        }
        let mut lines = Vec::new();
        // SAFETY: this is its signature.
        let report =
            unsafe { function::<extern "C" fn(u32, i32, Line, *mut Vec<String>)>("double_report") };
        report(self.ordinal(rank), kind, keep, ptr::from_mut(&mut lines));
        lines
    }
}
