//! A fault at every write, sync, rename and removal of a workload, and flipped bits in each of its files.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod disk;
mod migration;
mod workload;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rand::prelude::*;
use rayon::prelude::*;
use stardb_storage::Error;
use tempfile::TempDir;

use crate::disk::{Fault, Image};
use crate::workload::{CHECKPOINT, DELETE_AND_VACUUM, Promises, check, live};

/// The sizes of the transactions in two lives of a server. A large one gets a file.
const LIVES: [&[i64]; 2] = [&[40, 7000], &[40, CHECKPOINT, DELETE_AND_VACUUM, 3]];

fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn check_image(image: &Image, promises: &Promises, case: &str) {
    let folder = scratch();
    image.write_to(folder.path());
    check(folder.path(), promises, case).unwrap_or_else(|error| panic!("{case}: {error}"));
}

#[test]
fn a_power_cut_at_any_call_loses_nothing_acknowledged() {
    let folder = scratch();
    let promises = Arc::<Mutex<Promises>>::default();
    let disk = disk::watch(folder.path());
    let (sender, images) = std::sync::mpsc::channel();
    let mut random = StdRng::seed_from_u64(70);
    let promised = promises.clone();
    disk.lock().unwrap().watcher = Some(Box::new(move |model| {
        for luck in [0.0, 0.5] {
            let case = format!("a power cut before call {}, with a luck of {luck}", model.calls);
            sender.send((model.after_power_cut(luck, &mut random), promised.lock().unwrap().clone(), case)).unwrap();
        }
    }));
    LIVES.iter().for_each(|sizes| live(folder.path(), sizes, &promises).unwrap());
    let images: Vec<_> = images.try_iter().collect();
    assert!(images.len() > 150, "the model sees the calls");
    images.par_iter().for_each(|(image, promises, case)| check_image(image, promises, case));
}

/// Each fault is followed by a restart on a disk that works, a commit, and a power cut.
fn at_every_call(fault: Fault) {
    let run = |call: usize| {
        let folder = scratch();
        let promises = Mutex::default();
        let disk = disk::watch(folder.path());
        disk.lock().unwrap().fault = Some((fault, call));
        let case = format!("{fault:?} at call {call}");
        let has_failed = || disk.lock().unwrap().calls > call;
        for sizes in LIVES.iter().take_while(|_| !has_failed()) {
            let outcome = live(folder.path(), sizes, &promises);
            assert!(
                matches!(outcome, Ok(()) | Err(Error::Io { .. } | Error::Stopped(_) | Error::InDoubt(_))),
                "{case}: {outcome:?}"
            );
        }
        let is_reached = has_failed();
        disk.lock().unwrap().fault = None;
        live(folder.path(), &[2], &promises).unwrap_or_else(|error| panic!("{case}: {error}"));
        let image = disk.lock().unwrap().after_power_cut(0.0, &mut StdRng::seed_from_u64(71));
        check_image(&image, &promises.into_inner().unwrap(), &case);
        is_reached
    };
    assert!((0..).take_while(|call| run(*call)).count() > 75, "the model sees the calls");
}

#[test]
fn a_full_disk_at_any_call_loses_nothing_acknowledged() {
    at_every_call(Fault::Full);
}

#[test]
fn a_failure_of_any_call_loses_nothing_acknowledged() {
    at_every_call(Fault::Broken);
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn a_flipped_bit_is_reported_with_its_file_or_changes_nothing() {
    let original = scratch();
    let promises = Mutex::default();
    let mut random = StdRng::seed_from_u64(72);
    let disk = disk::watch(original.path());
    LIVES.iter().for_each(|sizes| live(original.path(), sizes, &promises).unwrap());
    let image = disk.lock().unwrap().after_power_cut(1.0, &mut random);
    let promises = promises.into_inner().unwrap();
    let mut files = files_under(original.path());
    files.sort();
    for file in files.iter().filter(|file| !file.ends_with("lock")) {
        let bytes = fs::read(file).unwrap();
        let mut reported = 0;
        let used = 1 + bytes[..bytes.len().min(1 << 18)].iter().rposition(|byte| *byte != 0).unwrap();
        let chosen: Vec<_> = (0..8).map(|_| random.random_range(0..used)).collect();
        for position in chosen.into_iter().chain([0, 4, used - 1, used.saturating_sub(30)]) {
            let folder = scratch();
            image.write_to(folder.path());
            let path = folder.path().join(file.strip_prefix(original.path()).unwrap());
            let flipped = [bytes[position] ^ 1 << random.random_range(0..8)];
            fs::File::options().write(true).open(&path).unwrap().write_all_at(&flipped, position as u64).unwrap();
            let case = format!("a bit in byte {position} of {}", path.display());
            match check(folder.path(), &promises, &case) {
                Ok(()) => {}
                Err(Error::Damaged { path: named, .. } | Error::UnknownFormat { path: named, .. }) if named == path => {
                    reported += 1
                }
                Err(error) => panic!("{case}: {error}"),
            }
        }
        // The note of a log's end is only a witness, and one that is damaged is passed over.
        let is_witness = file.extension().is_some_and(|extension| extension == "end");
        assert!(if is_witness { reported == 0 } else { reported > 2 }, "{}", file.display());
    }
}

#[test]
fn a_lost_end_of_any_log_is_reported_with_its_file() {
    let original = scratch();
    let promises = Mutex::default();
    let disk = disk::watch(original.path());
    LIVES.iter().for_each(|sizes| live(original.path(), sizes, &promises).unwrap());
    let image = disk.lock().unwrap().after_power_cut(1.0, &mut StdRng::seed_from_u64(73));
    let promises = promises.into_inner().unwrap();
    let zero_last_page = |path: &Path| {
        let last = fs::read(path).unwrap()[..1 << 18].iter().rposition(|byte| *byte != 0).unwrap() as u64;
        // The file's header stays, since its loss would be noticed anyway.
        let start = (last - last % 4096).max(8);
        fs::File::options().write(true).open(path).unwrap().write_all_at(&[0; 4096], start).unwrap();
    };
    let remove = |path: &Path| fs::remove_file(path).unwrap();
    let remove_folder = |path: &Path| fs::remove_dir_all(path.parent().unwrap()).unwrap();
    for log in ["log", "messages", "raft"] {
        for damage in [zero_last_page, remove, remove_folder] {
            let folder = scratch();
            image.write_to(folder.path());
            let last = files_under(&folder.path().join("data").join(log)).into_iter().max().unwrap();
            damage(&last);
            let outcome = check(folder.path(), &promises, log);
            assert!(matches!(&outcome, Err(Error::Damaged { path, .. }) if *path == last), "{log}: {outcome:?}");
        }
    }
}
