//! Sizes in bytes, as options give them.

/// Reads a size such as `4GB`, whose units are powers of 1024 as in PostgreSQL.
pub fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|prefix| *prefix == unit.trim_end_matches('b').trim_end_matches('i'))?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024_f64.powi(power as i32);
    (1.0..1e18).contains(&bytes).then_some(bytes as usize)
}
