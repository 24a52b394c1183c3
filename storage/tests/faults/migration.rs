//! Power cuts and failed calls while a directory of format 1 is migrated.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use arrow::util::display::array_value_to_string;
use rand::prelude::*;
use stardb_storage::Error;
use tempfile::TempDir;

use crate::disk::{self, Fault, Image, Model};
use crate::scratch;
use crate::workload::open;

/// Copies a file or a folder durably, in the pieces that a log is filled in.
fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        fs::create_dir(to).unwrap();
        fs::read_dir(from).unwrap().flatten().for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
    } else {
        let mut file = fs::File::create(to).unwrap();
        fs::read(from).unwrap().chunks(4096).for_each(|piece| file.write_all(piece).unwrap());
    }
    for written in [to, to.parent().unwrap()] {
        fs::File::open(written).unwrap().sync_all().unwrap();
    }
}

/// Every row of every stream, and how many relations there are.
fn contents(root: &Path) -> (Vec<String>, usize) {
    let snapshot = open(root).map(|database| (database.snapshot(), database)).unwrap();
    let mut rows = Vec::new();
    for stream in snapshot.0.streams() {
        let columns = &stream.definition.columns;
        for segment in stream.segments() {
            let live = segment.live_rows();
            let read = |column| segment.open().read(column, columns, &live).unwrap();
            let arrays = Vec::from_iter((0..columns.len()).map(read));
            let row = |row| arrays.iter().map(|array| array_value_to_string(array, row).unwrap() + "|").collect();
            rows.extend((0..live.len()).map(row));
        }
    }
    rows.sort();
    (rows, snapshot.0.stored_count())
}

struct Released {
    unpacked: TempDir,
    contents: (Vec<String>, usize),
}

impl Released {
    fn new() -> Self {
        let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/format-1.tar.gz");
        let unpacked = scratch();
        assert!(Command::new("tar").args(["-xzf", archive, "lone"]).current_dir(&unpacked).status().unwrap().success());
        // The model does not know sled's files, which hold only what can be built again.
        for derived in ["lone/views", "lone/synopses"] {
            _ = fs::remove_dir_all(unpacked.path().join(derived));
        }
        let undisturbed = scratch();
        copy(&unpacked.path().join("lone"), &undisturbed.path().join("data"));
        let contents = contents(undisturbed.path());
        assert!(contents.0.len() > 4000);
        Self { unpacked, contents }
    }

    fn on_a_disk(&self) -> (TempDir, Arc<Mutex<Model>>) {
        let folder = scratch();
        let disk = disk::watch(folder.path());
        copy(&self.unpacked.path().join("lone"), &folder.path().join("data"));
        disk.lock().unwrap().calls = 0;
        (folder, disk)
    }

    fn check(&self, image: &Image, case: &str) {
        let folder = scratch();
        image.write_to(folder.path());
        assert!(contents(folder.path()) == self.contents, "{case}");
    }
}

#[test]
fn a_power_cut_at_any_call_of_a_migration_loses_nothing() {
    let released = Released::new();
    let (folder, disk) = released.on_a_disk();
    let (sender, images) = std::sync::mpsc::channel();
    let mut random = StdRng::seed_from_u64(74);
    disk.lock().unwrap().watcher = Some(Box::new(move |model| {
        for luck in [0.0, 0.5] {
            sender
                .send((model.after_power_cut(luck, &mut random), format!("call {}, luck {luck}", model.calls)))
                .unwrap();
        }
    }));
    open(folder.path()).unwrap();
    let images: Vec<_> = images.try_iter().collect();
    assert!(images.len() > 30, "the model sees the calls");
    images.iter().for_each(|(image, case)| released.check(image, case));
}

#[test]
fn a_full_disk_or_a_failure_at_any_call_of_a_migration_loses_nothing() {
    let released = Released::new();
    for fault in [Fault::Full, Fault::Broken] {
        let run = |call: &usize| {
            let (folder, disk) = released.on_a_disk();
            disk.lock().unwrap().fault = Some((fault, *call));
            let outcome = open(folder.path()).map(drop);
            assert!(matches!(outcome, Ok(()) | Err(Error::Io { .. })), "{fault:?} at call {call}: {outcome:?}");
            let is_reached = disk.lock().unwrap().calls > *call;
            disk.lock().unwrap().fault = None;
            open(folder.path()).unwrap();
            let image = disk.lock().unwrap().after_power_cut(0.0, &mut StdRng::seed_from_u64(75));
            released.check(&image, &format!("{fault:?} at call {call}"));
            is_reached
        };
        assert!((0..).take_while(run).count() > 10, "the model sees the calls");
    }
}
