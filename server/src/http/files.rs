//! The console's page and its libraries, as the binary holds them.

use std::sync::LazyLock;

use base64::prelude::*;
use ring::digest::{SHA256, digest};

const CDN: &str = "https://cdn.jsdelivr.net";

/// The page's Content Security Policy. Its only inline script is the import map. Map tiles may come from anywhere, and
/// CodeMirror writes its styles into the page.
pub(super) static POLICY: LazyLock<String> = LazyLock::new(|| {
    let page = include_str!("../../console/page/index.html");
    let imports = page.split_once(r#""importmap">"#).and_then(|(_, rest)| rest.split_once("</script>"));
    let hash = BASE64_STANDARD.encode(digest(&SHA256, imports.unwrap_or_default().0.as_bytes()));
    format!(
        "default-src 'none'; script-src 'self' 'sha256-{hash}' {CDN}; worker-src blob:; connect-src *; \
        style-src 'self' 'unsafe-inline' {CDN}; img-src * data: blob:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
    )
});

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
    "connectors.js",
    "dom.js",
    "draw.js",
    "editor.js",
    "explore.js",
    "export.js",
    "form.js",
    "inspect.js",
    "layers.js",
    "main.js",
    "map.js",
    "measures.js",
    "messages.js",
    "pager.js",
    "places.js",
    "queries.js",
    "results.js",
    "rows.js",
    "runner.js",
    "save.js",
    "sql.js",
    "stored.js",
    "timeline.js",
    "upload.js",
    "workspace.js"
);

/// A file and its media type.
pub(super) fn find(path: &str) -> Option<(&'static Content, &'static str)> {
    let path = if path == "/" { "/index.html" } else { path };
    let (_, content) = PAGE.iter().chain(LIBRARIES).find(|(name, _)| *name == path)?;
    let media_type = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("json") => "application/json",
        _ => "text/javascript; charset=utf-8",
    };
    Some((content, media_type))
}
