//! Longitudes and latitudes as people write them: with a hemisphere, with minutes and seconds, or both in one cell.

use std::sync::LazyLock;

use regex::Regex;

use super::times::pattern;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    Longitude,
    Latitude,
}

/// The axis of a hemisphere's name or letter, and whether its degrees are negative.
pub fn hemisphere(text: &str) -> Option<(Axis, bool)> {
    let names = [
        ("east", Axis::Longitude, false),
        ("west", Axis::Longitude, true),
        ("north", Axis::Latitude, false),
        ("south", Axis::Latitude, true),
    ];
    let is_meant = |name: &str| text.eq_ignore_ascii_case(name) || text.eq_ignore_ascii_case(&name[..1]);
    names.into_iter().find(|(name, ..)| is_meant(name)).map(|(_, axis, is_negative)| (axis, is_negative))
}

/// The degrees of a cell such as `73.98 W` or `40°45'3"`, and the axis that its hemisphere is on.
pub fn angle(text: &str) -> Option<(f64, Option<Axis>)> {
    static ANGLE: LazyLock<Regex> = LazyLock::new(|| {
        let number = r"([0-9]+(?:[.,][0-9]+)?)";
        let seconds = format!(r#"(?:['′’: ] *(?:{number} *(?:["″”]|'')?)?)?"#);
        pattern(&format!(r"^([a-zA-Z]*) *([-+−]?){number}(?: *[°º: ] *(?:{number}{seconds})?)? *([a-zA-Z]*)$"))
    });
    let parts = ANGLE.captures(text)?;
    let side = match (&parts[1], &parts[6]) {
        ("", "") if text.contains(['°', 'º']) => None,
        (name, "") | ("", name) => Some(hemisphere(name)?),
        _ => return None,
    };
    let [degrees, minutes, seconds] =
        [3, 4, 5].map(|part| parts.get(part).map_or(Some(0.0), |part| part.as_str().replace(',', ".").parse().ok()));
    let size: f64 = degrees?
        + minutes.filter(|minutes| *minutes < 60.0)? / 60.0
        + seconds.filter(|seconds| *seconds <= 60.0)? / 3600.0;
    let is_negative = matches!(&parts[2], "-" | "−") || side.is_some_and(|(_, is_negative)| is_negative);
    Some((if is_negative { -size } else { size }, side.map(|(axis, _)| axis)))
}

/// The two coordinates of a cell such as `(42.78, 141.69)` in its own order, and the axis of the first if the cell tells.
pub fn pair(text: &str) -> Option<([f64; 2], Option<Axis>)> {
    let text = text.trim_start_matches(['(', '[']).trim_end_matches([')', ']']).trim();
    let after_hemisphere = || text.split_at_checked(text.find(['N', 'S', 'E', 'W']).filter(|found| *found > 0)? + 1);
    let (first, second) =
        text.split_once(';').or(text.split_once(',')).or_else(after_hemisphere).or(text.split_once(' '))?;
    let read = |text: &str| match text.trim().replace(',', ".").parse::<f64>() {
        Ok(degrees) => degrees.is_finite().then_some((degrees, None)),
        Err(_) => angle(text.trim()),
    };
    let ((first_degrees, axis), (second_degrees, other_axis)) = (read(first)?, read(second)?);
    // `1,5` is one number.
    let is_pair = text.contains(['.', '°', ';', ' ']) && (text.contains(';') || !second.contains(','));
    (is_pair && (axis.is_none() || axis != other_axis)).then_some(([first_degrees, second_degrees], axis))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_spelling() {
        for (text, expected) in [
            ("73.98 W", Some(-73.98)),
            ("w73,98", Some(-73.98)),
            ("-73.98°", Some(-73.98)),
            ("0°30'S", Some(-0.5)),
            ("40° 45′ 36″ North", Some(40.76)),
            ("N 40 45.6", Some(40.76)),
            ("40°75'N", None),
            ("12 km", None),
            ("12 30", None),
        ] {
            assert_eq!(angle(text).map(|(degrees, _)| (degrees * 1e6).round() / 1e6), expected, "{text}");
        }
        assert_eq!(pair("(42.5, -141.25)"), Some(([42.5, -141.25], None)));
        assert_eq!(pair("42,5; 141,25"), Some(([42.5, 141.25], None)));
        assert_eq!(pair("73°30'W 40°15'N"), Some(([-73.5, 40.25], Some(Axis::Longitude))));
        assert_eq!([pair("1,5"), pair("1.5,2.5,3.5"), pair("1.5N 2.5S")], [None; 3]);
    }
}
