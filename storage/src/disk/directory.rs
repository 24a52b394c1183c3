//! Names, writes and removes the files of a data directory, which it holds locked.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::Log;
use super::log;
use super::record::FileState;
use super::record::{Record, ReplicaState, encode_steps};
use crate::error::AtPath;
use crate::segment::{SegmentCache, SegmentFile};
use crate::{CommitNumber, Error, Micros, Result, Segment, Snapshot, file};
use parking_lot::Mutex;
use std::sync::Weak;
use std::sync::atomic::Ordering;

pub(super) const SEGMENT_EXTENSION: &str = "segment";
/// The mode bits for the group and for others, and the sticky bit, which marks a shared folder such as `/tmp`.
const OTHERS: u32 = 0o077;
const STICKY: u32 = 0o1000;

pub(crate) struct Directory {
    root: PathBuf,
    /// Has only the version, and is read before anything else.
    format: PathBuf,
    pub(super) log: PathBuf,
    pub(super) segments: PathBuf,
    pub(super) checkpoint: PathBuf,
    pub(super) messages: PathBuf,
    pub(super) staged: PathBuf,
    /// Has the settled time while the clock is in doubt.
    clock: PathBuf,
    /// The snapshot of the views.
    pub views: PathBuf,
    /// The snapshot of the continuous queries' synopses.
    pub synopses: PathBuf,
    /// The temporary files of queries.
    pub spill: PathBuf,
    open_files: Mutex<Vec<Weak<SegmentFile>>>,
    _lock: File,
}

impl Directory {
    /// Opens a directory of this format, or starts a new one.
    pub fn open(root: PathBuf) -> Result<Self> {
        let directory = Self::lock(root)?;
        if directory.format.try_exists().at(&directory.format)? {
            file::read(&directory.format)?;
            directory.make_private()?;
            // An earlier release must refuse the directory from now on.
            if !fs::read(&directory.format).at(&directory.format)?.starts_with(&file::header()) {
                directory.mark_complete()?;
            }
        } else if directory.segments.try_exists().at(&directory.segments)? {
            return Err(Error::damaged(&directory.format, "it is missing, as after a restore that did not finish"));
        } else {
            directory.make_private()?;
            directory.mark_complete()?;
        }
        directory.make_folders().map(|()| directory)
    }

    /// Starts a new directory, which cannot be opened until it is [marked as complete](Self::mark_complete).
    pub(super) fn unfinished(root: PathBuf) -> Result<Self> {
        let directory = Self::lock(root)?;
        for path in [&directory.format, &directory.segments] {
            if path.try_exists().at(path)? {
                return Err(Error::Occupied(directory.root));
            }
        }
        directory.make_private()?;
        directory.make_folders().map(|()| directory)
    }

    pub(super) fn mark_complete(&self) -> Result<()> {
        file::replace(&self.format, &[])
    }

    fn lock(root: PathBuf) -> Result<Self> {
        let root = std::path::absolute(&root).at(&root)?;
        let created = root.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(&root).at(&root)?;
        // An earlier start may have created the root and crashed before syncing its parent.
        let unsynced = created.max(usize::from(!root.join("format").exists()));
        let parents = root.ancestors().skip(1).take(unsynced);
        parents.filter(|parent| parent.read_dir().is_ok()).try_for_each(file::sync_folder)?;
        let lock = File::create(root.join("lock")).at(&root)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self {
                format: root.join("format"),
                log: root.join("log"),
                segments: root.join("segments"),
                checkpoint: root.join("checkpoint"),
                messages: root.join("messages"),
                staged: root.join("staged"),
                clock: root.join("clock"),
                views: root.join("views"),
                synopses: root.join("synopses"),
                spill: root.join("spill"),
                open_files: Mutex::default(),
                root,
                _lock: lock,
            }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(root)),
            Err(TryLockError::Error(error)) => Err(error).at(&root),
        }
    }

    /// Closes the directory to other accounts, since it has all rows and the users' credentials.
    fn make_private(&self) -> Result<()> {
        let mode = fs::metadata(&self.root).at(&self.root)?.permissions().mode();
        let close = || fs::set_permissions(&self.root, Permissions::from_mode(mode & !OTHERS)).is_ok();
        if mode & OTHERS == 0 || mode & STICKY == 0 && close() {
            Ok(())
        } else {
            Err(Error::Exposed(self.root.clone()))
        }
    }

    pub fn write_settled_time(&self, time: Micros) -> Result<()> {
        file::replace(&self.clock, &time.to_le_bytes())
    }

    pub fn remove_settled_time(&self) -> Result<()> {
        fs::remove_file(&self.clock).at(&self.clock)
    }

    /// A file that cannot be read gives 1970, with which nothing is freed for an hour.
    pub fn read_settled_time(&self) -> Option<Micros> {
        let read = || Some(Micros::from_le_bytes(file::read(&self.clock).ok()?.try_into().ok()?));
        self.clock.exists().then(|| read().unwrap_or(0))
    }

    /// Also makes durable what an earlier process has renamed, since that is about to be relied on.
    fn make_folders(&self) -> Result<()> {
        file::sync_folder(&self.root)?;
        for folder in [&self.segments, &self.log, &self.messages] {
            fs::create_dir_all(folder).at(folder)?;
        }
        file::sync_folder(&self.root)
    }

    fn segment_path(&self, id: u64) -> PathBuf {
        self.segments.join(format!("{id:012}.{SEGMENT_EXTENSION}"))
    }

    /// Writes a segment's file, which is durable on return.
    pub fn write_segment(&self, segment: &Arc<Segment>, id: u64) -> Result<Arc<SegmentFile>> {
        let file = SegmentFile::write(id, self.segment_path(id), segment)?;
        file::sync_folder(&self.segments).map(|()| self.register(file))
    }

    /// A member takes a file that it cannot open for a damaged one, since other nodes may have its rows.
    pub(super) fn open_segment(
        &self,
        id: u64,
        state: Option<&FileState>,
        is_member: bool,
        cache: &Arc<SegmentCache>,
    ) -> Result<Arc<Segment>> {
        let path = self.segment_path(id);
        let state = state.filter(|_| is_member);
        let (meta, file, is_damaged) = match (SegmentFile::open(id, path.clone()), state) {
            (Ok((meta, file)), _) => (meta, file, state.is_some_and(|state| state.is_damaged)),
            (Err(error), Some(state)) => {
                tracing::error!(%error, "a segment is damaged");
                (state.meta.clone().into_owned(), SegmentFile::unreadable(id, path), true)
            }
            (Err(error), None) => return Err(error),
        };
        file.is_published.store(true, Ordering::Relaxed);
        let segment = Segment::on_disk(meta, self.register(file), cache);
        if is_damaged {
            segment.set_damaged();
        }
        Ok(segment)
    }

    fn register(&self, file: SegmentFile) -> Arc<SegmentFile> {
        let file = Arc::new(file);
        let mut files = self.open_files.lock();
        if files.len() == files.capacity() {
            files.retain(|file| file.strong_count() > 0);
        }
        files.push(Arc::downgrade(&file));
        file
    }

    /// The segment files that anything still has.
    pub fn segment_files(&self) -> Vec<Arc<SegmentFile>> {
        self.open_files.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Removes some files at once, though queries may still read them.
    pub fn unlink(&self, files: &[Arc<SegmentFile>]) -> Result<()> {
        files.iter().try_for_each(|file| file.unlink())?;
        file::sync_folder(&self.segments)
    }

    /// Starts the log's next file.
    pub fn start_log(&self, first: CommitNumber) -> Result<Log> {
        Log::start(&self.log, first)
    }

    /// Removes what a crash has left of files that were being written, and of queries' temporary files.
    pub(super) fn remove_leftovers(&self) -> Result<()> {
        for id in file::numbered(&self.segments, "new")? {
            let path = self.segment_path(id).with_extension("new");
            fs::remove_file(&path).at(&path)?;
        }
        for folder in [self.spill.clone(), self.views.with_extension("new"), self.synopses.with_extension("new")] {
            if folder.try_exists().at(&folder)? {
                fs::remove_dir_all(&folder).at(&folder)?;
            }
        }
        Ok(())
    }

    pub(super) fn remove_segment(&self, id: u64) -> Result<()> {
        let path = self.segment_path(id);
        fs::remove_file(&path).at(&path)
    }

    /// Replaces the checkpoint, durably and atomically.
    pub fn write_checkpoint(&self, snapshot: &Snapshot, next_id: u64, replica: Option<ReplicaState>) -> Result<()> {
        let record = Record {
            commit: snapshot.commit,
            time: snapshot.time,
            next_id,
            steps: &encode_steps(&snapshot.as_steps())?,
        };
        file::replace(&self.checkpoint, &bincode::serialize(&(record, replica))?)
    }

    /// Removes the log files that hold nothing after a checkpointed commit.
    pub fn trim_log(&self, commit: CommitNumber) -> Result<()> {
        log::trim(&self.log, commit.0 + 1)
    }
}
