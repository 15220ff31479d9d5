//! Reads and checks an `ncclConfig_t`.

use std::{
    ffi::{CStr, c_char},
    ptr,
};

use crate::world::require;

const UNSET: i32 = i32::MIN;

/// Each layout's label, with its size, as in NCCL's headers.
const LAYOUTS: [(i32, usize); 3] = [(21800, 48), (22700, 72), (23100, 112)];

/// The fields of 2.18, with which every layout starts.
#[repr(C)]
struct Start {
    size: usize,
    magic: u32,
    version: i32,
    blocking: i32,
    cga_cluster_size: i32,
    min_ctas: i32,
    max_ctas: i32,
    net_name: usize,
    split_share: i32,
    traffic_class: i32,
}

const COMM_NAME_OFFSET: usize = 48;
const LAUNCH_ORDER_OFFSET: usize = 96;

/// What a communicator keeps of its config.
#[derive(Clone, Copy, Default)]
pub struct Config {
    pub blocking: bool,
    pub implicit_order: bool,
    /// NCCL keeps the address, and does not copy the name.
    name: usize,
}

impl Config {
    /// Checks the config at `address` for a library of this `version`, and describes what it sets.
    pub fn read(address: usize, version: i32) -> Result<(Self, String), String> {
        require(address != 0, "no config")?;
        // SAFETY: NCCL's interface takes a config that outlives the operation.
        let start = unsafe { field::<Start>(address) };
        require(
            start.magic == 0xcafe_beef && LAYOUTS.contains(&(start.version, start.size)),
            "the config's size is not that of its label",
        )?;
        require(start.version <= version, "the config is newer than the library")?;
        require(
            [start.split_share, start.traffic_class] == [UNSET; 2],
            "splitShare or the padding is set",
        )?;
        let mut config = Self { blocking: start.blocking != 0, ..Self::default() };
        if start.size > COMM_NAME_OFFSET {
            // SAFETY: the config's size covers this field.
            config.name = unsafe { field(address + COMM_NAME_OFFSET) };
        }
        for offset in (COMM_NAME_OFFSET + size_of::<usize>()..start.size).step_by(4) {
            // SAFETY: as above, and all later fields are integers.
            match unsafe { field::<i32>(address + offset) } {
                1 if offset == LAUNCH_ORDER_OFFSET => config.implicit_order = true,
                value => require(value == UNSET, "a field that meshplan does not use is set")?,
            }
        }

        let mut settings = String::new();
        for (name, value) in
            [("cga", start.cga_cluster_size), ("min", start.min_ctas), ("max", start.max_ctas)]
        {
            if value != UNSET {
                settings += &format!(" {name}={value}");
            }
        }
        settings += &described("net", start.net_name);
        settings += if config.blocking { " blocking" } else { "" };
        settings += if config.implicit_order { " ordered" } else { "" };
        Ok((config, settings))
    }

    /// ` name=…`, read now, or nothing without a name.
    pub fn name(&self) -> String {
        described("name", self.name)
    }
}

/// # Safety
/// There is a `T` at `address`.
unsafe fn field<T>(address: usize) -> T {
    // SAFETY: this function's own contract.
    unsafe { ptr::with_exposed_provenance::<T>(address).read() }
}

fn described(label: &str, string: usize) -> String {
    if string == 0 {
        return String::new();
    }
    // SAFETY: a name in a config is null or a C string, which NCCL's caller must keep alive.
    let text = unsafe { CStr::from_ptr(ptr::with_exposed_provenance::<c_char>(string)) };
    format!(" {label}={}", text.to_string_lossy())
}
