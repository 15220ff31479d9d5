//! The loaded NCCL library.

use std::{ffi::c_int, fmt, path::Path};

use libloading::os::unix::Library;

use crate::{
    LoadError,
    bindings::{Optional, Required},
    search::{Wanted, open, reason},
};

const NCCL: Wanted = Wanted {
    title: "NCCL 2.18 or newer",
    file_names: &["libnccl.so.2"],
    pip_folders: &["nvidia/nccl/lib"],
    variable: "MESHPLAN_NCCL_LIBRARY",
    install: "install it, for example with `pip install nvidia-nccl-cu12`",
    only_one_copy: true,
};

/// A version of NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// The first with `ncclCommSplit`.
    pub const OLDEST_SUPPORTED: Self = Self(2, 18, 0);
    /// The first with `ncclMemAlloc` and `ncclCommRegister`.
    pub const REGISTRATION: Self = Self(2, 19, 0);
    /// The first where an abort inside a group frees nothing until the group ends.
    pub const GROUPED_ABORT: Self = Self(2, 22, 0);
    /// The first with `ncclCommInitRankScalable`.
    pub const SCALABLE_INIT: Self = Self(2, 23, 0);
    /// The first with 8-bit floats.
    pub const FP8: Self = Self(2, 24, 0);
    /// The first that reads `NCCL_LAUNCH_ORDER_IMPLICIT`.
    pub const LAUNCH_ORDER: Self = Self(2, 26, 0);
    /// The first whose config names a communicator.
    pub const NAMES: Self = Self(2, 27, 0);
    /// The first whose config has `launchOrderImplicit`.
    pub const LAUNCH_ORDER_IN_CONFIG: Self = Self(2, 31, 0);

    /// Decodes what `ncclGetVersion` gives, whose scheme changed after 2.8.
    fn from_code(code: u32) -> Self {
        let major = if code < 10_000 { 1000 } else { 10_000 };
        Self(code / major, code % major / 100, code % 100)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// NCCL's functions.
#[non_exhaustive]
pub struct Nccl {
    /// Those of 2.18.
    pub required: Required,
    /// Later ones. Each field is an error where this library lacks the function.
    pub optional: Optional,
    /// The library's version.
    pub version: Version,
}

impl Nccl {
    /// Loads `path`, or `$MESHPLAN_NCCL_LIBRARY`. Without either it takes a copy already in the
    /// process, then searches the loader's path, pip's folders and conda's.
    ///
    /// # Errors
    /// No library of version 2.18 or newer was found.
    pub fn load(path: Option<&Path>) -> Result<Self, LoadError> {
        NCCL.load(path, |path| {
            let library = open(path, 0)?;
            let version = version_of(&library)?;
            if version < Version::OLDEST_SUPPORTED {
                return Err(format!("version {version} is too old"));
            }
            let again = open(path, 0)?;
            // SAFETY: the bindings come from NCCL's headers, whose functions keep their signatures.
            let (required, optional) =
                unsafe { (Required::from_library(library), Optional::from_library(again)) };
            Ok(Self {
                required: required.map_err(reason)?,
                optional: optional.map_err(reason)?,
                version,
            })
        })
    }
}

fn version_of(library: &Library) -> Result<Version, String> {
    // SAFETY: this is the signature of `ncclGetVersion` in every release.
    let get = unsafe { library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion") }
        .map_err(reason)?;
    let mut code = 0;
    // SAFETY: it writes one integer.
    unsafe { get(&raw mut code) };
    Ok(Version::from_code(code.unsigned_abs()))
}

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Nccl({})", self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn both_version_schemes_decode() {
        assert_eq!(
            [2804, 21801, 23207].map(Version::from_code),
            [Version(2, 8, 4), Version(2, 18, 1), Version(2, 32, 7)]
        );
    }
}
