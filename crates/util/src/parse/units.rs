//! Bytes, bandwidths and durations.

use std::time::Duration;

use bytesize::ByteSize;

use super::{
    Invalid,
    numbers::{number_and_unit, scaled},
};

/// A number of bytes. `G` and `GB` are 10^9, and `Gi` and `GiB` are 2^30.
///
/// # Errors
/// Anything but a number with an optional unit.
pub fn bytes(text: &str) -> Result<u64, Invalid> {
    let size = text.trim().replace('_', "").parse::<ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| Invalid::new("write it as \"80 GiB\" or \"64MB\""))
}

/// A bandwidth in Gb/s, from `400`, `400G`, `3.2Tbps` or `50 GB/s`.
///
/// # Errors
/// An unknown unit, or one such as `gb/s` that could mean bits or bytes.
pub fn gigabits_per_second(text: &str) -> Result<f64, Invalid> {
    bandwidth(text, 1.0).ok_or_else(|| {
        Invalid::new("use a number of Gb/s, or give the unit as in \"400 Gb/s\" or \"50 GB/s\"")
    })
}

/// A bandwidth in GB/s, from `450`, `450G`, `3.35 TB/s` or `400 Gb/s`.
///
/// # Errors
/// As [`gigabits_per_second`].
pub fn gigabytes_per_second(text: &str) -> Result<f64, Invalid> {
    bandwidth(text, 8.0).ok_or_else(|| {
        Invalid::new("use a number of GB/s, or give the unit as in \"50 GB/s\" or \"400 Gb/s\"")
    })
}

/// The bandwidth in giga-units a second, where one unit has `unit_bits` bits.
fn bandwidth(text: &str, unit_bits: f64) -> Option<f64> {
    let (number, unit) = number_and_unit(text)?;
    if unit.is_empty() {
        return Some(number);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let giga = match prefix {
        "M" | "m" => 1e-3,
        "G" | "g" => 1.0,
        "T" | "t" => 1e3,
        _ => return None,
    };
    // Someone who types all in lower case may mean bytes by `gb/s`.
    let minds_case = prefix.chars().all(char::is_uppercase);
    let typed_bits = match rest {
        "" => unit_bits,
        "bps" | "bit" | "bit/s" => 1.0,
        "b" | "b/s" if minds_case => 1.0,
        "B" | "B/s" | "Bps" => 8.0,
        _ => return None,
    };
    Some(number * giga * typed_bits / unit_bits)
}

/// A duration: `30` and `30s` are seconds, and the other units are `ms`, `m` or `min`, and `h`.
///
/// # Errors
/// A negative or overlong time, or an unknown unit.
pub fn duration(text: &str) -> Result<Duration, Invalid> {
    let units = [
        ("ms", 1e-3),
        ("s", 1.0),
        ("sec", 1.0),
        ("secs", 1.0),
        ("seconds", 1.0),
        ("m", 60.0),
        ("min", 60.0),
        ("mins", 60.0),
        ("minutes", 60.0),
        ("h", 3600.0),
        ("hr", 3600.0),
        ("hour", 3600.0),
        ("hours", 3600.0),
    ];
    scaled(text, &units)
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| Invalid::new("use seconds, or a time such as 500ms, 30s, 5min or 2h"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_decimal_unless_the_unit_has_an_i() {
        assert_eq!(bytes("80G"), Ok(80_000_000_000));
        assert_eq!(bytes("80 GiB"), Ok(80 << 30));
        assert_eq!(bytes("4_096"), Ok(4096));
        assert!(bytes("lots").is_err());
    }

    #[test]
    fn bandwidths_convert_between_bits_and_bytes() {
        for text in ["400", "400G", "400gbps", "400 Gb/s", "0.4T", "50GB/s"] {
            assert_eq!(gigabits_per_second(text), Ok(400.0), "{text}");
        }
        for text in ["50", "50G", "50 GB/s", "400Gbps"] {
            assert_eq!(gigabytes_per_second(text), Ok(50.0), "{text}");
        }
        for text in ["400gb/s", "400GBPS", "400 GiB/s", "400µ"] {
            assert!(gigabits_per_second(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_are_seconds_by_default() {
        for text in ["90", "90s", "1.5m", "1.5 min", "1.5mins", "0.025hr", "90000ms"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["-1", "1e30", "inf", "1:30", "3 days"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
