//! A shared library with the C interface of NCCL and of the CUDA calls that meshplan makes.
//!
//! Ranks are threads, and devices are numbers, so tests keep apart by using different ones. It moves
//! real data, but only while someone polls, so whatever relies on timing instead of ordering reads
//! stale values. Each device reports a version, which decides what NCCL offers there. A
//! non-blocking communicator has the least convenient behaviour of any version. Each breach of
//! NCCL's or CUDA's rules is recorded against the device.
#![allow(unsafe_code, reason = "it is all FFI edge")]
#![allow(non_snake_case, reason = "the names are NCCL's and CUDA's")]

mod capture;
mod collectives;
mod communicators;
mod config;
mod control;
mod cuda;
mod driver;
mod jobs;
mod kernels;
mod memory;
mod teardown;
mod world;
