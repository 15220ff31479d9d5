//! Raw bindings to NCCL 2.18 and later, and to the few CUDA calls that go with it.
//!
//! The libraries are loaded at run time and never unloaded, so building needs no CUDA. This crate
//! is internal to meshplan and may change in any release; use the `meshplan` crate.
#![cfg(unix)]
#![allow(unsafe_code, reason = "this crate is the FFI edge")]

mod config;
mod cuda;
mod fabric;
mod nccl;
mod search;

/// The output of `cargo xtask bindgen`.
#[allow(missing_docs, missing_debug_implementations, nonstandard_style, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::missing_errors_doc, clippy::undocumented_unsafe_blocks)]
pub mod bindings {
    include!("generated/required.rs");
    include!("generated/optional.rs");
}

pub use config::Config;
pub use cuda::{CUDA_NOT_READY, Cuda, CudaCalls, CudaEvent};
pub use fabric::{Fabric, nvlink_fabric};
pub use nccl::{Nccl, Version};
pub use search::LoadError;
