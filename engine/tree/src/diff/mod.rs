//! What differs between two trees.
//!
//! A [`Diff`] lists the changed files, packages and [`processes`], and computes one file's [`content`] diff on request.

mod content;
pub mod lines;
pub mod moved;
mod patch;
mod processes;
mod scope;
mod sqlite;
mod text;

use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_store::Store;
use belay_wire::Process;
pub use content::{ContentDiff, Detail, DiffOptions};
pub use patch::{Patch, PatchOptions};
pub use processes::{ProcessChange, ProcessEvent};
use serde::Serialize;
pub use sqlite::{RowChange, SchemaChange, TableDiff};
pub use text::{LinePair, Side, TextDiff};

use crate::changes::{Change, Changes, FileChange, Noise, detect_renames, noise};
use crate::files::{FileKind, Files, LeftOut};
use crate::packages;
use crate::packages::{PackageChange, Unread};

#[derive(Clone, Serialize)]
pub struct Diff {
    /// A checkpoint's id, or `now`.
    pub from: String,
    pub to: String,
    /// The changed paths. Each directory comes before its contents, and names are in byte order.
    pub files: Vec<FileChange>,
    pub packages: Vec<PackageChange>,
    pub processes: Vec<ProcessChange>,
    /// The package databases and process lists that could not be compared.
    pub unread: Vec<Unread>,
    /// Paths that were left out on one side, so that it is unknown whether they changed.
    pub left_out: Vec<LeftOut>,
    /// In the diff of a step: the saved paths outside the folder that the step changed.
    pub outside: Vec<String>,
    /// The directory that the diff's paths are relative to.
    #[serde(skip)]
    base: TreePath,
    /// The paths that the user named and that are noise themselves, each with its kind of noise. That kind is not
    /// folded below that path.
    #[serde(skip)]
    unfolded: Vec<(TreePath, Noise)>,
    #[serde(skip)]
    old: Files,
    #[serde(skip)]
    new: Files,
    #[serde(skip)]
    store: Arc<Store>,
}

impl Diff {
    /// Adds the packages and renames to `changes`, which a walk of the two trees has found.
    pub fn new(
        [from, to]: [String; 2],
        [old, new]: [Files; 2],
        Changes { mut files, left_out }: Changes,
        store: &Arc<Store>,
        reporter: &dyn Reporter,
    ) -> Result<Self> {
        let packages::Report { changes: packages, unread, owned } =
            packages::compare(store, reporter, [&old, &new], &files)?;
        for file in files.iter_mut().filter(|file| file.noise.is_none() && owned.covers(&file.path)) {
            file.noise = Some(Noise::Package);
        }
        noise::fold_directories(&mut files);
        detect_renames(&mut files, &old, &new)?;
        Ok(Self {
            from,
            to,
            files,
            packages,
            processes: Vec::new(),
            unread,
            left_out,
            outside: Vec::new(),
            base: TreePath::default(),
            unfolded: Vec::new(),
            old,
            new,
            store: Arc::clone(store),
        })
    }

    /// The old tree and the new tree.
    pub fn sides(&self) -> [&Files; 2] {
        [&self.old, &self.new]
    }

    /// The diff of `file` alone, from the version at its path in `old`. `None` if `old` has no regular file there.
    pub fn of_file_since(&self, file: &FileChange, old: &Files) -> Result<Option<Self>> {
        let Some(node) = old
            .find(&file.path, false)?
            .filter(|node| node.kind == FileKind::File && node.left_out.is_none())
        else {
            return Ok(None);
        };
        let files =
            vec![FileChange { change: Change::Modified, old_path: None, old: Some(node), ..file.clone() }];
        Ok(Some(Self {
            from: String::new(),
            to: self.to.clone(),
            files,
            packages: Vec::new(),
            processes: Vec::new(),
            unread: Vec::new(),
            left_out: Vec::new(),
            outside: Vec::new(),
            base: self.base.clone(),
            unfolded: Vec::new(),
            old: old.clone(),
            new: self.new.clone(),
            store: Arc::clone(&self.store),
        }))
    }

    /// The path in the sandbox of one of this diff's paths.
    pub fn full_path(&self, path: &TreePath) -> TreePath {
        self.base.below(path)
    }

    /// Replaces the changes at and below `directory` with one change, which stands for all of them.
    pub fn merge_below(&mut self, directory: &TreePath) -> Result<()> {
        let Some(first) = self.files.iter().position(|file| file.path.starts_with(directory)) else {
            return Ok(());
        };
        let path = self.full_path(directory);
        let (old, new) = (self.old.find(&path, false)?, self.new.find(&path, false)?);
        let change = match (&old, &new) {
            (None, _) => Change::Added,
            (_, None) => Change::Removed,
            _ => Change::Modified,
        };
        self.files.retain(|file| !file.path.starts_with(directory));
        self.files.insert(
            first,
            FileChange {
                path: directory.clone(),
                change,
                kind: FileKind::Dir,
                old_path: None,
                old,
                new,
                noise: None,
            },
        );
        Ok(())
    }

    /// Adds a machine's processes. `lists` is `None` if its guest did not answer at one of the two moments.
    pub fn compare_processes(&mut self, lists: Option<(&[Process], &[Process])>) {
        match lists {
            Some((old, new)) => self.processes = processes::compare(old, new),
            None => self
                .unread
                .push(Unread { path: None, reason: "the machine did not list its processes".to_owned() }),
        }
    }
}
