//! Numbers with their units.

/// `1 node`, `2 nodes`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// `12.3 GiB`, or a smaller unit below one.
pub fn bytes(amount: u64) -> String {
    bytesize::ByteSize(amount).display().iec().to_string()
}

/// `1.23 s` or `45.6 ms`.
pub fn seconds(time: f64) -> String {
    if time >= 1.0 { format!("{time:.2} s") } else { format!("{:.1} ms", time * 1e3) }
}

/// A parameter count: `8.03B` or `124M`.
pub fn params(count: u64) -> String {
    match count as f64 {
        count @ 1e9.. => format!("{:.2}B", count / 1e9),
        count @ 1e6.. => format!("{:.0}M", count / 1e6),
        _ => count.to_string(),
    }
}

/// A bandwidth to about three significant figures: `44`, `22.5`, `0.12`, `371`.
pub fn figure(value: f64) -> String {
    let decimals = match value {
        100.0.. => return format!("{value:.0}"),
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn bytes_change_unit_at_each_power_of_1024() {
        let shown = [1023, 1 << 10, 1 << 20, 1 << 30, 1 << 40, 80 << 30].map(super::bytes);
        assert_eq!(shown, ["1023 B", "1.0 KiB", "1.0 MiB", "1.0 GiB", "1.0 TiB", "80.0 GiB"]);
    }
}
