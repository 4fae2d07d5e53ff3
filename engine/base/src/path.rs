//! Paths inside a sandbox, and helpers for paths on the host.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use bstr::{BStr, BString, ByteSlice};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize};

/// A path inside a sandbox, as raw bytes: absolute in a machine, relative in a folder.
///
/// The path has no empty, `.` or `..` components. A machine's root is `/`, and a folder's root is the empty path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TreePath(BString);

impl TreePath {
    pub fn machine_root() -> Self {
        Self("/".into())
    }

    /// Appends `name`, which is one component, or several without any empty, `.` or `..` component.
    #[must_use]
    pub fn join(&self, name: impl AsRef<[u8]>) -> Self {
        let separator: &[u8] = if self.is_root() { b"" } else { b"/" };
        Self([&self.0, separator, name.as_ref()].concat().into())
    }

    /// Appends `path`, which is relative to the directory at `self`. If `path` is a root, returns `self`.
    pub fn below(&self, path: &Self) -> Self {
        if path.is_root() { self.clone() } else { self.join(&path.0) }
    }

    /// The inverse of [`below`](Self::below).
    pub fn strip_prefix(&self, base: &Self) -> Option<Self> {
        let rest = self.parts().skip(base.parts().count());
        self.starts_with(base).then(|| rest.fold(Self::default(), |path, name| path.join(name)))
    }

    /// Appends `relative` and resolves its `.` and `..` without reading the disk. `None` if it goes above the root.
    pub fn resolve(&self, relative: &[u8]) -> Option<Self> {
        relative.split_str("/").try_fold(self.clone(), |path, part| match part {
            b"" | b"." => Some(path),
            b".." => path.parent(),
            name => Some(path.join(name)),
        })
    }

    /// Whether this path is below `root` and has no NUL byte and no empty, `.` or `..` component. A path from an
    /// imported archive needs this check, because deserializing does not validate it.
    pub fn is_clean_below(&self, root: &Self) -> bool {
        root.resolve(&self.0).as_ref() == Some(self) && !self.0.contains(&0)
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty() || self.0 == "/"
    }

    pub fn parent(&self) -> Option<Self> {
        let end = match self.0.rfind_byte(b'/') {
            _ if self.is_root() => return None,
            Some(slash) => slash.max(1),
            None => 0,
        };
        Some(Self(self.0[..end].into()))
    }

    pub fn name(&self) -> &BStr {
        self.parts().next_back().unwrap_or_default()
    }

    pub fn parts(&self) -> impl DoubleEndedIterator<Item = &BStr> {
        self.0.split(|&byte| byte == b'/').filter(|part| !part.is_empty()).map(BStr::new)
    }

    /// This path and each of its ancestors, up to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), Self::parent)
    }

    pub fn starts_with(&self, base: &Self) -> bool {
        base.is_root()
            || self.0.strip_prefix(base.as_bytes()).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The path without the leading slash that it has in a machine.
    pub fn relative(&self) -> &Path {
        host_path(self.0.strip_prefix(b"/").unwrap_or(&self.0))
    }

    /// Writes the path as text under `key`. If the path is not UTF-8, also writes its exact bytes under `{key}_base64`.
    pub fn write_json<M: SerializeMap>(&self, key: &str, map: &mut M) -> Result<(), M::Error> {
        map.serialize_entry(key, &self.to_string())?;
        if !self.0.is_utf8() {
            map.serialize_entry(&format!("{key}_base64"), &base64::prelude::BASE64_STANDARD.encode(&self.0))?;
        }
        Ok(())
    }

    /// For `#[serde(flatten, serialize_with)]` on a field named `path`.
    pub fn as_path_field<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        self.write_json("path", &mut map)?;
        map.end()
    }

    pub fn as_text<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Replaces invalid UTF-8. The text is not safe for a terminal, because it may hold control characters.
impl fmt::Display for TreePath {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { formatter.pad(".") } else { formatter.pad(&self.0.to_str_lossy()) }
    }
}

pub fn host_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn path_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// Makes `path` absolute, and resolves the symbolic links in the part of it that exists.
pub fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let real = |top: &Path| {
        Some(top.canonicalize().ok()?.components().chain(path.strip_prefix(top).ok()?.components()).collect())
    };
    path.ancestors().find_map(real).unwrap_or_else(|| path.clone())
}

/// The start of `path` that names the directory `root`, perhaps through symbolic links. `root` itself has none.
pub fn spelling_of<'a>(root: &Path, path: &'a Path) -> Option<&'a Path> {
    let through_link = || path.ancestors().find(|top| top.canonicalize().is_ok_and(|real| real == root));
    path.ancestors().find(|top| *top == root).or_else(|| through_link().filter(|_| path.is_absolute()))
}

/// What follows the [`spelling_of`] `root` in `path`.
pub fn below_root<'a>(root: &Path, path: &'a Path) -> Option<&'a Path> {
    path.strip_prefix(spelling_of(root, path)?).ok()
}

pub fn as_lossy_text<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_cleaned_and_cannot_climb_out() {
        let resolve = |root: TreePath, text: &str| root.resolve(text.as_bytes()).map(|path| path.to_string());
        assert_eq!(resolve(TreePath::default(), "a//b/./../c/").as_deref(), Some("a/c"));
        assert_eq!(resolve(TreePath::machine_root(), "/etc/..").as_deref(), Some("/"));
        assert_eq!(resolve(TreePath::default(), "a/../.."), None);
        assert!(!TreePath::default().join("ab").starts_with(&TreePath::default().join("a")));
    }
}
