//! Package diffs. Package databases are looked for among the changed files, so a database is found at any path, and
//! costs nothing unless it changed.
//!
//! Each ecosystem is a [`Manager`]: it recognises its databases by their paths, and reads one at a time.

use strum::IntoEnumIterator;
mod apk;
mod cargo;
mod conda;
mod deb;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gem;
mod golang;
mod homebrew;
mod npm;
mod pacman;
mod python;
mod rpm;
mod version;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use belay_base::error::{Error, Result};
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_base::text::Text;
use belay_store::Store;
use serde::Serialize;

use crate::changes::{FileChange, Noise};
use crate::files::{FileKind, Files};

const MAX_DATABASE_BYTES: u64 = 128 << 20;

/// A package database or a process list that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Unread {
    /// The path of the database. `None` for the process list.
    pub path: Option<String>,
    pub reason: String,
}

/// A package ecosystem, named after its type in package URLs (purl).
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, strum::Display, strum::EnumIter,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Ecosystem {
    Deb,
    Apk,
    Rpm,
    Alpm,
    Pypi,
    Conda,
    Npm,
    Cargo,
    Golang,
    Gem,
    Brew,
}

impl Ecosystem {
    fn manager(self) -> &'static dyn Manager {
        match self {
            Self::Deb => &deb::Dpkg,
            Self::Apk => &apk::Apk,
            Self::Rpm => &rpm::Rpm,
            Self::Alpm => &pacman::Pacman,
            Self::Pypi => &python::Python,
            Self::Conda => &conda::Conda,
            Self::Npm => &npm::Npm,
            Self::Cargo => &cargo::Cargo,
            Self::Golang => &golang::Go,
            Self::Gem => &gem::Gems,
            Self::Brew => &homebrew::Homebrew,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PackageEvent {
    Added,
    Removed,
    Upgraded,
    Downgraded,
    /// The version changed, but the ecosystem ranks the new version neither higher nor lower.
    Changed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PackageChange {
    pub ecosystem: Ecosystem,
    pub name: String,
    /// The root, environment or directory that the package is installed in.
    #[serde(serialize_with = "TreePath::as_text")]
    pub location: TreePath,
    pub from: Option<String>,
    pub to: Option<String>,
    pub change: PackageEvent,
}

trait Manager: Sync {
    /// Returns the database that a changed file is or belongs to, if any. `parts` are the components of the file's
    /// path.
    fn recognize(&self, file: &FileChange, parts: &[&[u8]]) -> Option<Database>;
    /// Reads the installed packages. A missing database has no packages.
    fn read(&self, source: &Source) -> Result<Vec<Installed>, Unreadable>;
    /// Adds the files that `package` installed to `owned`, as far as the database tells. The diff folds those files.
    fn claim(&self, source: &Source, package: &Installed, owned: &mut Owned);
    fn compare(&self, old: &str, new: &str) -> Ordering;
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Database {
    location: TreePath,
    path: TreePath,
}

impl Database {
    /// The database that is `file` itself, with its install location `levels` directories above the file.
    fn at(file: &FileChange, levels: usize) -> Option<Self> {
        Some(Self { location: file.path.ancestors().nth(levels)?, path: file.path.clone() })
    }
}

/// A database in one tree.
struct Source<'a> {
    store: &'a Store,
    files: &'a Files,
    database: &'a Database,
}

impl Source<'_> {
    fn text(&self) -> Result<Option<String>, Unreadable> {
        self.text_at(&self.database.path)
    }

    fn text_at(&self, path: &TreePath) -> Result<Option<String>, Unreadable> {
        match self.files.find(path, true)? {
            Some(node) if node.left_out.is_some() => Err("it is not saved on one side".into()),
            Some(node) if node.size > MAX_DATABASE_BYTES => Err("it is too large".into()),
            Some(node) if node.kind == FileKind::File => {
                let text = Text::of(&self.files.read(&node, MAX_DATABASE_BYTES)?).string;
                if text.contains('\0') { Err("it is not text".into()) } else { Ok(Some(text)) }
            }
            _ => Ok(None),
        }
    }

    /// Reads a text file, or returns an empty string on failure. Meant for a package's file list: without that list the
    /// diff only folds fewer files.
    fn text_or_empty(&self, path: &TreePath) -> String {
        self.text_at(path).ok().flatten().unwrap_or_default()
    }
}

struct Unreadable(String);

impl From<&str> for Unreadable {
    fn from(reason: &str) -> Self {
        Self(reason.to_owned())
    }
}

impl From<Error> for Unreadable {
    fn from(error: Error) -> Self {
        Self(error.to_string())
    }
}

#[derive(Clone, Default)]
struct Installed {
    name: String,
    version: String,
    /// What distinguishes the package from others with the same name, such as an architecture.
    variant: String,
    /// Empty if the package suits any, or if its manager has no architectures.
    architecture: String,
    /// The package's files, relative to the install location. Empty unless the database itself lists them.
    files: Vec<String>,
}

/// Makes the architecture a package's variant, unless it is the tree's own. So a package that changes from suiting any to the
/// tree's own stays the same package. The tree's own is that of the package `manager`, or else the most common one.
fn mark_foreign(mut packages: Vec<Installed>, manager: &str) -> Vec<Installed> {
    let mut ranks = BTreeMap::<&str, (bool, usize)>::new();
    for own in packages.iter().filter(|own| !own.architecture.is_empty()) {
        let (has_manager, count) = ranks.entry(&own.architecture).or_default();
        (*has_manager, *count) = (*has_manager || own.name == manager, *count + 1);
    }
    let native = ranks.into_iter().max_by_key(|(_, rank)| *rank).map(|(name, _)| name.to_owned());
    for own in packages.iter_mut().filter(|own| Some(&own.architecture) != native.as_ref()) {
        own.variant.clone_from(&own.architecture);
    }
    packages
}

impl Installed {
    fn new(name: &str, version: &str) -> Self {
        Self { name: name.to_owned(), version: version.to_owned(), ..Self::default() }
    }
}

/// Paths that belong to the listed packages, or to their package managers' own records.
#[derive(Default)]
pub struct Owned {
    files: HashSet<TreePath>,
    trees: HashSet<TreePath>,
}

impl Owned {
    pub fn covers(&self, path: &TreePath) -> bool {
        self.files.contains(path)
            || (!self.trees.is_empty() && path.ancestors().any(|path| self.trees.contains(&path)))
    }

    fn add_files<'a>(&mut self, base: &TreePath, paths: impl IntoIterator<Item = &'a str>) {
        self.files.extend(paths.into_iter().filter_map(|path| base.resolve(path.as_bytes())));
    }

    fn add_trees<'a>(&mut self, base: &TreePath, paths: impl IntoIterator<Item = &'a str>) {
        // These names come from the sandbox. A name such as ".." must not make the diff fold unrelated files.
        let trees = paths.into_iter().filter_map(|path| base.resolve(path.as_bytes()));
        self.trees.extend(trees.filter(|tree| tree != base && tree.starts_with(base)));
    }
}

#[derive(Default)]
pub struct Report {
    pub changes: Vec<PackageChange>,
    pub unread: Vec<Unread>,
    pub owned: Owned,
}

pub fn compare(
    store: &Store,
    reporter: &dyn Reporter,
    trees: [&Files; 2],
    changed: &[FileChange],
) -> Result<Report> {
    let mut databases = BTreeSet::new();
    for file in changed
        .iter()
        .filter(|file| file.kind == FileKind::File && !matches!(file.noise, Some(Noise::Cache | Noise::Git)))
    {
        let parts: Vec<&[u8]> = file.path.parts().map(|part| &**part).collect();
        databases.extend(
            Ecosystem::iter()
                .filter_map(|ecosystem| Some((ecosystem, ecosystem.manager().recognize(file, &parts)?))),
        );
    }

    let mut report = Report::default();
    let source = |side: usize, database| Source { store, files: trees[side], database };
    let mut versions: BTreeMap<_, [Vec<(Installed, &Database)>; 2]> = BTreeMap::new();
    for (ecosystem, database) in &databases {
        reporter.step("reading packages", 0, None)?;
        match [0, 1].map(|side| ecosystem.manager().read(&source(side, database))) {
            [Ok(old), Ok(new)] => {
                for (side, package) in old
                    .into_iter()
                    .map(|package| (0, package))
                    .chain(new.into_iter().map(|package| (1, package)))
                {
                    let key = (*ecosystem, &database.location, package.name.clone(), package.variant.clone());
                    versions.entry(key).or_default()[side].push((package, database));
                }
            }
            [Err(Unreadable(reason)), _] | [_, Err(Unreadable(reason))] => {
                report.unread.push(Unread { path: Some(database.path.to_string()), reason });
            }
        }
    }

    for ((ecosystem, location, name, _), [mut old, mut new]) in versions {
        let manager = ecosystem.manager();
        // Several versions of a package can be installed side by side. A version that both sides have is not a change.
        old.retain(|(gone, _)| {
            new.iter()
                .position(|(kept, _)| kept.version == gone.version)
                .map(|index| new.remove(index))
                .is_none()
        });
        for (side, packages) in [&mut old, &mut new].into_iter().enumerate() {
            packages.sort_by(|a, b| a.0.version.cmp(&b.0.version));
            for (package, database) in &*packages {
                report.owned.add_files(location, package.files.iter().map(String::as_str));
                manager.claim(&source(side, database), package, &mut report.owned);
            }
        }
        for index in 0..old.len().max(new.len()) {
            let [from, to] =
                [&old, &new].map(|side| side.get(index).map(|(package, _)| package.version.clone()));
            let change = match (&from, &to) {
                (None, _) => PackageEvent::Added,
                (_, None) => PackageEvent::Removed,
                (Some(from), Some(to)) => match manager.compare(from, to) {
                    Ordering::Less => PackageEvent::Upgraded,
                    Ordering::Greater => PackageEvent::Downgraded,
                    Ordering::Equal => PackageEvent::Changed,
                },
            };
            report.changes.push(PackageChange {
                ecosystem,
                name: name.clone(),
                location: location.clone(),
                from,
                to,
                change,
            });
        }
    }
    Ok(report)
}

/// The value of a `Key: value` line among mail-style headers.
fn header<'a>(headers: &'a str, key: &str) -> Option<&'a str> {
    let fields = headers.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
    fields
        .filter(|(name, _)| name.eq_ignore_ascii_case(key))
        .map(|(_, value)| value.trim())
        .find(|value| !value.is_empty())
}

/// The paragraphs between blank lines.
fn stanzas(text: &str) -> impl Iterator<Item = &str> {
    text.split("\n\n")
        .flat_map(|stanza| stanza.split("\r\n\r\n"))
        .map(|stanza| stanza.trim_matches(['\r', '\n']))
        .filter(|stanza| !stanza.is_empty())
}

fn parse_json(text: &str) -> Result<serde_json::Value, Unreadable> {
    serde_json::from_str(text).map_err(|error| Unreadable(format!("it is not JSON: {error}")))
}

#[test]
fn only_packages_of_another_architecture_than_the_trees_have_a_variant() {
    let variants = |all: &[(&str, &str)]| {
        let package = |&(name, architecture): &(&str, &str)| Installed {
            architecture: architecture.to_owned(),
            ..Installed::new(name, "1")
        };
        Vec::from_iter(
            mark_foreign(all.iter().map(package).collect(), "dpkg").into_iter().map(|own| own.variant),
        )
    };
    assert_eq!(
        variants(&[("dpkg", "arm64"), ("libc6", "amd64"), ("zlib1g", "amd64"), ("tzdata", "")]),
        ["", "amd64", "amd64", ""]
    );
    assert_eq!(
        variants(&[("bash", "aarch64"), ("glibc", "aarch64"), ("glibc", "armv7hl")]),
        ["", "", "armv7hl"]
    );
}
