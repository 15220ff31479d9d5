//! The real libnccl, which `standin.c` has loaded.

use std::{env, ffi::CString};

/// The real function `name`.
///
/// # Safety
/// `F` is the function's signature.
pub unsafe fn function<F: Copy>(name: &str) -> F {
    let path = CString::new(env::var("STANDIN_NCCL").expect("STANDIN_NCCL is not set")).unwrap();
    let name = CString::new(name).unwrap();
    // SAFETY: both are C strings, and the library is already loaded for good.
    let address = unsafe {
        libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD), name.as_ptr())
    };
    assert!(!address.is_null(), "this NCCL has no {name:?}");
    // SAFETY: the caller vouches for the signature.
    unsafe { std::mem::transmute_copy(&address) }
}

/// Calls the real function. The relay's own signature gives the types of the arguments.
macro_rules! real {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: each use repeats the signature in `nccl.h`.
        let function = unsafe {
            $crate::real::function::<extern "C" fn($($type),*) -> i32>(stringify!($name))
        };
        function($($argument),*)
    }};
}

pub(crate) use real;
