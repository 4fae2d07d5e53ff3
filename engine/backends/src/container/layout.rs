//! Works out what is mounted where in a container, from its settings and the host as it is now.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use belay_base::path::{host_path, path_bytes, resolved};
use belay_base::sys::linux::mounts::{MountTable, socket_paths};
use belay_directory::found::Stamp;
use belay_history::sandbox::Backend;
use belay_tree::handles;
use belay_wire::container::{MARKER, Mount, Source};
use rustix::fs::{CWD, FileType, Mode, fchmod, mkdirat};
use serde_bytes::ByteBuf;

use super::mask::{Mask, MaskEntry};
use super::spec::ContainerSpec;
use super::stand_ins::StandIn;
use super::system_files::EMPTY_DIRECTORY;

pub(super) const MASK: &str = ".mask";
pub(super) const WORK: &str = ".work";

/// The directories that a container has in its layer, whatever the host has there.
const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];

/// The directories whose contents on the host no container sees.
const PRIVATE: [&str; 5] = ["/dev", "/proc", "/run", "/tmp", "/var/tmp"];

/// A socket that only tells the names of users and groups. Without it, a company's accounts would have no names.
const USER_NAMES: &str = "/var/lib/sss/pipes/nss";

/// The largest file that is copied into the mask. A larger one is mounted read-only.
const MAX_COPY: i64 = 8 << 20;

pub(super) struct Plan<'a> {
    pub(super) spec: &'a ContainerSpec,
    pub(super) mask: Mask,
    pub(super) directories: Vec<ByteBuf>,
    /// By mount point, so that each mount follows those above it.
    mounts: BTreeMap<PathBuf, Mount>,
    table: MountTable,
    hidden: BTreeSet<PathBuf>,
    /// The paths that the mask adds to the host's read-only files.
    additions: Vec<PathBuf>,
}

pub(super) fn bytes(path: &Path) -> ByteBuf {
    path_bytes(path).to_vec().into()
}

fn joined(root: &Path, absolute: &Path) -> PathBuf {
    root.components().chain(absolute.components().skip(1)).collect()
}

fn is_private(path: &Path) -> bool {
    PRIVATE.iter().any(|top| path.starts_with(top))
}

fn mode_of(path: &Path) -> u32 {
    path.metadata().map_or(0o755, |found| found.mode() & 0o7777)
}

impl<'a> Plan<'a> {
    /// Also creates the directories in the layer that are to be mounted.
    pub(super) fn new(spec: &'a ContainerSpec, hostname: &str) -> io::Result<Self> {
        let (table, mut hidden) = (MountTable::read()?, spec.hidden_paths());
        hidden.extend(Vec::from_iter(hidden.iter().flat_map(|path| table.aliases(path))));
        let additions = vec!["/etc/hosts".into(), "/etc/resolv.conf".into()];
        let mut plan = Self {
            spec,
            mask: Mask::default(),
            directories: Vec::new(),
            mounts: BTreeMap::new(),
            table,
            hidden,
            additions,
        };
        plan.additions.extend(spec.host.files_below(Path::new("/etc")).map(|(path, _)| path.into()));
        plan.add_system_files(hostname);
        for at in TEMPORARY.map(Path::new) {
            let own = plan.layer_directory(at, 0o1777)?;
            plan.mount(at, Source::Writable(own));
            plan.add_mount_point(at);
        }
        plan.add_shares();
        plan.add_home()?;
        plan.add_host(Path::new("/"));
        plan.hide_by_mounts();
        plan.pin_mount_points()?;
        Ok(plan)
    }

    pub(super) fn mounts(&self) -> Vec<Mount> {
        self.mounts.values().cloned().collect()
    }

    pub(super) fn mount(&mut self, at: &Path, source: Source) {
        self.mounts.insert(at.to_owned(), Mount { at: bytes(at), source, is_optional: false });
    }

    fn mount_if_possible(&mut self, at: &Path, source: Source) {
        self.mounts.insert(at.to_owned(), Mount { at: bytes(at), source, is_optional: true });
    }

    pub(super) fn in_mask(&self, at: &Path) -> ByteBuf {
        bytes(&joined(&self.spec.own_file(MASK), at))
    }

    /// Creates a directory in the layer if it is missing, and returns its host path.
    fn layer_directory(&self, at: &Path, mode: u32) -> io::Result<ByteBuf> {
        let root = self.spec.layer.root.path();
        let mut parent = handles::open_dir(CWD, path_bytes(root))?;
        for (depth, name) in at.iter().enumerate().skip(1) {
            let is_new = mkdirat(&parent, name, Mode::RWXU).is_ok();
            parent = handles::open_dir(parent, name.as_encoded_bytes())?;
            if is_new {
                fchmod(
                    &parent,
                    Mode::from_raw_mode(if depth + 1 == at.iter().count() { mode | 0o700 } else { 0o755 }),
                )?;
            }
        }
        Ok(bytes(&joined(root, at)))
    }

    /// Makes sure that there is a directory to mount on, as for an import whose project this host does not have.
    fn add_mount_point(&mut self, at: &Path) {
        let home = self.spec.home_path();
        if let Some(below) = at.strip_prefix(home).ok().filter(|_| at != home) {
            let real = host_path(&self.spec.host.real_home).join(below);
            if !real.exists() {
                self.add_in_home(&real, MaskEntry::Directory(0o755));
            }
        } else if !at.parent().is_some_and(is_private) && (!at.is_dir() || resolved(at) != at) {
            self.mask.add(at, MaskEntry::Directory(0o755));
            self.additions.push(at.to_owned());
        }
    }

    fn add_shares(&mut self) {
        for directory in self.spec.directories().into_iter().filter(|own| !own.is_layer()) {
            let at = host_path(directory.place.as_bytes());
            self.mount(at, Source::Writable(bytes(directory.spec.root.path())));
            self.add_mount_point(at);
        }
        for path in self.spec.host.read_only.iter().map(|path| host_path(path)) {
            self.mount_if_possible(&self.spec.inside(path), Source::ReadOnly(bytes(path)));
        }
    }

    /// Adds `entry` to the mask in place of `real`, a path in the real home. The directories above keep their modes.
    fn add_in_home(&mut self, real: &Path, entry: MaskEntry) {
        let home = host_path(&self.spec.host.real_home);
        for above in Vec::from_iter(real.ancestors().skip(1).take_while(|above| above.starts_with(home)))
            .into_iter()
            .rev()
        {
            let at = self.spec.inside(above);
            if self.mask.get(&at).is_none() {
                self.mask.add(at, MaskEntry::Directory(mode_of(above)));
            }
        }
        self.mask.add(self.spec.inside(real), entry);
    }

    fn add_home(&mut self) -> io::Result<()> {
        let (at, home) = (self.spec.home_path(), host_path(&self.spec.host.real_home));
        self.mask.add(at, MaskEntry::Directory(mode_of(home)));
        self.add_mount_point(at);
        let is_in_overlay = |plan: &Self, path: &Path| {
            path.starts_with(home)
                && plan.mount_holding(&plan.spec.inside(path)).is_none_or(|(point, _)| !point.starts_with(at))
        };
        for (path, text) in self.spec.filtered_files() {
            self.hidden.extend(self.table.aliases(&path));
            match is_in_overlay(self, &path) {
                true => self.add_in_home(&path, MaskEntry::File(text.into_bytes().into(), 0o600)),
                false => _ = self.hidden.insert(path),
            }
        }
        let hooks = self
            .spec
            .host
            .files_below(home)
            .map(|(path, text)| StandIn { path: path.to_owned(), text: Some(text.to_owned()) });
        for StandIn { path, text } in hooks.chain(self.spec.stand_ins()) {
            if is_in_overlay(self, &path) {
                self.add_in_home(
                    &path,
                    text.map_or(MaskEntry::Whiteout, |text| MaskEntry::File(text.into_bytes().into(), 0o600)),
                );
            }
        }
        for path in self.hidden.clone().iter().filter(|path| path.starts_with(home)) {
            // A directory in the mask would appear inside, so one that the real home lacks is hidden whole for now.
            let is_absent = |above: &&Path| {
                !matches!(self.mask.get(&self.spec.inside(above)), Some(MaskEntry::Directory(_)))
                    && !above.is_dir()
            };
            let top = path.ancestors().skip(1).take_while(is_absent).last().unwrap_or(path);
            if top == path || top.symlink_metadata().is_err() {
                self.add_in_home(top, MaskEntry::Whiteout);
            }
        }
        if at != home && !is_private(home) {
            self.hidden.insert(home.to_owned());
        }
        self.add_overlay(home)
    }

    /// Lays the layer over `real`, a directory of the real home. The kernel refuses that if something is mounted below
    /// it. The mask then gets copies of its files, and each directory in it gets an overlay of its own.
    fn add_overlay(&mut self, real: &Path) -> io::Result<()> {
        let (at, is_split) = (self.spec.inside(real), self.table.has_mount_below(real));
        let upper = Some([self.layer_directory(&at, mode_of(real))?, bytes(&self.spec.own_file(WORK))]);
        let lower = [self.in_mask(&at)].into_iter().chain((!is_split).then(|| bytes(real))).collect();
        let is_optional = at != self.spec.home_path();
        self.mounts.insert(
            at.clone(),
            Mount { at: bytes(&at), source: Source::Overlay { lower, upper }, is_optional },
        );
        let parts = if is_split { self.copy_into_mask(real, &at) } else { Vec::new() };
        for child in parts {
            // This fails for a directory that the layer has deleted, which is then rightly absent.
            let _ = self.add_overlay(&child);
        }
        Ok(())
    }

    /// Shows the host's directory `path` read-only, with the mask's additions.
    fn add_host(&mut self, path: &Path) {
        let is_root = path.parent().is_none();
        if !is_root && !self.additions.iter().any(|own| own.starts_with(path)) {
            self.mount_if_possible(path, Source::ReadOnly(bytes(path)));
        } else if path.starts_with("/etc") && !self.table.has_mount_below(path) {
            self.mount(path, Source::Overlay { lower: vec![self.in_mask(path), bytes(path)], upper: None });
        } else {
            if !is_root {
                self.mount(path, Source::ReadOnly(self.in_mask(path)));
            }
            self.copy_into_mask(path, path)
                .into_iter()
                .filter(|child| !is_private(child))
                .for_each(|child| self.add_host(&child));
        }
    }

    /// Gives the mask, at `at`, the entries of the directory `real`. Returns the directories that are still to be mounted.
    fn copy_into_mask(&mut self, real: &Path, at: &Path) -> Vec<PathBuf> {
        let mut directories = Vec::new();
        for name in real.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name()) {
            let (real, at) = (real.join(&name), at.join(&name));
            let is_replaced = self.mask.get(&at).is_some_and(|own| !matches!(own, MaskEntry::Directory(_)));
            let Some(stat) =
                rustix::fs::lstat(&real).ok().filter(|_| !is_replaced && !self.hidden.contains(&real))
            else {
                continue;
            };
            match handles::kind(&stat) {
                FileType::Directory => {
                    self.mask.add(&at, MaskEntry::Directory(stat.st_mode & 0o7777));
                    directories.extend((!self.mounts.contains_key(&at)).then_some(real));
                }
                FileType::Symlink => {
                    self.mask.add(&at, MaskEntry::Link(real.read_link().unwrap_or_default()))
                }
                FileType::RegularFile if stat.st_size <= MAX_COPY => {
                    self.mask.add(&at, MaskEntry::Copy(real, Stamp::of(&stat)))
                }
                FileType::RegularFile => {
                    self.mask.add_text(&at, "", 0o400);
                    self.mount_if_possible(&at, Source::ReadOnly(bytes(&real)));
                }
                _ => {}
            }
        }
        directories
    }

    /// The innermost mount above `at`.
    fn mount_holding(&self, at: &Path) -> Option<(&Path, &Source)> {
        at.ancestors()
            .skip(1)
            .find_map(|above| self.mounts.get_key_value(above))
            .map(|(point, mount)| (&**point, &mount.source))
    }

    /// Covers the hidden paths that are outside the home's overlays. A read-only mount does not keep a program from
    /// connecting to a socket, so the host's sockets are covered too.
    fn hide_by_mounts(&mut self) {
        let sockets = BTreeSet::from_iter(
            socket_paths().into_iter().filter(|path| !is_private(path) && path != Path::new(USER_NAMES)),
        );
        let sockets = sockets.iter().map(|path| (resolved(path), true));
        for (path, is_socket) in
            Vec::from_iter(self.hidden.iter().map(|path| (path.clone(), false)).chain(sockets))
        {
            let at =
                if path == host_path(&self.spec.host.real_home) { path } else { self.spec.inside(&path) };
            let on_host = match self.mount_holding(&at) {
                Some((point, _)) if TEMPORARY.map(Path::new).contains(&point) => continue,
                // A socket in the project is the project's own.
                Some((_, Source::Writable(_))) if is_socket => continue,
                Some((point, Source::ReadOnly(from) | Source::Writable(from))) => {
                    host_path(from).join(at.strip_prefix(point).unwrap_or(&at))
                }
                Some((_, Source::Overlay { upper: None, .. })) if !is_socket => at.clone(),
                _ => continue,
            };
            let Some(found) = on_host
                .symlink_metadata()
                .ok()
                .filter(|found| !found.is_symlink() && !self.mounts.contains_key(&at))
            else {
                continue;
            };
            let cover = Source::ReadOnly(self.in_mask(Path::new(if found.is_dir() {
                EMPTY_DIRECTORY
            } else {
                MARKER
            })));
            // A socket may be gone a moment later.
            if found.file_type().is_socket() {
                self.mount_if_possible(&at, cover)
            } else {
                self.mount(&at, cover)
            }
        }
    }

    /// Makes a mount of each writable directory above a mount point, so that no program can rename it.
    fn pin_mount_points(&mut self) -> io::Result<()> {
        for at in Vec::from_iter(self.mounts.keys().cloned()) {
            let Some((point, Source::Writable(from))) = self.mount_holding(&at) else { continue };
            let (point, from) = (point.to_owned(), host_path(from).to_owned());
            let is_directory = match &self.mounts[&at].source {
                Source::ReadOnly(source) => host_path(source).is_dir(),
                _ => true,
            };
            if from.starts_with(self.spec.layer.root.path()) {
                self.layer_directory(if is_directory { &at } else { at.parent().unwrap_or(&at) }, 0o755)?;
            }
            for above in at.ancestors().skip(1).take_while(|above| *above != point) {
                self.mount(
                    above,
                    Source::Writable(bytes(&from.join(above.strip_prefix(&point).unwrap_or(above)))),
                );
            }
        }
        Ok(())
    }
}
