//! All that belay promises to keep of a directory, read without belay's help.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) type Inventory = BTreeMap<PathBuf, String>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Times {
    With,
    Without,
}

pub(crate) fn inventory(root: &Path, times: Times) -> Inventory {
    let (mut found, mut first_names) = (Inventory::new(), HashMap::new());
    let mut pending = vec![PathBuf::new()];
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        let metadata = path.symlink_metadata().unwrap();
        let body = if metadata.is_dir() {
            let mut children: Vec<PathBuf> =
                fs::read_dir(&path).unwrap().map(|entry| name.join(entry.unwrap().file_name())).collect();
            children.sort();
            pending.extend(children);
            String::new()
        } else if metadata.is_file() {
            let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(fs::read(&path).unwrap());
            let is_sparse = metadata.blocks() * 512 < metadata.len() / 2;
            format!(
                "{digest:x} sparse={is_sparse} same as {:?}",
                first_names.entry(metadata.ino()).or_insert(name.clone())
            )
        } else {
            format!("{:?}", path.read_link().ok())
        };
        let mut value = [0; 64];
        let note =
            rustix::fs::lgetxattr(&path, "user.note", &mut value).ok().map(|length| value[..length].to_vec());
        let time = (times == Times::With).then(|| metadata.modified().unwrap());
        found.insert(
            name,
            format!("{:o} {}:{} {body} {note:?} {time:?}", metadata.mode(), metadata.uid(), metadata.gid()),
        );
    }
    found
}
