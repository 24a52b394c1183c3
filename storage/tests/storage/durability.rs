//! What recovery makes of torn and damaged files.

use std::fs;
use std::path::{Path, PathBuf};

use rand::prelude::*;
use stardb_storage::Error;
use tempfile::TempDir;

use crate::fixture::*;

/// A database with a commit of each size, and how far its log was written after each.
fn filled(sizes: &[usize]) -> (TempDir, Vec<usize>) {
    let mut random = StdRng::seed_from_u64(30);
    let folder = tempfile::tempdir().unwrap();
    let database = open(Some(folder.path())).unwrap();
    create_stream(&database);
    let mut ends = Vec::new();
    for size in sizes {
        commit(appending(&database, &rows(&mut random, all_ids(&database).len(), *size)));
        ends.push(
            fs::read(&files(folder.path(), "log")[0]).unwrap()[..1 << 16].iter().rposition(|byte| *byte != 0).unwrap(),
        );
    }
    (folder, ends)
}

fn files(root: &Path, folder: &str) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(root.join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn change(path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_torn_last_commit_is_dropped_whole() {
    let (folder, ends) = filled(&[3, 4, 5]);
    change(&files(folder.path(), "log")[0], |bytes| bytes[ends[2] - 60..].fill(0));
    // This commit was acknowledged. One that is torn has not been noted as durable.
    assert!(matches!(open(Some(folder.path())), Err(Error::Damaged { .. })));
    fs::remove_file(folder.path().join("log.end")).unwrap();
    let database = open(Some(folder.path())).unwrap();
    assert_eq!(all_ids(&database).len(), 7);
    commit(appending(&database, &rows(&mut StdRng::seed_from_u64(31), 7, 2)));
    drop(database);
    assert_eq!(all_ids(&open(Some(folder.path())).unwrap()), (0..9).collect::<Vec<_>>());
}

#[test]
fn damage_is_reported_with_the_file() {
    let (folder, ends) = filled(&[3, 5000, 5]);
    let log = files(folder.path(), "log").remove(0);
    let segment = files(folder.path(), "segments").remove(0);
    let end = fs::metadata(&segment).unwrap().len() as usize;
    for (path, position) in [(&log, ends[0] - 20), (&segment, 9000), (&segment, end - 30), (&segment, end - 5)] {
        change(path, |bytes| bytes[position] ^= 1);
        // A segment's rows are verified when they are read.
        let read = open(Some(folder.path()))
            .and_then(|database| stream(&database).segments().try_for_each(|segment| segment.encode().map(drop)));
        assert!(matches!(read, Err(Error::Damaged { path: named, .. }) if named == *path));
        change(path, |bytes| bytes[position] ^= 1);
    }
    assert_eq!(all_ids(&open(Some(folder.path())).unwrap()).len(), 5008);
    fs::remove_file(&files(folder.path(), "log")[0]).unwrap();
    assert!(matches!(open(Some(folder.path())), Err(Error::Damaged { .. })));
}

#[test]
fn a_newer_format_and_a_second_server_are_refused() {
    let (folder, _) = filled(&[1]);
    let database = open(Some(folder.path())).unwrap();
    assert!(matches!(open(Some(folder.path())), Err(Error::Locked(_))));
    drop(database);
    change(&folder.path().join("format"), |bytes| bytes[4] = 99);
    assert!(matches!(open(Some(folder.path())), Err(Error::UnknownFormat { found: 99, .. })));
}

#[test]
fn files_go_when_nothing_needs_them() {
    let (folder, _) = filled(&[5000]);
    let mut database = open(Some(folder.path())).unwrap();
    // The state that continuous queries would resume from needs the files too.
    drop(database.follow());
    let mut abandoned = appending(&database, &rows(&mut StdRng::seed_from_u64(32), 0, 5000));
    abandoned.snapshot().unwrap();
    assert_eq!(files(folder.path(), "segments").len(), 2);
    drop(abandoned);
    assert_eq!(files(folder.path(), "segments").len(), 1);

    let mut transaction = database.begin();
    transaction
        .change(stardb_storage::Change::Truncate { name: "s".into(), id: stream(&database).definition.id })
        .unwrap();
    commit(transaction);
    database.checkpoint().unwrap();
    assert_eq!((files(folder.path(), "segments").len(), files(folder.path(), "log").len()), (0, 1));
    drop(database);
    assert!(all_ids(&open(Some(folder.path())).unwrap()).is_empty());
}
