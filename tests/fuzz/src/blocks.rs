//! The decoders of a segment's parts, behind the checksums. An input is runs of bytes to write over the parts of a real
//! segment, which then gets a file with checksums that match.

use std::ops::Range;
use std::sync::Arc;

use stardb_storage::space::{CellRanges, Predicate, Rect, Region, Shape};
use stardb_storage::{Error, Filter, Segment, open_segment_file, write_segment_file};
use tempfile::TempDir;

use crate::node::Scratch;
use stardb_types::value::geometry::rectangle;

const ROWS: &str = "INSERT INTO s (n, text, loc, time)
    SELECT nullif(n % 1000, 7), repeat('Rain w' || n % 90 || ', ', n % 4) || 'a b c d e f g h i j k l m n o p' || n % 700,
           ST_PointZ(n % 70 / 10.0::float8, n % 9, n), to_timestamp(n / 7) FROM generate_series(1, 4096) n";
const COLUMNS: usize = 6;
/// Arrow's arrays start with this mark and a header of at most so many bytes, which is for Arrow to read.
const ARROW_MARK: [u8; 4] = [0xFF; 4];
const ARROW_HEADER_BYTES: usize = 512;

struct Original {
    bytes: Vec<u8>,
    parts: Vec<Range<usize>>,
    folder: TempDir,
}

impl Original {
    fn new() -> Self {
        let folder = tempfile::tempdir().expect("a folder is made");
        Scratch::new(Some(folder.path().to_owned())).copy(ROWS, [], true).expect("the rows are added");
        let file = std::fs::read_dir(folder.path().join("segments")).into_iter().flatten().flatten().next();
        let segment = open_segment_file(file.expect("there is a file").path());
        let bytes = segment.and_then(|segment| segment.encode()).expect("the segment is read");
        // After two flags come the index and the parts, each behind its length.
        let mut end = 2;
        let mut parts = Vec::new();
        while let Some(length) = bytes[end..].first_chunk() {
            let start = end + length.len();
            end = start + usize::from_le_bytes(*length);
            parts.push(start + if bytes[start..].starts_with(&ARROW_MARK) { ARROW_HEADER_BYTES } else { 0 }..end);
        }
        parts.remove(0);
        parts.retain(|part| !part.is_empty());
        Self { bytes, parts, folder }
    }

    fn damaged(&self, mut input: &[u8]) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        while let [part, low, high, count, rest @ ..] = input {
            let part = &mut bytes[self.parts[usize::from(*part) % self.parts.len()].clone()];
            let start = usize::from(u16::from_le_bytes([*low, *high])) % part.len();
            let (given, later) = rest.split_at(rest.len().min(usize::from(*count % 16) + 1));
            part[start..].iter_mut().zip(given).for_each(|(byte, given)| *byte = *given);
            input = later;
        }
        bytes
    }
}

/// Reads a few rows, so that a file is read in excerpts, and then searches and reads all.
fn read(segment: &Arc<Segment>) -> Result<(), Error> {
    let open = segment.open();
    let mut near = Filter::new(CellRanges::all());
    let outline = Shape::new(rectangle(&Rect { west: 1.0, south: 1.0, east: 2.05, north: 3.0 }), 0).encode();
    near.regions.push(Arc::new(Region::new(&outline, Predicate::Covers)?));
    near.narrow_times(1_000_000..=400_000_000);
    let with_terms = Filter { terms: vec!["rain".to_owned(), "w5".to_owned()], ..near.clone() };
    for rows in [vec![1000, 1001], open.select(&with_terms)?, open.select(&near)?, segment.live_rows()] {
        open.arrivals_of(&rows)?;
        for column in 0..COLUMNS {
            assert_eq!(open.read(column, &[], &rows)?.len(), rows.len());
        }
    }
    Ok(())
}

/// Damaged parts give some rows or an error, in memory and from a file.
pub fn blocks(input: &[u8]) {
    thread_local!(static ORIGINAL: Original = Original::new());
    ORIGINAL.with(|original| {
        let outcome = Segment::decode(&original.damaged(input)).and_then(|segment| {
            let path = original.folder.path().join("damaged");
            write_segment_file(path.clone(), &segment)?;
            read(&open_segment_file(path)?).and(read(&segment))
        });
        assert!(outcome.is_ok() || !input.is_empty(), "{outcome:?}");
    });
}
