//! Diff drivers, which turn a file or a directory into text that can be compared, as git's `textconv` does.
//!
//! The drivers come from the user's settings, never from a sandbox. [`Drivers::assign`] finds the paths of a diff that
//! have a driver, and [`Driver::compare`] runs it on a throwaway copy of each side.

mod run;

use std::collections::HashMap;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::path::TreePath;
use belay_tree::diff::Diff;
use belay_tree::files::FileKind;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

pub struct Driver {
    pub name: String,
    patterns: Gitignore,
    /// A relative path. A directory that holds it gets this driver.
    marker: Option<TreePath>,
    /// A shell script that prints the text for the path `$1`.
    script: String,
}

/// The drivers, in the order in which they are tried.
#[derive(Clone)]
pub struct Drivers(Vec<Arc<Driver>>);

/// The driver of each path that has one.
pub type Assigned = HashMap<TreePath, Arc<Driver>>;

impl Driver {
    /// `patterns` are written as in a `.gitignore`. The path is added to a `command` that does not mention it.
    pub fn new(name: &str, patterns: &[&str], marker: Option<&str>, command: &str) -> Result<Self> {
        let (mut builder, wrong) =
            (GitignoreBuilder::new("."), |error: ignore::Error| Error::usage(error.to_string()));
        patterns.iter().try_for_each(|pattern| builder.add_line(None, pattern).map(drop)).map_err(wrong)?;
        let names_path = ["$1", "${1", "$@"].iter().any(|own| command.contains(own));
        Ok(Self {
            name: name.to_owned(),
            patterns: builder.build().map_err(wrong)?,
            marker: marker.and_then(|marker| TreePath::default().resolve(marker.as_bytes())),
            script: if names_path { command.to_owned() } else { format!("{} \"$1\"", command.trim_end()) },
        })
    }

    fn takes(&self, diff: &Diff, path: &TreePath, is_directory: bool) -> Result<bool> {
        let path = diff.full_path(path);
        let mut is_taken = self.patterns.matched(path.relative(), is_directory).is_ignore();
        if let Some(marker) = self.marker.as_ref().filter(|_| is_directory) {
            for side in diff.sides() {
                is_taken = is_taken || side.find(&path.below(marker), false)?.is_some();
            }
        }
        Ok(is_taken)
    }
}

impl Default for Drivers {
    fn default() -> Self {
        let postgres = Driver::new("postgres", &[], Some("global/pg_control"), include_str!("postgres.sh"));
        Self(vec![Arc::new(postgres.expect("it has no patterns"))])
    }
}

impl Drivers {
    /// Adds a driver, which is tried before the earlier ones.
    pub fn add(&mut self, driver: Driver) {
        self.remove(&driver.name);
        self.0.insert(0, Arc::new(driver));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|driver| driver.name != name);
    }

    /// Finds the paths of `diff` that have a driver. The changes in a directory that has one become a single change.
    /// A directory is left as it is if the user has `named` a path inside it.
    pub fn assign(&self, diff: &mut Diff, named: &[TreePath]) -> Result<Assigned> {
        let (mut directories, mut assigned) = (HashMap::<TreePath, bool>::new(), Assigned::new());
        let mut try_path = |path: TreePath, is_directory: bool| {
            for driver in &self.0 {
                if driver.takes(diff, &path, is_directory)? {
                    assigned.insert(path, Arc::clone(driver));
                    return Ok(true);
                }
            }
            Ok::<_, Error>(false)
        };
        'files: for file in
            diff.files.iter().filter(|file| file.noise.is_none() && file.kind == FileKind::File)
        {
            let mut above = Vec::from_iter(file.path.parent().iter().flat_map(TreePath::ancestors));
            above.sort();
            above.retain(|own| {
                named
                    .iter()
                    .all(|path| *path == diff.full_path(own) || !path.starts_with(&diff.full_path(own)))
            });
            for directory in above {
                let is_taken = match directories.get(&directory) {
                    Some(&known) => known,
                    None => *directories.entry(directory.clone()).or_insert(try_path(directory, true)?),
                };
                if is_taken {
                    continue 'files;
                }
            }
            try_path(file.path.clone(), false)?;
        }
        directories
            .iter()
            .filter(|(_, is_taken)| **is_taken)
            .try_for_each(|(path, _)| diff.merge_below(path))?;
        Ok(assigned)
    }
}
