//! Runs a program in a throwaway copy of a folder: a check, a diff driver, or a shell in the past.
//!
//! Scripts, links and Python environments hold absolute paths, which would lead the program to the live files. So it runs
//! in its own namespaces, in which the copy is mounted over the folder.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use belay_backends::container::apparmor::advice_on_namespaces;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::random;
use belay_base::sys::abilities::Ability;
pub use belay_base::sys::copies::Reach;
use belay_base::sys::copies::{NOT_ISOLATED, enclose};
use belay_history::restore::write_copy::write_copy;
use belay_history::sandbox::Sandbox;
use belay_store::lock::{Access, Lock};
use belay_store::{Store, at, private_directory};
use belay_tree::handles;
use rustix::io::Errno;

/// A directory that stands in for a folder, and is deleted on drop.
pub struct FolderCopy {
    scratch: Scratch,
    root: PathBuf,
}

impl FolderCopy {
    pub fn empty(sandbox: &Sandbox) -> Result<Self> {
        Ability::FolderCopies.check()?;
        let root = sandbox.current()?.folders()[0].spec.root.path().to_owned();
        Ok(Self { scratch: Scratch::new(&sandbox.engine.store)?, root })
    }

    /// Copies checkpoint `number`. Also returns notes for the user on what was not copied.
    pub fn of(sandbox: &Sandbox, number: CheckpointNumber) -> Result<(Self, Vec<String>)> {
        let (engine, folder, copy) =
            (&sandbox.engine, sandbox.current()?.folders().remove(0), Self::empty(sandbox)?);
        let _lease = engine.store.lease(&*engine.reporter)?;
        let notes = write_copy(
            engine,
            &folder,
            &folder.view(&engine.store, &sandbox.state(number)?)?,
            &copy.files(),
            false,
        )?;
        Ok((copy, notes))
    }

    /// Where the copy is, as seen from outside.
    pub fn files(&self) -> PathBuf {
        self.scratch.files()
    }

    /// Where the copy is, as its programs see it.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Makes `command` run in the copy, in `workdir`. Pass any error from starting it to [`check_isolated`].
    pub fn enclose(&self, command: &mut Command, workdir: &Path, reach: Reach) -> Result<()> {
        // A belay in there, such as a shell's recorder, would take the copy for the live folder. So it finds no store.
        command.env("PWD", self.root.join(workdir)).env("BELAY_HOME", self.scratch.path.join("store"));
        enclose(command, [&self.files(), &self.root, &self.root.join(workdir)], reach)
            .doing("isolate the copy")
    }
}

/// Fails if `outcome` is the error of a program that could not be isolated, and so was not started.
pub fn check_isolated<T>(outcome: io::Result<T>) -> Result<io::Result<T>> {
    match outcome {
        Err(error) if Errno::from_io_error(&error) == Some(NOT_ISOLATED) => Err(not_isolated()),
        outcome => Ok(outcome),
    }
}

/// An AppArmor profile that lets `program` create user namespaces, and changes nothing else for it.
pub fn apparmor_profile(program: &Path) -> String {
    let path = program.display().to_string().replace('\\', r"\\").replace('"', "\\\"");
    format!(
        "abi <abi/4.0>,\ninclude <tunables/global>\n\nprofile belay \"{path}\" flags=(unconfined) {{\n  userns,\n}}\n"
    )
}

/// Tests whether this host can isolate a check from the live folder.
pub fn probe_isolation() -> Result<()> {
    Ability::FolderCopies.check()?;
    let (root, mut command) = (std::env::temp_dir(), Command::new("/bin/sh"));
    enclose(&mut command, [root.as_path(); 3], Reach::Files).doing("isolate a check")?;
    command.args(["-c", ":"]).status().map(drop).map_err(|_| not_isolated())
}

fn not_isolated() -> Error {
    Error::new(
        ErrorKind::Check,
        "there are no user namespaces here to keep a copy apart from the live folder",
    )
    .with_hint(advice_on_namespaces())
}

/// A directory in the store that is deleted on drop. If its process is killed, the next `Scratch::new` deletes it.
struct Scratch {
    path: PathBuf,
    _lock: Lock,
}

impl Scratch {
    fn new(store: &Store) -> Result<Self> {
        let parent = store.directory().join("checks");
        private_directory(&parent)?;
        let _alone =
            Lock::take(&store.lock_path("checks"), Access::Exclusive, &belay_base::progress::Silent)?;
        for path in std::fs::read_dir(&parent).map_err(at(&parent))?.flatten().map(|entry| entry.path()) {
            // An error is ignored, since the directory's owner may be deleting it at this moment.
            if let Ok(Some(lock)) = Lock::try_take(&path.join("lock"), Access::Exclusive) {
                drop(Self { path, _lock: lock });
            }
        }
        let path = parent.join(hex::encode(random::<8>()));
        private_directory(&path.join("files"))?;
        Ok(Self {
            _lock: Lock::take(&path.join("lock"), Access::Exclusive, &belay_base::progress::Silent)?,
            path,
        })
    }

    fn files(&self) -> PathBuf {
        self.path.join("files")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = handles::remove_tree(&self.path);
    }
}
