//! Noise: changes that are real but seldom interesting. A diff folds them into a count, and never drops them.

use belay_base::path::TreePath;
use bstr::ByteSlice;
use serde::Serialize;

use super::{Change, FileChange};
use crate::files::FileKind;

const CACHE_NAMES: [&str; 7] =
    ["__pycache__", ".cache", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".npm", ".parcel-cache"];
const MACHINE_CACHES: [&str; 2] = ["/var/cache", "/var/lib/apt/lists"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Noise {
    /// A file of a package that the diff lists, or one of that package manager's own records.
    Package,
    Git,
    Cache,
}

/// The text is meant to follow a count, as in "412 in packages".
impl std::fmt::Display for Noise {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::Package => "in packages",
            Self::Git => "in .git",
            Self::Cache => "in caches",
        })
    }
}

pub fn is_noise(path: &TreePath) -> bool {
    by_name(path).is_some()
}

pub fn is_cache(path: &TreePath) -> bool {
    by_name(path) == Some(Noise::Cache)
}

pub fn by_name(path: &TreePath) -> Option<Noise> {
    let is_below =
        |base: &str| path.as_bytes().strip_prefix(base.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"));
    let parts: Vec<&[u8]> = path.parts().map(|part| part.as_bytes()).collect();
    match parts.iter().position(|part| part == b".git").map(|git| &parts[git + 1..]) {
        // Adding or removing a repository is not noise. Nor are the config and hooks, which can make git run a program.
        Some([] | [b"config"]) => None,
        Some([b"hooks", name]) if !name.ends_with(b".sample") => None,
        Some(_) => Some(Noise::Git),
        None => {
            let is_cache = parts.iter().any(|part| CACHE_NAMES.iter().any(|name| name.as_bytes() == *part));
            (is_cache || MACHINE_CACHES.into_iter().any(is_below)).then_some(Noise::Cache)
        }
    }
}

/// Marks an added or removed directory as package noise if it holds a package's files and nothing but noise.
pub(crate) fn fold_directories(files: &mut [FileChange]) {
    // Go backwards, so that each directory is classified before its parent.
    for index in (0..files.len()).rev() {
        let (directory, later) = (&files[index], &files[index + 1..]);
        if directory.kind == FileKind::Dir
            && directory.noise.is_none()
            && matches!(directory.change, Change::Added | Change::Removed)
        {
            let mut inside = later.iter().take_while(|file| file.path.starts_with(&directory.path));
            if inside.clone().any(|file| file.noise == Some(Noise::Package))
                && inside.all(|file| file.noise.is_some())
            {
                files[index].noise = Some(Noise::Package);
            }
        }
    }
}
