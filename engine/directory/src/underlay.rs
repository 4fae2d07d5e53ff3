//! Reads the parts of the real home that lie under a container's [layer](belay_tree::view::layer).
//!
//! A real file is read when the layer first covers it, since it may change later. The rest of the home is never read.
//! A deleted tree is read only in part, so that the cost does not follow its size.

use std::cell::{Cell, LazyCell};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use belay_base::error::{Context, Result};
use belay_base::path::TreePath;
use belay_store::Sink;
use belay_tree::snapshot::{Body, Entry, FileTime, Meta};
use belay_tree::view::FolderView;
use belay_tree::view::layer::{UNLISTED, find, is_transparent};
use belay_tree::{handles, units};
use bstr::{BString, ByteSlice};
use rustix::fs::{FileType, Stat};

use crate::attributes;
use crate::scanner::Scanner;

/// How much of the deleted files is read.
#[derive(Clone, Copy)]
struct Allowance {
    paths: usize,
    bytes: u64,
}

const FOR_ONE_TREE: Allowance = Allowance { paths: 300, bytes: 4 << 20 };
const FOR_ONE_SCAN: Allowance = Allowance { paths: 20_000, bytes: 128 << 20 };

/// What is known of one path before the real home is looked at.
#[derive(Clone, Copy)]
pub struct Versions<'a> {
    /// The layer's entry now.
    pub raw: &'a Entry,
    /// The layer's entry at the last checkpoint.
    pub was: Option<&'a Entry>,
    /// The real entry, as far as earlier checkpoints have it.
    pub known: Option<&'a Entry>,
}

pub struct Underlay<'a> {
    /// Can read the layer's listings, old and new, and all that is written to `sink`.
    view: &'a FolderView,
    sink: &'a dyn Sink,
    scanner: &'a Scanner<'a>,
    /// The paths that the container does not see, relative to the home.
    hidden: LazyCell<Vec<TreePath>, &'a dyn Fn() -> Vec<TreePath>>,
    left: Cell<Allowance>,
}

impl<'a> Underlay<'a> {
    pub fn new(
        view: &'a FolderView,
        sink: &'a dyn Sink,
        scanner: &'a Scanner<'a>,
        hidden: &'a dyn Fn() -> Vec<TreePath>,
    ) -> Self {
        Self { view, sink, scanner, hidden: LazyCell::new(hidden), left: FOR_ONE_SCAN.into() }
    }

    /// What lies under a transparent directory of the layer. `real` is the real directory, which is at `path` in the home.
    pub fn directory(
        &self,
        real: &OwnedFd,
        path: &TreePath,
        Versions { raw, was, known }: Versions,
    ) -> Result<Entry> {
        let known = known.filter(|known| known.is_dir());
        let mut children = self.by_name(known)?;
        let earlier = self.view.entries_of(was)?;
        if known.is_none() && !path.is_root() && self.is_unit(real) {
            // An undo must be able to tell that these files belong together.
            let whole = self.tree(real, path, None, &mut FOR_ONE_TREE.clone())?;
            children = self.by_name(Some(&whole))?;
        }
        for own in self.view.entries(&raw.body)?.iter() {
            let versions =
                Versions { raw: own, was: find(&earlier, &own.name), known: children.get(&own.name) };
            match self.entry(real, &path.join(&own.name), versions)? {
                Some(entry) => children.insert(own.name.clone(), entry),
                None => children.remove(&own.name),
            };
        }
        // What the layer has ceased to cover shows as it is now.
        let own = self.view.entries(&raw.body)?;
        for gone in
            earlier.iter().filter(|gone| find(&own, &gone.name).is_none() && gone.left_out().is_none())
        {
            if children.remove(&gone.name).is_some() || !gone.is_dir() {
                let now =
                    self.entry(real, &path.join(&gone.name), Versions { raw: gone, was: None, known: None })?;
                children.extend(now.map(|entry| (gone.name.clone(), entry)));
            }
        }
        let meta =
            known.filter(|_| was.is_some()).map_or_else(|| meta_of(real), |known| Ok(known.meta.clone()))?;
        self.made(path, meta, children)
    }

    fn entry(&self, parent: &OwnedFd, path: &TreePath, versions: Versions) -> Result<Option<Entry>> {
        let Versions { raw, was, known } = versions;
        if raw.left_out().is_some()
            || was.is_some_and(|was| !is_transparent(was) || was.differs_only_in_times(raw))
        {
            return Ok(known.cloned());
        }
        let Some(stat) = handles::stat(parent, path.name()).ok().filter(|_| !self.hidden.contains(path))
        else {
            return Ok(None);
        };
        let is_directory = handles::kind(&stat) == FileType::Directory;
        match is_directory.then(|| handles::open_dir(parent, path.name()).ok()).flatten() {
            Some(real) if is_transparent(raw) => self.directory(&real, path, versions).map(Some),
            Some(real) => {
                let whole = self.tree(&real, path, known, &mut FOR_ONE_TREE.clone())?;
                self.with_earlier(whole, was, known).map(Some)
            }
            // The layer has a whole copy of a file that was changed, so reading the real one at most doubles the cost.
            None if raw.is_file() => self.file(parent, path, &stat).map(Some),
            None => self.deleted_file(parent, path, &stat, &mut FOR_ONE_TREE.clone()).map(Some),
        }
    }

    /// Reads a directory for as long as the allowance lasts: first its own files, then its directories.
    fn tree(
        &self,
        real: &OwnedFd,
        path: &TreePath,
        known: Option<&Entry>,
        left: &mut Allowance,
    ) -> Result<Entry> {
        let (mut children, room) = (self.by_name(known)?, left.paths.min(self.left.get().paths));
        let Some(names) = handles::names_if_few(real, room).ok().flatten() else {
            let meta = Meta { mtime: FileTime::now(), ..Meta::default() };
            children.insert(
                UNLISTED.into(),
                Entry { name: UNLISTED.into(), meta, body: Body::Unread { size: 0 } },
            );
            return self.made(path, meta_of(real)?, children);
        };
        self.spend(left, Allowance { paths: names.len(), bytes: 0 });
        let visible = names.iter().filter(|name| !self.hidden.contains(&path.join(name)));
        let mut found =
            Vec::from_iter(visible.filter_map(|name| Some((name, handles::stat(real, name).ok()?))));
        // Git's objects and installed packages are the least telling, so they get what is left.
        found.sort_by_key(|(name, stat)| {
            (
                handles::kind(stat) == FileType::Directory,
                [&b"objects"[..], b".git", b"node_modules"].contains(&name.as_slice()),
            )
        });
        let earlier = std::mem::take(&mut children);
        for (name, stat) in found {
            let entry = match handles::open_dir(real, name) {
                Ok(below) => self.tree(&below, &path.join(name), earlier.get(name), left)?,
                Err(_) => self.deleted_file(real, &path.join(name), &stat, left)?,
            };
            children.insert(name.clone(), entry);
        }
        self.made(path, meta_of(real)?, children)
    }

    /// Gives the paths of `fresh` that the layer had covered before the versions that they had then.
    fn with_earlier(&self, fresh: Entry, was: Option<&Entry>, known: Option<&Entry>) -> Result<Entry> {
        let (covered, known) = (self.view.entries_of(was)?, self.view.entries_of(known)?);
        if covered.is_empty() || !fresh.is_dir() {
            return Ok(fresh);
        }
        let mut children = self.by_name(Some(&fresh))?;
        for was in covered.iter() {
            let entry = match children.remove(&was.name) {
                Some(fresh) if is_transparent(was) => {
                    Some(self.with_earlier(fresh, Some(was), find(&known, &was.name))?)
                }
                _ => find(&known, &was.name).cloned(),
            };
            children.extend(entry.map(|entry| (was.name.clone(), entry)));
        }
        Ok(Entry { body: Body::directory(&Vec::from_iter(children.into_values()), self.sink)?, ..fresh })
    }

    fn deleted_file(
        &self,
        parent: &OwnedFd,
        path: &TreePath,
        stat: &Stat,
        left: &mut Allowance,
    ) -> Result<Entry> {
        let bytes = stat.st_size as u64;
        if bytes > left.bytes.min(self.left.get().bytes) {
            return Ok(unread(path, stat));
        }
        self.spend(left, Allowance { paths: 0, bytes });
        self.file(parent, path, stat)
    }

    fn file(&self, parent: &OwnedFd, path: &TreePath, stat: &Stat) -> Result<Entry> {
        let found = self
            .scanner
            .one(parent, path.name(), path)?
            .map(|mut found| found.entry(self.sink))
            .transpose()?;
        Ok(found.filter(|entry| entry.left_out().is_none()).unwrap_or_else(|| unread(path, stat)))
    }

    fn spend(&self, left: &mut Allowance, used: Allowance) {
        let less =
            move |own: Allowance| Allowance { paths: own.paths - used.paths, bytes: own.bytes - used.bytes };
        self.left.update(less);
        *left = less(*left);
    }

    fn is_unit(&self, real: &OwnedFd) -> bool {
        let names = handles::names_if_few(real, FOR_ONE_TREE.paths).ok().flatten().unwrap_or_default();
        units::is_git_directory(|name| names.iter().any(|own| own == name))
            || units::database_system(names.iter().map(|name| name.as_bytes())).is_some()
    }

    fn by_name(&self, directory: Option<&Entry>) -> Result<BTreeMap<BString, Entry>> {
        Ok(self.view.entries_of(directory)?.iter().map(|entry| (entry.name.clone(), entry.clone())).collect())
    }

    fn made(&self, path: &TreePath, meta: Meta, children: BTreeMap<BString, Entry>) -> Result<Entry> {
        let body = Body::directory(&Vec::from_iter(children.into_values()), self.sink)?;
        Ok(Entry { name: path.name().into(), meta, body })
    }
}

/// `preferred`, with the paths that only `other` knows.
pub fn union(view: &FolderView, sink: &dyn Sink, preferred: &Entry, other: &Entry) -> Result<Entry> {
    if !preferred.is_dir() || !other.is_dir() || preferred.body == other.body {
        return Ok(preferred.clone());
    }
    let (own, others): (Arc<Vec<Entry>>, _) = (view.entries(&preferred.body)?, view.entries(&other.body)?);
    let mut children =
        Vec::from_iter(others.iter().filter(|entry| find(&own, &entry.name).is_none()).cloned());
    for entry in own.iter() {
        children.push(union(view, sink, entry, find(&others, &entry.name).unwrap_or(entry))?);
    }
    children.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Entry { body: Body::directory(&children, sink)?, ..preferred.clone() })
}

/// The entry's time is when it was found, so that a later change to the real file can be told from its change time.
fn unread(path: &TreePath, stat: &Stat) -> Entry {
    let meta = Meta { mtime: FileTime::now(), ..handles::meta(stat, Vec::new()) };
    Entry { name: path.name().into(), meta, body: Body::Unread { size: stat.st_size as u64 } }
}

fn meta_of(directory: &OwnedFd) -> Result<Meta> {
    let action = "read a directory of the real home";
    Ok(handles::meta(
        &rustix::fs::fstat(directory).doing(action)?,
        attributes::read(directory).doing(action)?,
    ))
}
