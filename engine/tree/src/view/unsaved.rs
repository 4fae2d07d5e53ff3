//! A view's data that is not in the store: what a scan of the live folder found, and what the undo planner created.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use belay_base::error::{Context, Result};
use belay_base::path::TreePath;
use belay_base::progress::Silent;
use belay_store::{Content, Hash, Sink, decode, encode};
use parking_lot::Mutex;

use super::FolderView;
use crate::files::Chunks;
use crate::handles;
use crate::snapshot::{Body, Entry};

#[derive(Default)]
pub struct Unsaved {
    nodes: Mutex<HashMap<Hash, Vec<u8>>>,
    /// The directory that the paths of [`Source::Live`] are relative to.
    pub root: Option<OwnedFd>,
    pub files: Mutex<HashMap<Content, Source>>,
}

/// Where to read a file that is not in the store.
#[derive(Clone)]
pub enum Source {
    Live(TreePath),
    /// A live file below another directory than the view's own.
    Below(Arc<OwnedFd>, TreePath),
    /// A copy of a database, taken while nothing changed it, or the result of merging a database.
    Copy(Arc<File>),
    Bytes(Arc<[u8]>),
}

impl Sink for Unsaved {
    fn put(&self, bytes: &[u8]) -> Result<Hash> {
        Ok(Hash::of(bytes))
    }

    fn put_node(&self, bytes: &[u8]) -> Result<Hash> {
        let hash = Hash::of(bytes);
        self.nodes.lock().insert(hash, bytes.to_vec());
        Ok(hash)
    }

    fn put_page(&self, bytes: &[u8]) -> Result<Hash> {
        self.put(bytes)
    }
}

impl Unsaved {
    pub fn below(root: OwnedFd) -> Self {
        Self { root: Some(root), ..Self::default() }
    }

    /// Returns an unsaved directory listing. `None` means that the listing must be read from the store.
    pub fn listing(&self, hash: Hash) -> Option<Result<Vec<Entry>>> {
        self.nodes.lock().get(&hash).map(|bytes| decode(bytes))
    }

    /// Returns the bytes of an unsaved file. `None` means that the file must be read from the store.
    pub fn chunks(&self, content: Content, size: u64) -> Result<Option<Chunks<'static>>> {
        let source = self.files.lock().get(&content).cloned();
        let live = |root: &OwnedFd, path: TreePath| {
            handles::open_below(root, &path.parent().unwrap_or_default())
                .and_then(|parent| handles::open_file(parent, path.name()))
                .map(|file| Some(read_chunks(Arc::new(file), size)))
                .doing(format_args!("read {path}"))
        };
        match (source, &self.root) {
            (Some(Source::Bytes(bytes)), _) => Ok(Some(Box::new(std::iter::once(Ok(bytes.to_vec()))))),
            (Some(Source::Copy(file)), _) => Ok(Some(read_chunks(file, size))),
            (Some(Source::Live(path)), Some(root)) => live(root, path),
            (Some(Source::Below(root, path)), _) => live(&root, path),
            _ => Ok(None),
        }
    }
}

fn read_chunks(file: Arc<File>, size: u64) -> Chunks<'static> {
    let mut offset = 0;
    Box::new(std::iter::from_fn(move || {
        let mut chunk = vec![0; (size - offset).min(256 << 10) as usize];
        let read = file.read_at(&mut chunk, offset).doing("read a file").map(|length| {
            offset += length as u64;
            chunk.truncate(length);
            chunk
        });
        Some(read).filter(|read| !read.as_ref().is_ok_and(Vec::is_empty))
    }))
}

impl FolderView {
    pub fn make_directory(&self, entries: &[Entry]) -> Result<Body> {
        Body::directory(entries, &*self.unsaved)
    }

    pub fn make_file(&self, bytes: Vec<u8>) -> Result<Body> {
        self.add_file(&self.as_file(&bytes)?, Source::Bytes(bytes.into()))
    }

    /// Adds `file` to the view's unsaved data. Nothing may write to `file` afterwards.
    pub fn adopt_file(&self, file: File) -> Result<Body> {
        let file = Arc::new(file);
        self.add_file(&file, Source::Copy(Arc::clone(&file)))
    }

    pub fn note_read_files(&self, files: Vec<(Content, Source)>) {
        self.unsaved.files.lock().extend(files);
    }

    /// Writes the snapshot, and the directories and files created for it, to `sink`. Returns the snapshot's hash. The
    /// snapshot must not contain a [`Source::Live`] file, because those files are not written.
    pub fn save(&self, sink: &dyn Sink) -> Result<Hash> {
        self.save_made(&self.snapshot.root.body, sink)?;
        sink.put_node(&encode(&self.snapshot))
    }

    fn save_made(&self, body: &Body, sink: &dyn Sink) -> Result<()> {
        match *body {
            Body::Dir { listing, .. } => {
                let Some(entries) = self.unsaved.listing(listing).transpose()? else { return Ok(()) };
                entries.iter().try_for_each(|entry| self.save_made(&entry.body, sink))?;
                sink.put_node(&encode(&entries)).map(drop)
            }
            Body::File { content, .. } => {
                let source = self.unsaved.files.lock().get(&content).cloned();
                match source {
                    Some(Source::Copy(file)) => cut(&file, sink).map(drop),
                    Some(Source::Bytes(bytes)) => cut(&self.as_file(&bytes)?, sink).map(drop),
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn add_file(&self, file: &File, source: Source) -> Result<Body> {
        let (content, size) = cut(file, &*self.unsaved)?;
        self.unsaved.files.lock().insert(content, source);
        Ok(Body::File { size, content, link: None })
    }

    fn as_file(&self, bytes: &[u8]) -> Result<File> {
        let mut file = self.store().scratch_file()?;
        file.write_all(bytes).doing("write a merged file").map(|()| file)
    }
}

/// Splits a file into chunks exactly as a scan does, so that both give the file the same [`Content`].
fn cut(file: &File, sink: &dyn Sink) -> Result<(Content, u64)> {
    file.metadata().and_then(|found| Content::save(file, &found, sink, &Silent)).doing("read a merged file")
}
