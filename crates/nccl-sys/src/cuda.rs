//! The CUDA calls that NCCL's users need. Results are plain integers, because a Rust enum that
//! lacks a newer runtime's code would make receiving it undefined behaviour.

use std::{
    ffi::{c_char, c_int, c_uint, c_void},
    fmt,
    path::Path,
};

use crate::{
    LoadError,
    bindings::cudaStream_t,
    search::{Wanted, open, reason},
};

/// `cudaEvent_t`.
pub type CudaEvent = *mut c_void;

/// `cudaErrorNotReady`: a query's answer for work that is still running.
pub const CUDA_NOT_READY: c_int = 600;

/// `cudaErrorInsufficientDriver`: there is no driver, or it is older than the runtime needs.
const INSUFFICIENT_DRIVER: c_int = 35;

macro_rules! cuda_calls {
    (
        required { $($name:ident($($argument:ty),*) -> $result:ty;)* }
        optional { $($optional:ident($($its_argument:ty),*);)* }
    ) => {
        /// Functions of the CUDA runtime, under their own names. Those that only one feature needs
        /// may be missing.
        #[allow(missing_docs, non_snake_case)]
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct CudaCalls {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(pub $optional: Option<unsafe extern "C" fn($($its_argument),*) -> c_int>,)*
        }

        impl CudaCalls {
            fn loaded(path: &Path) -> Result<Self, String> {
                let library = open(path, 0)?;
                // SAFETY: these are the signatures in CUDA 12 and 13, and the library is never
                // unloaded, so the pointers outlive its handle.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(reason)?,)*
                        $($optional: library.get(stringify!($optional)).ok().map(|found| *found),)*
                    })
                }
            }

            #[cfg(feature = "link-cudart")]
            fn linked() -> Self {
                // That crate finds and links the library; its own declarations return an enum.
                use cuda_runtime_sys as _;
                unsafe extern "C" {
                    $(fn $name($(_: $argument),*) -> $result;)*
                    $(fn $optional($(_: $its_argument),*) -> c_int;)*
                }
                Self { $($name,)* $($optional: Some($optional),)* }
            }
        }
    };
}

cuda_calls! {
    required {
        cudaSetDevice(c_int) -> c_int;
        cudaGetDeviceCount(*mut c_int) -> c_int;
        cudaGetErrorString(c_int) -> *const c_char;
        cudaStreamCreateWithFlags(*mut cudaStream_t, c_uint) -> c_int;
        cudaStreamQuery(cudaStream_t) -> c_int;
        cudaStreamSynchronize(cudaStream_t) -> c_int;
        cudaStreamWaitEvent(cudaStream_t, CudaEvent, c_uint) -> c_int;
        cudaStreamDestroy(cudaStream_t) -> c_int;
        cudaEventCreateWithFlags(*mut CudaEvent, c_uint) -> c_int;
        cudaEventRecord(CudaEvent, cudaStream_t) -> c_int;
        cudaEventQuery(CudaEvent) -> c_int;
        cudaEventDestroy(CudaEvent) -> c_int;
        cudaMalloc(*mut *mut c_void, usize) -> c_int;
        cudaFree(*mut c_void) -> c_int;
        cudaMemsetAsync(*mut c_void, c_int, usize, cudaStream_t) -> c_int;
        cudaMemcpyAsync(*mut c_void, *const c_void, usize, c_int, cudaStream_t) -> c_int;
        cudaGetLastError() -> c_int;
        cudaDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        cudaStreamIsCapturing(cudaStream_t, *mut c_int) -> c_int;
        cudaThreadExchangeStreamCaptureMode(*mut c_int) -> c_int;
        cudaFreeAsync(*mut c_void, cudaStream_t) -> c_int;
    }
    optional {
        cudaStreamCreateWithPriority(*mut cudaStream_t, c_uint, c_int);
        cudaMallocAsync(*mut *mut c_void, usize, cudaStream_t);
    }
}

const RUNTIME: Wanted = Wanted {
    title: "the CUDA runtime",
    file_names: &["libcudart.so.13", "libcudart.so.12"],
    pip_folders: &["nvidia/cu*/lib"],
    variable: "MESHPLAN_CUDART_LIBRARY",
    install: "install it, for example with `pip install nvidia-cuda-runtime-cu12`",
    only_one_copy: false,
};

type GetUuid = unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int;

/// The CUDA runtime.
pub struct Cuda {
    /// Its functions.
    pub calls: CudaCalls,
    get_uuid: Option<GetUuid>,
}

impl Cuda {
    /// Loads `path`. Without one it uses the linked runtime under the feature `link-cudart`, and
    /// otherwise `$MESHPLAN_CUDART_LIBRARY` or the same search as for NCCL. The search passes over
    /// a runtime that is too new for the driver, unless all are.
    ///
    /// # Errors
    /// No runtime was found.
    pub fn load(path: Option<&Path>) -> Result<Self, LoadError> {
        #[cfg(feature = "link-cudart")]
        if path.is_none() {
            return Ok(Self { calls: CudaCalls::linked(), get_uuid: find_get_uuid(None) });
        }
        let load = |path: &Path| {
            Ok(Self { calls: CudaCalls::loaded(path)?, get_uuid: find_get_uuid(Some(path)) })
        };
        // Without any usable one, the caller learns more from CUDA's error than from a list of paths.
        RUNTIME
            .load(path, |path| load(path).and_then(Self::check_driver))
            .or_else(|_| RUNTIME.load(path, load))
    }

    fn check_driver(self) -> Result<Self, String> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        match unsafe { (self.calls.cudaGetDeviceCount)(&raw mut count) } {
            INSUFFICIENT_DRIVER => Err("the driver is too old for it".to_owned()),
            _ => Ok(self),
        }
    }

    /// The UUID of the device at `ordinal`, once `cudaSetDevice` has started the driver.
    pub fn device_uuid(&self, ordinal: c_int) -> Option<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: the driver writes 16 bytes, and checks the ordinal, which is also its handle.
        (unsafe { self.get_uuid?(&raw mut uuid, ordinal) } == 0).then_some(uuid)
    }
}

/// The runtime has the UUID only in `cudaDeviceProp`, whose size changes, so the driver is asked.
/// A stand-in for the runtime may answer for the driver too.
fn find_get_uuid(runtime: Option<&Path>) -> Option<GetUuid> {
    let libraries = runtime.into_iter().chain(["libcuda.so.1", "libcuda.so"].map(Path::new));
    libraries.filter_map(|path| open(path, 0).ok()).find_map(|library| {
        // SAFETY: both functions have this signature, and the library is never unloaded.
        let get = |name: &str| unsafe { library.get::<GetUuid>(name) }.ok().map(|symbol| *symbol);
        // The second version tells MIG instances apart.
        get("cuDeviceGetUuid_v2").or_else(|| get("cuDeviceGetUuid"))
    })
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cuda")
    }
}
