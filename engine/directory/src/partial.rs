//! Tells an interrupted copy of a snapshot from a directory that holds someone's work.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use belay_base::path::path_bytes;
use belay_store::{Content, Hash, Store};
use belay_tree::snapshot::{Body, Entry, Snapshot};

/// Whether everything at `path` is also in the snapshot. A file on disk may be only the start of the saved file.
pub fn is_partial_copy(store: &Store, path: &Path, snapshot: Hash) -> io::Result<bool> {
    is_part_of(store, path, &store.get_value::<Snapshot>(snapshot)?.root)
}

fn is_part_of(store: &Store, path: &Path, saved: &Entry) -> io::Result<bool> {
    let found = path.symlink_metadata()?;
    match &saved.body {
        Body::Dir { .. } if found.is_dir() => {
            let children = saved.children(store)?;
            fs::read_dir(path)?.try_fold(true, |all, entry| {
                let entry = entry?;
                let name = entry.file_name();
                match children.binary_search_by(|child| child.name.as_slice().cmp(name.as_encoded_bytes())) {
                    Ok(index) if all => is_part_of(store, &entry.path(), &children[index]),
                    _ => Ok(false),
                }
            })
        }
        &Body::File { content, size, .. } if found.is_file() && found.len() <= size => {
            begins(store, &File::open(path)?, content, size)
        }
        Body::Symlink(target) if found.is_symlink() => Ok(*target == path_bytes(&path.read_link()?)),
        Body::Whiteout => Ok(found.file_type().is_char_device()),
        Body::Fifo => Ok(found.file_type().is_fifo()),
        _ => Ok(false),
    }
}

fn begins(store: &Store, file: &File, content: Content, size: u64) -> io::Result<bool> {
    let mut bytes = Vec::new();
    for chunk in content.chunks(store, size)? {
        let chunk = chunk?;
        bytes.clear();
        file.take(chunk.len() as u64).read_to_end(&mut bytes)?;
        if bytes != chunk {
            return Ok(chunk.starts_with(&bytes));
        }
    }
    Ok(true)
}
