//! The readers of stored files. Checksums would stop random bytes at once, so an input is damage to a real file:
//! runs of bytes to write over it or to copy within it, and a place to cut it off.

use std::fs;
use std::path::{Path, PathBuf};

use stardb_storage::{Error, RecordLog, open_segment_file};
use tempfile::TempDir;

use crate::node::Scratch;

const RECORDS: u8 = 6;

struct Original {
    path: PathBuf,
    /// Without the zeros at its end.
    bytes: Vec<u8>,
    length: u64,
    _folder: TempDir,
}

impl Original {
    /// `make` writes the file, and gives the folder in which it is the only one.
    fn new(make: impl FnOnce(&Path) -> PathBuf) -> Self {
        let folder = tempfile::tempdir().expect("a folder is made");
        let made = fs::read_dir(make(folder.path())).into_iter().flatten().flatten().next().expect("there is a file");
        let mut bytes = fs::read(made.path()).expect("the file is read");
        let length = bytes.len() as u64;
        bytes.truncate(bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0) + 1);
        Self { path: made.path(), bytes, length, _folder: folder }
    }

    fn damage(&self, mut input: &[u8]) {
        let mut bytes = self.bytes.clone();
        let mut length = self.length;
        while let [kind, a, b, c, rest @ ..] = input {
            let size = bytes.len();
            let given = rest.len().min(usize::from(*kind >> 3));
            let offset = u32::from_le_bytes([*a, *b, *c, 0]) as usize % size;
            let start = if kind & 4 == 0 { offset } else { size - 1 - offset };
            let end = size.min(start + given);
            match kind % 4 {
                0 => length = start as u64,
                1 => bytes.copy_within(start..end, start * usize::from(*a) / 256),
                _ => bytes[start..end].copy_from_slice(&rest[..end - start]),
            }
            input = &rest[given..];
        }
        fs::write(&self.path, bytes).expect("the file is written");
        fs::File::options().write(true).open(&self.path).and_then(|file| file.set_len(length)).expect("it is cut");
    }

    fn check_error(&self, error: Error) {
        assert!(
            matches!(&error, Error::Damaged { path, .. } | Error::UnknownFormat { path, .. } if *path == self.path),
            "{error}"
        );
    }
}

/// A log gives its first records unchanged, or an error with its name.
pub fn log(input: &[u8]) {
    thread_local!(static LOG: Original = Original::new(|folder| {
        let mut series = RecordLog::open(folder, |_, _| Ok(())).expect("a log opens");
        (1..=RECORDS).for_each(|number| series.append(&[vec![number; 20]]).expect("a record is added"));
        folder.to_owned()
    }));
    LOG.with(|log| {
        log.damage(input);
        let mut expected = 1..=RECORDS;
        let outcome = RecordLog::open(log.path.parent().expect("it has a folder"), |number, bytes| {
            assert_eq!((Some(number as u8), bytes), (expected.next(), &[number as u8; 20][..]));
            Ok(())
        });
        outcome.map_or_else(|error| log.check_error(error), drop);
    });
}

fn encoded(path: &Path) -> Result<Vec<u8>, Error> {
    open_segment_file(path.to_owned())?.encode()
}

/// A segment gives the same rows, or an error with its name.
pub fn segment(input: &[u8]) {
    thread_local!(static SEGMENT: (Original, Vec<u8>) = {
        let original = Original::new(|folder| {
            let sql = "INSERT INTO s (n, text, loc) SELECT n, 'w' || n % 9, ST_Point(n % 7, 0) FROM generate_series(1, 4096) n";
            Scratch::new(Some(folder.to_owned())).copy(sql, [], true).expect("the rows are added");
            folder.join("segments")
        });
        let rows = encoded(&original.path).expect("the segment is read");
        (original, rows)
    });
    SEGMENT.with(|(segment, rows)| {
        segment.damage(input);
        match encoded(&segment.path) {
            Ok(read) => assert!(read == *rows),
            Err(error) => segment.check_error(error),
        }
    });
}
