//! The host's mounts and Unix sockets, from `/proc`.

use std::path::{Path, PathBuf};

use bstr::ByteSlice;

use crate::path::host_path;

pub struct MountTable(Vec<Mounted>);

struct Mounted {
    device: Vec<u8>,
    /// The directory of the filesystem that is mounted.
    root: PathBuf,
    point: PathBuf,
}

impl MountTable {
    pub fn read() -> std::io::Result<Self> {
        std::fs::read(super::MOUNT_TABLE).map(|table| Self::parse(&table))
    }

    fn parse(table: &[u8]) -> Self {
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let path = |field: &[u8]| {
            host_path(&escapes.iter().fold(field.to_vec(), |text, (from, to)| text.replace(from, to)))
                .to_owned()
        };
        let mounted = |line: &[u8]| {
            let mut fields = line.split_str(" ").skip(2);
            Some(Mounted {
                device: fields.next()?.to_vec(),
                root: path(fields.next()?),
                point: path(fields.next()?),
            })
        };
        Self(table.lines().filter_map(mounted).collect())
    }

    pub fn has_mount_below(&self, directory: &Path) -> bool {
        self.0.iter().any(|own| own.point != directory && own.point.starts_with(directory))
    }

    /// The paths at which other mounts show `path`, or a part of it.
    pub fn aliases(&self, path: &Path) -> Vec<PathBuf> {
        let holders = self.0.iter().filter_map(|own| Some((own, path.strip_prefix(&own.point).ok()?)));
        let Some((holder, below)) = holders.max_by_key(|(own, _)| own.point.as_os_str().len()) else {
            return Vec::new();
        };
        let within = holder.root.join(below);
        let alias = |other: &Mounted| match within.strip_prefix(&other.root) {
            Ok(rest) => Some(other.point.join(rest).components().collect()),
            Err(_) => other.root.starts_with(&within).then(|| other.point.clone()),
        };
        self.0
            .iter()
            .filter(|other| other.device == holder.device && other.point != holder.point)
            .filter_map(alias)
            .collect()
    }
}

/// The absolute paths that Unix sockets are bound to.
pub fn socket_paths() -> Vec<PathBuf> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    table.lines().filter_map(|line| Some(host_path(&line[line.find(" /")? + 1..]).to_owned())).collect()
}

#[test]
fn a_bind_mount_is_another_way_to_the_same_files() {
    let table = MountTable::parse(
        b"1 0 8:1 / / rw - ext4 a rw\n2 1 8:2 /@home /home rw - btrfs b rw\n3 1 8:2 / /mnt/all\\040of rw - btrfs b rw\n\
          4 1 8:2 /@home/u/.ssh/keys /srv/keys rw - btrfs b rw\n5 1 8:2 /@home/v /srv/v rw - btrfs b rw\n",
    );
    assert_eq!(
        table.aliases("/home/u/.ssh".as_ref()),
        ["/mnt/all of/@home/u/.ssh", "/srv/keys"].map(Path::new)
    );
    assert!(table.aliases("/etc/a".as_ref()).is_empty());
    assert!(table.has_mount_below("/mnt".as_ref()) && !table.has_mount_below("/home".as_ref()));
}
