//! The console's page and its libraries, as the binary holds them.

pub(super) enum Content {
    Here(&'static [u8]),
    #[allow(dead_code, reason = "only a build without npm has these")]
    At(&'static str),
}

macro_rules! page {
    ($($name:literal),*) => {
        &[$((concat!("/", $name), Content::Here(include_bytes!(concat!("../../console/page/", $name))))),*]
    };
}

const LIBRARIES: &[(&str, Content)] = include!(concat!(env!("OUT_DIR"), "/libraries.rs"));
const PAGE: &[(&str, Content)] = page!(
    "index.html",
    "style.css",
    "api.js",
    "catalog.js",
    "chart.js",
    "cluster.js",
    "dom.js",
    "draw.js",
    "editor.js",
    "export.js",
    "form.js",
    "heat.js",
    "main.js",
    "map.js",
    "queries.js",
    "results.js",
    "sql.js"
);

/// A file and its media type.
pub(super) fn find(path: &str) -> Option<(&'static Content, &'static str)> {
    let path = if path == "/" { "/index.html" } else { path };
    let (_, content) = PAGE.iter().chain(LIBRARIES).find(|(name, _)| *name == path)?;
    let media_type = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        _ => "application/json",
    };
    Some((content, media_type))
}
