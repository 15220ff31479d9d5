//! Numbers and counts.

use super::Invalid;

/// Every whole number up to this is exact in an `f64`.
const MAX_EXACT: f64 = (1_u64 << 53) as f64;

/// A finite number, such as `0.01`, `3e-4`, `1_000`, `4,096` or `1%`.
///
/// # Errors
/// Anything else, including a decimal comma.
pub fn number(text: &str) -> Result<f64, Invalid> {
    match number_and_unit(text) {
        Some((number, "")) => Ok(number),
        Some((percent, "%")) => Ok(percent / 100.0),
        _ => Err(Invalid::new("use a number such as 0.5, with a point for decimals")),
    }
}

/// A number of ranks, tokens, sequences or features. These come in powers of two, so `k` is 1024
/// and `M` is 1024²: `128k` is 131072.
///
/// # Errors
/// Anything but a whole number from 0 up.
pub fn size(text: &str) -> Result<u64, Invalid> {
    let units = [("k", 1024.0), ("ki", 1024.0), ("m", 1024.0 * 1024.0), ("mi", 1024.0 * 1024.0)];
    whole(text, &units).ok_or_else(|| Invalid::new("use a whole number, such as 4096 or 4k"))
}

/// A [`size`] from 1 to `max`.
///
/// # Errors
/// Anything else.
pub fn size_up_to(text: &str, max: u32) -> Result<u32, Invalid> {
    let size = size(text).ok().and_then(|size| u32::try_from(size).ok());
    size.filter(|size| (1..=max).contains(size))
        .ok_or_else(|| Invalid::new(format!("use a whole number from 1 to {max}")))
}

const DECIMAL_UNITS: [(&str, f64); 5] =
    [("k", 1e3), ("m", 1e6), ("b", 1e9), ("g", 1e9), ("t", 1e12)];

/// A number of steps, where `k` is 1000 and `M` a million: `10k` is 10000.
///
/// # Errors
/// Anything but a whole number from 0 up.
pub fn decimal_count(text: &str) -> Result<u64, Invalid> {
    whole(text, &DECIMAL_UNITS)
        .ok_or_else(|| Invalid::new("use a whole number, such as 10000 or 10k"))
}

/// A number of parameters, such as `124M`, `8.03B` or `7e9`.
///
/// # Errors
/// Anything else.
pub fn decimal_number(text: &str) -> Result<f64, Invalid> {
    scaled(text, &DECIMAL_UNITS).ok_or_else(|| Invalid::new("write it as 7e9 or \"7B\""))
}

/// A count for which `k` has no usual meaning: a "32k" vocabulary has 32000 tokens in one model and
/// 32768 in another.
///
/// # Errors
/// Anything but a whole number from 0 up with no suffix.
pub fn exact_count(text: &str) -> Result<u64, Invalid> {
    whole(text, &[]).ok_or_else(|| match (decimal_count(text), size(text)) {
        (Ok(decimal), Ok(binary)) => {
            Invalid::new(format!("write the exact number, since it could be {decimal} or {binary}"))
        }
        _ => Invalid::new("use a whole number"),
    })
}

fn whole(text: &str, units: &[(&str, f64)]) -> Option<u64> {
    // A seed can be too long for an `f64`.
    if let Ok(number) = text.trim().replace('_', "").parse() {
        return Some(number);
    }
    // `4.000` is four in one country and four thousand in another.
    if text.trim().ends_with(".000") {
        return None;
    }
    let number = scaled(text, units)?;
    // 1.1 × 1000 is not quite whole in binary.
    let is_whole = (number - number.round()).abs() <= number.abs() * f64::EPSILON;
    (is_whole && (0.0..=MAX_EXACT).contains(&number)).then(|| number.round() as u64)
}

/// The number in `text` times its unit, which is optional and compared in any letter case.
pub(super) fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let (number, unit) = number_and_unit(text)?;
    if unit.is_empty() {
        return Some(number);
    }
    let (_, factor) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
    Some(number * factor)
}

/// Splits `1.5 GB/s` after its last digit.
pub(super) fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let (digits, unit) = text.split_at(text.rfind(|c: char| c.is_ascii_digit() || c == '.')? + 1);
    if digits.contains(',') && !has_thousands_commas(digits) {
        return None;
    }
    let number: f64 = digits.replace(['_', ','], "").parse().ok()?;
    number.is_finite().then_some((number, unit.trim_start()))
}

/// Whether `digits` is like `1,048,576`, and not a decimal such as `0,125` or a list such as `2,4`.
fn has_thousands_commas(digits: &str) -> bool {
    let mut groups = digits.split(',');
    let first = groups.next().unwrap_or_default();
    digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b',')
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn k_depends_on_the_kind_of_quantity() {
        assert_eq!(size("128k"), Ok(131_072));
        assert_eq!(size("1.5K"), Ok(1536));
        assert_eq!(size("1M"), Ok(1 << 20));
        assert_eq!(decimal_count("1.1k"), Ok(1100));
        assert_eq!(decimal_number("7b"), Ok(7e9));
        let ambiguous = exact_count("32k").unwrap_err().to_string();
        assert!(ambiguous.ends_with("32000 or 32768"), "{ambiguous}");
    }

    #[test]
    fn separators_and_exponents_give_the_same_size() {
        for text in ["4096", " 4_096 ", "4,096", "+4096", "4096.0", "4.096e3", "4 k"] {
            assert_eq!(size(text), Ok(4096), "{text}");
        }
        assert_eq!(exact_count("18_446_744_073_709_551_615"), Ok(u64::MAX));
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        let doubtful =
            ["", "k", "-1", "2.5", "2,4", "0,125", "4.096", "4.000", "1e400", "1e30", "4x"];
        for text in doubtful {
            assert!(size(text).is_err(), "{text}");
        }
        assert!(size_up_to("0", 8).is_err() && size_up_to("9", 8).is_err());
        assert!(number("nan").is_err() && number("0,5").is_err());
        assert_eq!(number("1%"), Ok(0.01));
    }
}
