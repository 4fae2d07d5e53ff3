//! What differs between two trees.
//!
//! A [`Diff`] lists the changed files, packages and [`processes`], and gives the [`content`] of any one change on request.

mod content;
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

use crate::changes::{Changes, FileChange, Noise, detect_renames, noise};
use crate::files::{Files, LeftOut};
use crate::packages;
use crate::packages::{PackageChange, Unread};

#[derive(Clone, Serialize)]
pub struct Diff {
    /// A checkpoint's id, or `now`.
    pub from: String,
    pub to: String,
    /// In the order of a walk: each directory before what it holds, and names in byte order.
    pub files: Vec<FileChange>,
    pub packages: Vec<PackageChange>,
    pub processes: Vec<ProcessChange>,
    /// What could not be compared.
    pub unread: Vec<Unread>,
    /// Paths that are saved on one side at most, so that nothing can be said of them.
    pub left_out: Vec<LeftOut>,
    /// For a step's changes: the saved paths outside the folder that it changed.
    pub outside: Vec<String>,
    /// The directory that its paths start from.
    #[serde(skip)]
    base: TreePath,
    /// The paths that were asked for by name, each with the kind of noise that it is itself.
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
