//! A model of a disk under some folder. This program's own `write`, `fsync` and so on take the place of the C
//! library's, so the storage code runs unchanged, while the model knows what is durable and can make a call fail.

#![expect(unsafe_code, reason = "it stands in for the C library")]

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, OsString, c_char, c_int, c_long, c_void};
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock, Weak};

use rand::prelude::*;

const SECTOR: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// From one call on, every write fails after half of its bytes.
    Full,
    /// One call fails. As on Linux, what a failed fsync has not written can still be read, and is never written.
    Broken,
}

/// The sectors that are not all zeros.
#[derive(Clone, Default)]
struct Content {
    length: usize,
    sectors: BTreeMap<usize, Vec<u8>>,
}

#[derive(Default)]
struct File {
    cached: Content,
    durable: Content,
    dirty: Vec<usize>,
}

/// By name, a file's position in the model, or `None` for a folder.
type Listing = BTreeMap<OsString, Option<usize>>;

/// What a power cut leaves.
pub struct Image(Vec<(PathBuf, Option<Content>)>);

impl Image {
    pub fn write_to(&self, root: &Path) {
        for (path, content) in &self.0 {
            let Some(content) = content else {
                fs::create_dir(root.join(path)).unwrap();
                continue;
            };
            let file = fs::File::create(root.join(path)).unwrap();
            content.sectors.iter().for_each(|(at, bytes)| file.write_all_at(bytes, (at * SECTOR) as u64).unwrap());
            file.set_len(content.length as u64).unwrap();
        }
    }
}

type Watcher = Box<dyn FnMut(&Model) + Send>;

#[derive(Default)]
pub struct Model {
    root: PathBuf,
    files: Vec<File>,
    inodes: HashMap<u64, usize>,
    listings: HashMap<PathBuf, Listing>,
    pub calls: usize,
    /// A fault, and the number of its call.
    pub fault: Option<(Fault, usize)>,
    /// Is called before each call.
    pub watcher: Option<Watcher>,
}

impl Model {
    fn listing(&self, folder: &Path) -> Listing {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let known = |entry: fs::DirEntry| {
            let about = entry.metadata().ok()?;
            let file = self.inodes.get(&about.ino()).filter(|_| about.len() > 0);
            Some((entry.file_name(), if about.is_dir() { None } else { Some(*file?) }))
        };
        entries.filter_map(known).collect()
    }

    /// Each sector, length and name that has not been synced gets through with some probability.
    pub fn after_power_cut(&self, luck: f64, random: &mut StdRng) -> Image {
        let mut found = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            let path = self.root.join(&folder);
            let mut names = self.listings.get(&path).cloned().unwrap_or_default();
            let present = self.listing(&path);
            names.retain(|name, _| present.contains_key(name) || !random.random_bool(luck));
            names.extend(present.into_iter().filter(|_| random.random_bool(luck)));
            for (name, file) in names {
                folders.extend(file.is_none().then(|| folder.join(&name)));
                let content = file.map(|file| {
                    let File { cached, durable, dirty } = &self.files[file];
                    let length = if random.random_bool(luck) { cached.length } else { durable.length };
                    let mut content = Content { length, ..durable.clone() };
                    let lucky = dirty.iter().filter(|_| random.random_bool(luck));
                    content.sectors.extend(lucky.map(|at| (*at, cached.sectors[at].clone())));
                    content
                });
                found.push((folder.join(name), content));
            }
        }
        Image(found)
    }

    /// Counts a call, and gives the error that it is to have.
    fn begin(&mut self, takes_space: bool) -> Option<c_int> {
        if let Some(mut watcher) = self.watcher.take() {
            watcher(self);
            self.watcher = Some(watcher);
        }
        self.calls += 1;
        match self.fault? {
            (Fault::Full, first) => (takes_space && self.calls > first).then_some(libc::ENOSPC),
            (Fault::Broken, only) => (self.calls == only + 1).then_some(libc::EIO),
        }
    }

    fn write(&mut self, about: &fs::Metadata, start: usize, bytes: &[u8]) {
        if about.len() == 0 {
            self.inodes.insert(about.ino(), self.files.len());
            self.files.push(File::default());
        }
        let File { cached, dirty, .. } = &mut self.files[self.inodes[&about.ino()]];
        let end = start + bytes.len();
        if start < cached.length || !is_padding(bytes) {
            for at in start / SECTOR..end.div_ceil(SECTOR) {
                let (from, to) = (start.max(at * SECTOR), end.min((at + 1) * SECTOR));
                let sector = cached.sectors.entry(at).or_insert_with(|| vec![0; SECTOR]);
                sector[from - at * SECTOR..to - at * SECTOR].copy_from_slice(&bytes[from - start..to - start]);
                dirty.push(at);
            }
        }
        cached.length = cached.length.max(end);
    }
}

/// A new log is filled with thousands of these. Only its first counts as a call.
fn is_padding(bytes: &[u8]) -> bool {
    bytes == [0; 4096]
}

static DISKS: RwLock<Vec<(PathBuf, Weak<Mutex<Model>>)>> = RwLock::new(Vec::new());

/// Models an empty folder for as long as the result lives.
pub fn watch(root: &Path) -> Arc<Mutex<Model>> {
    let model = Arc::new(Mutex::new(Model { root: root.to_owned(), ..Model::default() }));
    let mut disks = DISKS.write().unwrap();
    disks.retain(|(_, model)| model.strong_count() > 0);
    disks.push((root.to_owned(), Arc::downgrade(&model)));
    model
}

fn model_of(path: &Path) -> Option<Arc<Mutex<Model>>> {
    DISKS.read().unwrap().iter().find(|(root, _)| path.starts_with(root))?.1.upgrade()
}

fn open_file(descriptor: c_int) -> Option<(Arc<Mutex<Model>>, PathBuf, fs::Metadata)> {
    let link = format!("/proc/self/fd/{descriptor}");
    let path = fs::read_link(&link).ok()?;
    Some((model_of(&path)?, path, fs::metadata(link).ok()?))
}

fn fail(error: c_int) -> c_long {
    unsafe { *libc::__errno_location() = error };
    -1
}

/// `call` writes so many of the bytes. Without a start they go to the file's end.
fn modelled_write(descriptor: c_int, bytes: &[u8], start: Option<usize>, call: impl Fn(usize) -> c_long) -> isize {
    let Some((model, _, about)) = open_file(descriptor) else { return call(bytes.len()) as isize };
    let mut model = model.lock().unwrap();
    let error = (about.len() == 0 || !is_padding(bytes)).then(|| model.begin(true)).flatten();
    let written = call(if error.is_some() { bytes.len() / 2 } else { bytes.len() });
    model.write(&about, start.unwrap_or(about.len() as usize), &bytes[..written as usize]);
    error.map_or(written, fail) as isize
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(descriptor: c_int, bytes: *const c_void, count: usize) -> isize {
    let call = |count: usize| unsafe { libc::syscall(libc::SYS_write, descriptor, bytes, count) };
    modelled_write(descriptor, unsafe { std::slice::from_raw_parts(bytes.cast(), count) }, None, call)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwrite64(descriptor: c_int, bytes: *const c_void, count: usize, start: i64) -> isize {
    let call = |count: usize| unsafe { libc::syscall(libc::SYS_pwrite64, descriptor, bytes, count, start) };
    modelled_write(descriptor, unsafe { std::slice::from_raw_parts(bytes.cast(), count) }, Some(start as usize), call)
}

/// The real disk is never synced.
#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    let Some((model, path, about)) = open_file(descriptor) else { return 0 };
    let model = &mut *model.lock().unwrap();
    let error = model.begin(false);
    if let Some(file) = model.inodes.get(&about.ino()).filter(|_| about.is_file()) {
        let File { cached, durable, dirty } = &mut model.files[*file];
        let written = std::mem::take(dirty).into_iter().filter(|_| error.is_none());
        durable.sectors.extend(written.map(|at| (at, cached.sectors[&at].clone())));
        durable.length = cached.length;
    } else if error.is_none() {
        model.listings.insert(path.clone(), model.listing(&path));
    }
    error.map_or(0, fail) as c_int
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    fsync(descriptor)
}

unsafe fn modelled_naming(path: *const c_char, call: impl Fn() -> c_int) -> c_int {
    let Some(model) = model_of(Path::new(unsafe { CStr::from_ptr(path) }.to_str().unwrap())) else { return call() };
    let mut model = model.lock().unwrap();
    model.begin(false).map_or_else(call, |error| fail(error) as c_int)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rename(from: *const c_char, to: *const c_char) -> c_int {
    unsafe { modelled_naming(from, || libc::renameat(libc::AT_FDCWD, from, libc::AT_FDCWD, to)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unlink(path: *const c_char) -> c_int {
    unsafe { modelled_naming(path, || libc::unlinkat(libc::AT_FDCWD, path, 0)) }
}
