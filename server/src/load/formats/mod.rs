//! Tells a file's format by its first bytes. Those that are not text are converted to CSV or JSON in a temporary file.

mod gpx;
mod parquet;
mod projection;
mod shapefile;
mod sheet;

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;
use zip::ZipArchive;

use crate::decode::source::{Hint, Input, Source};
use crate::options::Load;

const START_BYTES: u64 = 4096;
const OGR: &str = "Convert it with `ogr2ogr -f GeoJSONSeq /vsistdout/ FILE | stardb load - --into NAME`";
const UNPACK: &str = "Unpack it, and load the file or pipe it to `stardb load - --into NAME`";
const DUCKDB: &str = "Convert it to Parquet or CSV, as with DuckDB";

/// The formats that are not read: how they start, their names, and the way in.
const OTHERS: [(&[u8], &str, &str); 13] = [
    (b"SQLite format 3\0", "a GeoPackage or another SQLite database", OGR),
    (b"fgb\x03", "FlatGeobuf", OGR),
    (b"\0\0\0\x0d\x0a\x09OSMHeader", "OpenStreetMap PBF", OGR),
    (b"\0\0\0\x0e\x0a\x09OSMHeader", "OpenStreetMap PBF", OGR),
    (b"ARROW1", "Arrow or Feather", DUCKDB),
    (b"Obj\x01", "Avro", DUCKDB),
    (b"PGDMP", "a PostgreSQL dump", "Restore it with `pg_restore -f - FILE | psql`"),
    (b"$GP", "NMEA", "Convert it with `gpsbabel -i nmea -o gpx`"),
    (b"$GN", "NMEA", "Convert it with `gpsbabel -i nmea -o gpx`"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd", UNPACK),
    (b"BZh9", "packed with bzip2", UNPACK),
    (b"\xfd7zXZ", "packed with xz", UNPACK),
    (b"7z\xbc\xaf", "packed with 7-Zip", UNPACK),
];

pub(super) fn hint_of(path: &Path) -> Hint {
    match path.to_string_lossy().to_lowercase().trim_end_matches(".gz").rsplit('.').next() {
        Some("jsonl" | "ndjson") => Hint::JsonLines,
        Some("json" | "geojson") => Hint::Json,
        _ => Hint::None,
    }
}

fn copied(mut bytes: impl Read) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut bytes, &mut file)?;
    file.rewind()?;
    Ok(file)
}

/// What a file has been converted from, and the SRID of its shapes.
struct Origin {
    description: String,
    crs: Option<i32>,
}

/// Whether the files beside a shapefile are read. The name of an uploaded file is no path on this machine.
#[derive(Clone, Copy, PartialEq)]
pub enum Neighbours {
    Read,
    Absent,
}

/// The rows of a file, and what they have been converted from, if anything.
pub fn open(
    file: File,
    neighbours: Neighbours,
    encoding: Option<&'static Encoding>,
    options: &Load,
) -> Result<(Source, Option<String>)> {
    let file = if file.metadata()?.is_file() { file } else { copied(file)? };
    open_named(file, &options.file, neighbours, encoding, options)
}

fn open_named(
    mut file: File,
    path: &Path,
    neighbours: Neighbours,
    encoding: Option<&'static Encoding>,
    options: &Load,
) -> Result<(Source, Option<String>)> {
    let convert = |hint: Hint, write: &mut dyn FnMut(&mut dyn Write) -> Result<Origin>| {
        let mut out = BufWriter::new(tempfile::tempfile()?);
        let Origin { description, crs } = write(&mut out)?;
        let converted = out.into_inner()?;
        anyhow::ensure!(converted.metadata()?.len() > 0, "the file has no rows");
        let source = Source::open(Input::File(converted, None), hint, &options.choices)?;
        crs.into_iter().for_each(|crs| _ = source.crs.set(crs));
        Ok((source, Some(description)))
    };
    let mut start = Vec::new();
    (&file).take(START_BYTES).read_to_end(&mut start)?;
    let is_gzip = start.starts_with(b"\x1f\x8b");
    if is_gzip {
        start.clear();
        file.rewind()?;
        MultiGzDecoder::new(&file).take(START_BYTES).read_to_end(&mut start)?;
    }
    file.rewind()?;
    let unpacked = || if is_gzip { copied(MultiGzDecoder::new(&file)) } else { Ok(file.try_clone()?) };
    let markup = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start();
    let has = |word: &str| memchr::memmem::find(&start, word.as_bytes()).is_some();
    match &start[..] {
        _ if let Some((_, name, way)) = OTHERS.iter().find(|(magic, ..)| start.starts_with(magic)) => {
            bail!("the file is {name}, which is not read. {way}")
        }
        [b'P', b'A', b'R', b'1', ..] => convert(Hint::JsonLines, &mut |out| parquet::write(unpacked()?, out)),
        [0, 0, 0x27, 0x0a, ..] if neighbours == Neighbours::Absent => {
            bail!("a shapefile is several files. Put its .shp, .dbf and .prj in one zip file")
        }
        [0, 0, 0x27, 0x0a, ..] => convert(Hint::JsonLines, &mut |out| {
            let sibling = |extension: &str| {
                let names = [extension.to_owned(), extension.to_uppercase()];
                Ok(names.iter().find_map(|name| File::open(path.with_extension(name)).ok()))
            };
            shapefile::write(unpacked()?, sibling, encoding, out)
        }),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => convert(Hint::Delimited, &mut |out| sheet::write(&unpacked()?, out)),
        [b'P', b'K', 3, 4, ..] => {
            let mut archive = ZipArchive::new(unpacked()?)?;
            let is_content =
                |name: &&str| !name.ends_with('/') && !name.starts_with("__MACOSX") && !name.ends_with(".DS_Store");
            let names = Vec::from_iter(archive.file_names().filter(is_content).map(str::to_owned));
            let shapefiles = Vec::from_iter(names.iter().filter(|name| name.to_lowercase().ends_with(".shp")));
            let mut member =
                |name: &str| copied(archive.by_name(name)?).with_context(|| format!("cannot unpack {name}"));
            match (&shapefiles[..], &names[..]) {
                _ if names.iter().any(|name| name.starts_with("xl/") || name == "content.xml") => {
                    convert(Hint::Delimited, &mut |out| sheet::write(&unpacked()?, out))
                }
                ([shapes], _) => convert(Hint::JsonLines, &mut |out| {
                    let file = member(shapes)?;
                    let sibling = |extension: &str| {
                        let wanted = format!("{}{extension}", &shapes[..shapes.len() - "shp".len()]);
                        names
                            .iter()
                            .find(|name| name.eq_ignore_ascii_case(&wanted))
                            .map(|name| member(name))
                            .transpose()
                    };
                    shapefile::write(file, sibling, encoding, out)
                }),
                (_, [only]) if path == options.file => {
                    open_named(member(only)?, &path.join(only), neighbours, encoding, options)
                }
                _ => bail!(
                    "the zip archive has {} files, such as {}. {UNPACK}",
                    names.len(),
                    names[..names.len().min(5)].join(", ")
                ),
            }
        }
        _ if markup.starts_with(b"<") && has("<gpx") => {
            convert(Hint::JsonLines, &mut |out| gpx::write(unpacked()?, out))
        }
        _ if markup.starts_with(b"<") && (has("<?xml") || has("xmlns") || has("</")) => {
            let kinds = [
                ("<kml", "KML"),
                ("gml", "GML"),
                ("<osm", "OpenStreetMap XML"),
                ("<TrainingCenter", "TCX"),
                ("<html", "HTML"),
            ];
            let name = kinds.into_iter().find(|(word, _)| has(word)).map_or("XML", |(_, name)| name);
            bail!("the file is {name}, which is not read. {OGR}")
        }
        _ => Ok((Source::open(Input::File(file, encoding), hint_of(path), &options.choices)?, None)),
    }
}
