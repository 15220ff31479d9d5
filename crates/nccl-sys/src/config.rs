//! `ncclConfig_t`, in the layout that a given release understands.

use std::{
    ffi::{c_char, c_int},
    mem::offset_of,
    ptr,
};

use crate::{Version, bindings::ncclConfig_t};

/// The 2.31 layout. The struct only grows, so a shorter size and an older label make it an older
/// layout. A newer NCCL defaults the fields that the label's release lacks.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    /// `cgaClusterSize`.
    pub cga_cluster_size: c_int,
    /// `minCTAs`.
    pub min_ctas: c_int,
    /// `maxCTAs`.
    pub max_ctas: c_int,
    /// `netName`: null, or a C string that outlives the operation.
    pub net_name: *const c_char,
    /// Stays unset: aborting a parent breaks children that share its resources.
    split_share: c_int,
    /// Padding in 2.18, but 2.26 reads it whatever the label says.
    traffic_class: c_int,
    /// `commName`, from [`Version::NAMES`]: null, or a C string that outlives the communicator.
    pub comm_name: *const c_char,
    unset_of_2_27: [c_int; 4],
    unset_of_2_28_to_2_30: [c_int; 6],
    /// `launchOrderImplicit`, from [`Version::LAUNCH_ORDER_IN_CONFIG`].
    pub launch_order_implicit: c_int,
    unset_of_2_31: [c_int; 3],
}

const SIZE_IN_2_18: usize = offset_of!(Config, comm_name);
const SIZE_IN_2_27: usize = offset_of!(Config, unset_of_2_28_to_2_30);

const _: () = {
    assert!(SIZE_IN_2_18 == size_of::<ncclConfig_t>());
    assert!(offset_of!(Config, blocking) == offset_of!(ncclConfig_t, blocking));
    assert!(offset_of!(Config, net_name) == offset_of!(ncclConfig_t, netName));
    assert!(offset_of!(Config, split_share) == offset_of!(ncclConfig_t, splitShare));
};

impl Config {
    /// The value of a field that is left to NCCL.
    pub const UNSET: c_int = c_int::MIN;

    /// A config for the library of this `version`, with all but `blocking` unset.
    pub fn new(version: Version, blocking: bool) -> Self {
        let (size, label) = if version >= Version::LAUNCH_ORDER_IN_CONFIG {
            (size_of::<Self>(), 23100)
        } else if version >= Version::NAMES {
            (SIZE_IN_2_27, 22700)
        } else {
            (SIZE_IN_2_18, 21800)
        };
        Self {
            size,
            magic: 0xcafe_beef,
            version: label,
            blocking: blocking.into(),
            cga_cluster_size: Self::UNSET,
            min_ctas: Self::UNSET,
            max_ctas: Self::UNSET,
            net_name: ptr::null(),
            split_share: Self::UNSET,
            traffic_class: Self::UNSET,
            comm_name: ptr::null(),
            unset_of_2_27: [Self::UNSET; 4],
            unset_of_2_28_to_2_30: [Self::UNSET; 6],
            launch_order_implicit: Self::UNSET,
            unset_of_2_31: [Self::UNSET; 3],
        }
    }

    /// The pointer that NCCL's calls take.
    pub fn as_mut_ptr(&mut self) -> *mut ncclConfig_t {
        ptr::from_mut(self).cast()
    }
}
