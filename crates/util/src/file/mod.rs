//! Decodes text, and replaces files safely.

mod read;
mod write;

pub use read::{check_size, load_text, read_bytes, read_text, to_utf8, utf8_reader};
pub use write::{
    TEMP_PREFIX, is_same, may_replace, parent_folder, replace, sync_folder, write_atomically,
};
