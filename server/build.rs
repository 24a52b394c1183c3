//! Installs the console's libraries with npm, and lists them for embedding. Without npm it lists only their CDN addresses.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// Each file's package, and its path there.
const LIBRARIES: [(&str, &str); 4] = [
    ("maplibre-gl", "dist/maplibre-gl.js"),
    ("maplibre-gl", "dist/maplibre-gl.css"),
    ("topojson-client", "dist/topojson-client.min.js"),
    ("world-atlas", "countries-110m.json"),
];

/// CodeMirror's modules, which the page imports by their packages' names.
const MODULES: [(&str, &str); 14] = [
    ("@codemirror/autocomplete", "dist/index.js"),
    ("@codemirror/commands", "dist/index.js"),
    ("@codemirror/lang-sql", "dist/index.js"),
    ("@codemirror/language", "dist/index.js"),
    ("@codemirror/state", "dist/index.js"),
    ("@codemirror/streamparser", "dist/index.js"),
    ("@codemirror/view", "dist/index.js"),
    ("@lezer/common", "dist/index.js"),
    ("@lezer/highlight", "dist/index.js"),
    ("@lezer/lr", "dist/index.js"),
    ("@marijn/find-cluster-break", "src/index.js"),
    ("crelt", "index.js"),
    ("style-mod", "src/style-mod.js"),
    ("w3c-keyname", "index.js"),
];

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for name in ["package.json", "package-lock.json"] {
        println!("cargo::rerun-if-changed=console/{name}");
        fs::copy(Path::new("console").join(name), out.join(name))?;
    }
    let npm = Command::new("npm")
        .args(["ci", "--ignore-scripts", "--no-audit", "--prefer-offline"])
        .current_dir(&out)
        .output();
    let is_installed = npm.is_ok_and(|npm| npm.status.success());
    if !is_installed {
        println!("cargo::warning=npm is missing or has failed, so the console will load its libraries from a CDN");
    }
    let manifest = fs::read_to_string("console/package.json")?;
    let mut entries = String::new();
    let libraries = LIBRARIES.map(|(package, path)| (path.trim_start_matches("dist/").to_owned(), package, path));
    let modules = MODULES.map(|(package, path)| (format!("modules/{package}"), package, path));
    for (name, package, path) in libraries.into_iter().chain(modules) {
        let version =
            manifest.split('"').skip_while(|word| *word != package).nth(2).ok_or(io::ErrorKind::InvalidData)?;
        let file = out.join("node_modules").join(package).join(path);
        let content = match is_installed {
            true => format!("Here(include_bytes!({file:?}))"),
            false => format!("At(\"https://cdn.jsdelivr.net/npm/{package}@{version}/{path}\")"),
        };
        entries += &format!("(\"/{name}\", Content::{content}),");
    }
    fs::write(out.join("libraries.rs"), format!("&[{entries}]"))
}
