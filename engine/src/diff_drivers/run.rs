//! Runs a diff driver: in a throwaway fork of a machine, or in a sealed copy of a folder that holds only the one path.

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use belay_backends::program::Exec;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::{TreePath, host_path};
use belay_history::sandbox::Sandbox;
use belay_tree::changes::FileChange;
use belay_tree::diff::{ContentDiff, Diff, DiffOptions};
use belay_tree::files::{FileKind, Files};
use jiff::tz::TimeZone;

use super::Driver;
use crate::checkpoint::save_changes;
use crate::collect_output::{Printed, exec_keeping, on_host};
use crate::isolation::{FolderCopy, Reach, check_isolated};
use crate::throwaway::Throwaway;

const TIME_LIMIT: Duration = Duration::from_secs(300);
const MAX_TEXT_BYTES: usize = 16 << 20;

impl Driver {
    /// Compares what this driver prints for the two sides of `file`. If one side is a machine's live state, that is saved.
    pub fn compare(
        &self,
        sandbox: &Sandbox,
        diff: &Diff,
        file: &FileChange,
        options: DiffOptions,
    ) -> Result<ContentDiff> {
        let text = |path: &TreePath, files: &Files, state: &str| {
            let path = diff.full_path(path);
            let (code, printed) = match sandbox.capabilities().isolates_programs {
                true => self.in_fork(sandbox, state, &path),
                false => self.in_copy(sandbox, files, &path),
            }?;
            sandbox.engine.reporter.check_cancelled()?;
            let failed = |why: &str| {
                Err(Error::new(
                    ErrorKind::Check,
                    format!("the diff driver {} failed on {path} at {state}: {why}", self.name),
                ))
            };
            match code {
                _ if printed.timed_out => failed("it took too long"),
                _ if printed.stdout.len() > MAX_TEXT_BYTES => failed("it printed too much to compare"),
                0 => Ok(printed.stdout.into_bytes()),
                _ => failed(&format!(
                    "exit code {code}. {}",
                    Printed { stdout: String::new(), ..printed }.ending().replace('\n', " ")
                )),
            }
        };
        sandbox.engine.reporter.step(&format!("running the diff driver {}", self.name), 0, None)?;
        let [old, new] = diff.sides();
        let old = self
            .is_ready(old, &diff.full_path(file.source()))?
            .then(|| text(file.source(), old, &diff.from))
            .transpose()?;
        let new = self
            .is_ready(new, &diff.full_path(&file.path))?
            .then(|| text(&file.path, new, &diff.to))
            .transpose()?;
        Ok(ContentDiff::of_converted(&self.name, [old, new], options))
    }

    /// Whether `files` has something at `path` for this driver to read.
    fn is_ready(&self, files: &Files, path: &TreePath) -> Result<bool> {
        let is_named = self.patterns.matched(path.relative(), true).is_ignore();
        let wanted = self
            .marker
            .as_ref()
            .filter(|_| !is_named)
            .map_or_else(|| path.clone(), |marker| path.below(marker));
        Ok(files.find(&wanted, false)?.is_some())
    }

    fn arguments(&self, path: &Path) -> [OsString; 4] {
        ["-c".into(), (&self.script).into(), (&self.name).into(), path.into()]
    }

    fn in_fork(&self, sandbox: &Sandbox, state: &str, path: &TreePath) -> Result<(i32, Printed)> {
        let saved = sandbox.resolve_moment(state, &TimeZone::UTC)?.checkpoint();
        let number = saved.map_or_else(|| save_changes(sandbox).map(|saved| saved.id.number()), Ok)?;
        let fork = Throwaway::offline_fork(sandbox, "diff", number)?;
        let argv = ["sh".into()].into_iter().chain(self.arguments(host_path(path.as_bytes())));
        let exec = Exec {
            checkpoint: false,
            user: sandbox.capabilities().saves_system_files.then(|| "0".to_owned()),
            ..Exec::new(argv)
        };
        let (finished, printed) = exec_keeping(&fork, &exec, &[], TIME_LIMIT, MAX_TEXT_BYTES)?;
        Ok((finished.exit_code.unwrap_or(1), printed))
    }

    fn in_copy(&self, sandbox: &Sandbox, files: &Files, path: &TreePath) -> Result<(i32, Printed)> {
        const SCRATCH: &str = ".belay-scratch";
        let (copy, action) = (FolderCopy::empty(sandbox)?, "copy a path for its diff driver");
        let make_directory = |path: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(copy.files().join(path)).doing(action)
        };
        make_directory(SCRATCH.as_ref())?;
        make_directory(path.parent().unwrap_or_default().relative())?;
        // Links are left out and nothing is executable, so a driver reads only this data.
        files.walk(path, &mut |path, node| {
            sandbox.engine.reporter.check_cancelled()?;
            match node.kind {
                _ if node.left_out.is_some() => return Ok(false),
                FileKind::Dir => make_directory(path.relative())?,
                FileKind::File => {
                    let mut target = File::create_new(copy.files().join(path.relative())).doing(action)?;
                    std::io::copy(&mut files.open(node)?, &mut target).doing(action)?;
                }
                FileKind::Symlink | FileKind::Other => {}
            }
            Ok(true)
        })?;
        let (mut command, scratch) = (Command::new("/bin/sh"), copy.root().join(SCRATCH));
        command.args(self.arguments(&copy.root().join(path.relative()))).env_clear();
        command
            .env("PATH", &sandbox.engine.host.search_path)
            .env("LANG", "C.UTF-8")
            .env("TMPDIR", &scratch)
            .env("HOME", &scratch);
        copy.enclose(&mut command, "".as_ref(), Reach::Sealed)?;
        check_isolated(on_host(&sandbox.engine, command, &[], TIME_LIMIT, MAX_TEXT_BYTES))?
            .doing("run the diff driver")
    }
}
