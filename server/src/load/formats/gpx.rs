//! GPX. Each point of a track or a route, and each waypoint, is a row with the values inside it, such as `ele` and `time`.

use std::fs::File;
use std::io::{BufReader, Write};

use anyhow::{Context, Result, ensure};
use quick_xml::XmlVersion;
use quick_xml::events::Event;
use stardb_types::value::json::quote;

use super::Origin;

/// The elements of a point that hold text, even where that is a number.
const TEXTS: [&str; 6] = ["name", "cmt", "desc", "src", "sym", "type"];

/// A member of a JSON object.
fn member(name: &str, text: &str) -> String {
    match text.trim().parse::<f64>() {
        Ok(number) if number.is_finite() && !TEXTS.contains(&name) => format!("{}:{number}", quote(name)),
        _ => format!("{}:{}", quote(name), quote(text.trim())),
    }
}

/// Writes JSON Lines.
pub(super) fn write(file: File, out: &mut dyn Write) -> Result<Origin> {
    let mut reader = quick_xml::Reader::from_reader(BufReader::new(file));
    reader.config_mut().expand_empty_elements = true;
    let (mut buffer, mut text, mut open) = (Vec::new(), String::new(), Vec::<String>::new());
    // The members of the point that is open, and those that its track or route gives it.
    let (mut point, mut outer) = (Vec::new(), Vec::new());
    let (mut paths, mut segments) = (0, 0);
    loop {
        buffer.clear();
        let event = reader.read_event_into(&mut buffer);
        match event.with_context(|| format!("the GPX is broken at byte {}", reader.error_position()))? {
            Event::Start(element) => {
                let name = reader.decoder().decode(element.local_name().as_ref())?.into_owned();
                match name.as_str() {
                    "trk" | "rte" => {
                        paths += 1;
                        outer = vec![format!("{}:\"{paths}\"", quote(if name == "trk" { "track" } else { "route" }))];
                    }
                    "trkseg" => segments += 1,
                    "trkpt" | "rtept" | "wpt" => {
                        for axis in ["lon", "lat"] {
                            let value =
                                element.try_get_attribute(axis)?.with_context(|| format!("a point has no {axis}"))?;
                            point.push(member(axis, &value.normalized_value(XmlVersion::Implicit1_0)?));
                        }
                        point.extend((name == "trkpt").then(|| format!("\"segment\":{segments}")));
                    }
                    _ => {}
                }
                text.clear();
                open.push(name);
            }
            Event::Text(part) => text += &part.decode()?,
            Event::CData(part) => text += &part.decode()?,
            Event::GeneralRef(name) => text += &quick_xml::escape::unescape(&format!("&{};", name.decode()?))?,
            Event::End(_) => {
                let (name, text) = (open.pop().unwrap_or_default(), std::mem::take(&mut text));
                match (name.as_str(), open.last().map(String::as_str)) {
                    ("trkpt" | "rtept" | "wpt", _) => {
                        writeln!(out, "{{{}}}", [std::mem::take(&mut point), outer.clone()].concat().join(","))?
                    }
                    ("trk" | "rte", _) => outer.clear(),
                    _ if text.trim().is_empty() => {}
                    ("name", Some("trk")) => outer = vec![format!("\"track\":{}", quote(text.trim()))],
                    ("name", Some("rte")) => outer = vec![format!("\"route\":{}", quote(text.trim()))],
                    _ if !point.is_empty() => point.push(member(&name, &text)),
                    _ => {}
                }
            }
            Event::Eof => break,
            _ => {}
        }
    }
    ensure!(open.is_empty(), "the GPX ends inside an element");
    Ok(Origin { description: "GPX, with a line for each point".to_owned(), crs: None })
}
