//! The public Rust API of release 0.1.0, used by its old paths. The test is that this compiles.
//!
//! cargo-semver-checks does not follow a re-export from another crate, and does not compare the
//! types of arguments and results. So each function here calls one public function with the old
//! signature, and reads its result as the old type. Never edit a line to make a change compile.
#![allow(dead_code, unused_imports, unsafe_code, irrefutable_let_patterns, clippy::all)]
#![allow(clippy::undocumented_unsafe_blocks)]

/// Compiles only if the type implements the traits.
macro_rules! implements {
    ($type:ty: $($bounds:tt)+) => {
        const _: () = {
            const fn has_bounds<T: $($bounds)+>() {}
            has_bounds::<$type>()
        };
    };
}

fn exact_size<I: ExactSizeIterator>(iterator: I) -> I {
    iterator
}

// Each item keeps one line, however long, so that a compiler error shows the whole signature.
#[rustfmt::skip]
mod axes;
#[cfg(unix)]
#[rustfmt::skip]
mod comm;
#[rustfmt::skip]
mod cost;
#[rustfmt::skip]
mod fsdp;
#[rustfmt::skip]
mod launch;
#[rustfmt::skip]
mod mesh;
#[rustfmt::skip]
mod meshplan;
#[rustfmt::skip]
mod topo;
