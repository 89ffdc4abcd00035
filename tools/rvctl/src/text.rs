// SPDX-License-Identifier: GPL-2.0

//! Names and quantities, as people read them.

use std::fmt::Write;

/// Makes any bytes safe to show. What is not a printable character becomes `\xNN`, byte by byte,
/// and a backslash is doubled, so different names stay different.
pub fn printable(name: &[u8]) -> String {
    let mut text = String::new();
    let escape = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            let _ = write!(text, "\\x{byte:02x}");
        }
    };
    for chunk in name.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\\' => text.push_str("\\\\"),
                '"' | '\'' => text.push(character),
                // Rust escapes controls, bidirectional overrides and whatever has no width.
                _ if character.escape_debug().len() == 1 => text.push(character),
                _ => escape(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text
}

/// At most four digits, and one of `units`, each `step` times the one before.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(unit > 0 && value < 99.95);
    format!("{value:.decimals$}{}", units[unit])
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &["B", "K", "M", "G", "T", "P", "E"])
}

pub fn count(count: u64) -> String {
    scaled(count as f64, 1000.0, &["", "k", "M", "G", "T", "P", "E"])
}

pub fn microseconds(time: f64) -> String {
    scaled(time * 1000.0, 1000.0, &[" ns", " µs", " ms", " s"])
}

pub fn seconds(time: f64) -> String {
    microseconds(time * 1e6)
}

pub fn bit_rate(bytes_per_second: f64) -> String {
    let units = [" bit/s", " kbit/s", " Mbit/s", " Gbit/s"];
    scaled(bytes_per_second * 8.0, 1000.0, &units)
}

pub fn age(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    }
}

/// A dash if there is no whole.
pub fn percent(part: u64, whole: u64) -> String {
    let share = (u128::from(part) * 100).checked_div(whole.into());
    or_dash(share.map(|share| format!("{share}%")))
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// "1 job", "2 jobs".
pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_printable_characters_get_through() {
        assert_eq!(printable("a \"b\" é 計".as_bytes()), "a \"b\" é 計");
        assert_eq!(printable(b"\x1b[2J\n\x7f\xff"), r"\x1b[2J\x0a\x7f\xff");
        let (csi, right_to_left) = ("\u{9b}".as_bytes(), "\u{202e}".as_bytes());
        assert_eq!(printable(csi), r"\xc2\x9b");
        assert_eq!(printable(right_to_left), r"\xe2\x80\xae");
        assert_eq!(printable(br"\x1b"), r"\\x1b");
    }

    #[test]
    fn quantities_stay_narrow() {
        let shown = [0, 999, 1000, 102_350, 1 << 20, u64::MAX].map(bytes);
        assert_eq!(shown, ["0B", "999B", "1.0K", "100K", "1.0M", "16.0E"]);
        assert_eq!(microseconds(2.54), "2.5 µs");
        assert_eq!(bit_rate(12.5e9), "100 Gbit/s");
        assert_eq!([percent(0, 0), percent(999, 1000)], ["-", "99%"]);
    }
}
