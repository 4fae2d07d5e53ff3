//! Narrows a diff to some of its paths.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::TreePath;

use super::Diff;
use crate::changes::{Change, FileChange, Noise, noise};
use crate::files::FileKind;
use crate::git::DOT_GIT;

impl Diff {
    /// Keeps only the changes at or below one of `paths`. Processes have no path, so they are removed.
    pub fn limit_to(&mut self, paths: &[TreePath]) {
        for path in paths {
            let is_packaged =
                !path.is_root() && self.packages.iter().any(|own| path.starts_with(&own.location));
            let git = path.parts().any(|part| part == DOT_GIT).then_some(Noise::Git);
            let kinds = [git.or(noise::by_name(&path.join("any"))), is_packaged.then_some(Noise::Package)];
            self.unfolded.extend(kinds.into_iter().flatten().map(|kind| (path.clone(), kind)));
        }
        self.keep_below(paths);
    }

    /// Whether a file is folded, meaning counted instead of listed. Naming a directory does not unfold a repository,
    /// cache or package inside that directory.
    pub fn is_folded(&self, file: &FileChange) -> bool {
        let path = self.base.below(&file.path);
        file.noise
            .is_some_and(|kind| !self.unfolded.iter().any(|(top, own)| *own == kind && path.starts_with(top)))
    }

    /// Keeps only the changes below `directory`, and makes their paths relative to it.
    pub fn relative_to(&mut self, directory: &TreePath) -> Result<()> {
        let mut real = None;
        for files in [&self.old, &self.new] {
            real = files.locate(directory, true)?.filter(|(_, node)| node.kind == FileKind::Dir).or(real);
        }
        let (base, _) = real.ok_or_else(|| {
            Error::new(ErrorKind::UnknownPath, format!("{directory} is a directory on neither side"))
        })?;
        self.keep_below(std::slice::from_ref(&base));
        let inside = |path: &TreePath| path.strip_prefix(&base).filter(|rest| !rest.is_root());
        let rebase = |file: FileChange| match (file.old_path.as_ref().map(inside), inside(&file.path)) {
            (Some(None), Some(path)) => {
                Some(FileChange { path, change: Change::Added, old_path: None, old: None, ..file })
            }
            (Some(Some(path)), None) => {
                Some(FileChange { path, change: Change::Removed, old_path: None, new: None, ..file })
            }
            (old_path, path) => Some(FileChange { path: path?, old_path: old_path.flatten(), ..file }),
        };
        self.files = std::mem::take(&mut self.files).into_iter().filter_map(rebase).collect();
        let locations = self.packages.iter_mut().map(|package| &mut package.location);
        for path in locations.chain(self.left_out.iter_mut().map(|left| &mut left.path)) {
            *path = inside(path).unwrap_or_default();
        }
        self.base = base;
        Ok(())
    }

    fn keep_below(&mut self, paths: &[TreePath]) {
        let is_wanted = |path: &TreePath| paths.iter().any(|base| path.starts_with(base));
        self.files.retain(|file| is_wanted(&file.path) || file.old_path.as_ref().is_some_and(is_wanted));
        self.packages.retain(|package| is_wanted(&package.location));
        self.left_out.retain(|left| is_wanted(&left.path));
        self.processes.clear();
    }
}
