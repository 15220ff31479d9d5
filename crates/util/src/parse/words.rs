//! Booleans, names and lists.

use super::{DTYPE_MODULES, Invalid, named::without_prefix, size_up_to};
use crate::text::quoted;

/// `true`, `yes`, `on` or `1`, or their opposites, in any letter case.
///
/// # Errors
/// Anything else.
pub fn boolean(text: &str) -> Result<bool, Invalid> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(Invalid::new("use true or false")),
    }
}

/// A name in lower case and without separators, so that `RTX 4090` equals `rtx-4090`.
pub fn normalized(name: &str) -> String {
    name.trim().to_lowercase().replace(['-', '_', ' ', '.'], "")
}

/// `fp32`, `fp16`, `bf16` or `fp8`, from a name such as `f32`, `half` or `torch.bfloat16`.
///
/// # Errors
/// The name of another type.
pub fn dtype(text: &str) -> Result<&'static str, Invalid> {
    match without_prefix(&normalized(text), DTYPE_MODULES) {
        "fp32" | "f32" | "float32" | "float" => Ok("fp32"),
        "fp16" | "f16" | "float16" | "half" => Ok("fp16"),
        "bf16" | "bfloat16" => Ok("bf16"),
        "fp8" | "f8" | "float8" | "float8e4m3fn" | "float8e5m2" => Ok("fp8"),
        _ => Err(Invalid::new("use fp32, bf16, fp16 or fp8")),
    }
}

/// The trimmed entries of a comma-separated list, which may end in a comma.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    let text = text.trim();
    text.strip_suffix(',').unwrap_or(text).split(',').map(str::trim)
}

/// Axes such as `dp=_,tp=4`, with sizes up to `max_size`. The size `_` is to be inferred.
///
/// # Errors
/// An entry with no size or a bad one. The error names that entry.
pub fn axis_sizes(text: &str, max_size: u32) -> Result<Vec<(String, Option<u32>)>, Invalid> {
    list(text).map(|entry| axis_size(entry, max_size)).collect()
}

fn axis_size(entry: &str, max_size: u32) -> Result<(String, Option<u32>), Invalid> {
    let Some((name, size)) = entry.rsplit_once('=') else {
        let entry = quoted(entry);
        return Err(Invalid::new(format!(
            "give axis {entry} a size, as NAME=SIZE, or NAME=_ to infer it"
        )));
    };
    let name = name.trim().to_owned();
    if size.trim() == "_" {
        return Ok((name, None));
    }
    match size_up_to(size, max_size) {
        Ok(size) => Ok((name, Some(size))),
        Err(fix) => Err(Invalid::new(format!(
            "for the size of axis {}, {fix}, or _ to infer it",
            quoted(&name)
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn python_spellings_are_understood() {
        assert_eq!((boolean("True"), boolean("off")), (Ok(true), Ok(false)));
        assert_eq!((dtype("torch.bfloat16"), dtype("jnp.float32")), (Ok("bf16"), Ok("fp32")));
        assert!(boolean("2").is_err() && dtype("torch.int8").is_err());
    }

    #[test]
    fn a_list_may_end_in_one_comma() {
        assert!(list("a, b, ").eq(["a", "b"]));
        assert!(list("a,,").eq(["a", ""]));
        let axes = vec![("dp".to_owned(), None), ("tp".to_owned(), Some(1024))];
        assert_eq!(axis_sizes("dp=_, tp=1k,", 1024), Ok(axes));
        assert!(axis_sizes("dp", 8).is_err() && axis_sizes("dp=9", 8).is_err());
    }
}
