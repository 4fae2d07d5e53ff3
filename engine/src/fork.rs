//! A new sandbox from a checkpoint of another.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result};
use crate::folder::{self, handles};
use crate::machine;
use crate::names::{SandboxName, random};
use crate::sandbox::{Sandbox, Spec, check_name_is_free};
use crate::store::{Writer, private_directory};
use crate::timeline::{Cause, Draft, Moment};

/// Below the store: the copies of mounts that belong to forks.
const COPIES: &str = "mounts";

/// A directory that this fork made. Unless it is kept, it is deleted again.
struct Fresh {
    path: PathBuf,
    existed: bool,
    is_kept: bool,
    /// Against another fork to the same place.
    _lock: File,
}

impl Sandbox {
    /// Makes sandbox `name` from `from`. A machine's fork runs, with its processes and with copies of its mounts.
    ///
    /// The files go to `directory`, which must be new or empty. By default a folder's go beside it, and a
    /// machine's are kept in the store and removed with the fork.
    pub fn fork(&self, name: &SandboxName, from: Moment, directory: Option<&Path>) -> Result<Self> {
        let (engine, mut spec) = (&self.engine, Spec::clone(&self.current()?.spec));
        engine.store.read(|db| check_name_is_free(db, name))?;
        let folders = spec.folders();
        if folders.is_empty() && directory.is_some() {
            return Err(
                Error::usage(format!("{} has no mounts to copy", self.name)).with_hint("leave --folder out")
            );
        }
        let beside = self.folder().map(|root| root.with_file_name(name.as_str()));
        let chosen = directory.map(Path::to_owned).or(beside);
        chosen.iter().try_for_each(|path| self.check_destination(path))?;
        let number = match from {
            Moment::Checkpoint(number) => number,
            Moment::Now => self.save_as_it_is(&Draft::new(Cause::Command, &engine.host.actor))?.id.number(),
        };
        // The original may be removed meanwhile, and an open writer keeps its objects from being collected.
        let _lease = Writer::new(&engine.store, &*engine.reporter)?;
        let state = self.state(number)?;

        let copies = format!("{name}-{}", hex::encode(random::<4>()));
        let own = engine.store.directory().join(COPIES).join(&copies);
        if let Spec::Machine(machine) = &mut spec {
            machine.published.clear();
            machine.copies = (chosen.is_none() && !folders.is_empty()).then_some(copies);
            private_directory(&engine.store.directory().join(COPIES))?;
        }
        let mut fresh = (!folders.is_empty())
            .then(|| self.claim(chosen.as_ref().unwrap_or(&own), chosen.is_some()))
            .transpose()?;
        for (folder, top) in
            folders.iter().flat_map(|folder| fresh.iter().map(move |top| (folder, &top.path)))
        {
            let path = if folders.len() == 1 { top.clone() } else { top.join(folder.place.relative()) };
            fs::create_dir_all(&path).doing(format_args!("create {}", path.display()))?;
            let notes = folder::duplicate(engine, folder, &folder.view(&engine.store, &state)?, &path)?;
            notes.iter().for_each(|note| engine.reporter.notice(note));
            spec.set_folder(folder.slot, folder.spec.with_root(&path)?);
        }
        let fork = engine.register(
            name,
            &spec,
            &state,
            Some(format!("fork of {}", self.name.checkpoint(number))),
        )?;
        if fork.folder().is_none() {
            machine::start_new(&fork).map_err(|error| error.within(format_args!("{name} did not start")))?;
        }
        fresh.iter_mut().for_each(|fresh| fresh.is_kept = true);
        Ok(fork)
    }

    /// The directory is checked once it exists and is locked: only then is it sure which one a path means.
    fn claim(&self, path: &Path, is_users: bool) -> Result<Fresh> {
        let (existed, action) = (path.exists(), format!("create {}", path.display()));
        let path = fs::create_dir_all(path).and_then(|()| path.canonicalize()).doing(&action)?;
        let lock = File::open(&path).doing(&action)?;
        // Some filesystems have no locks, and the check still holds there but for a race.
        let _ = lock.lock();
        if is_users {
            self.check_destination(&path)?;
        }
        Ok(Fresh { path, existed, is_kept: false, _lock: lock })
    }

    fn check_destination(&self, path: &Path) -> Result<()> {
        let refuse = |why: &str| {
            Err(Error::usage(format!("{} {why}", path.display()))
                .with_hint("give a new directory with --folder"))
        };
        let real = crate::path::resolved(path);
        let store = self.engine.store.directory().to_owned();
        match fs::read_dir(path).map(|mut entries| entries.next().is_none()) {
            _ if self.host_paths().iter().chain([&store]).any(|root| real.starts_with(root)) => {
                refuse("lies inside the original, or inside belay's store")
            }
            Ok(true) => Ok(()),
            _ if path.symlink_metadata().is_ok() => refuse("exists, and is not an empty directory"),
            _ => Ok(()),
        }
    }

    /// The directory of a fork's private copies of its mounts, which goes when the fork does.
    pub fn private_copies(&self) -> Option<PathBuf> {
        let Spec::Machine(machine) = &*self.spec else { return None };
        Some(self.engine.store.directory().join(COPIES).join(machine.copies.as_ref()?))
    }
}

impl Drop for Fresh {
    fn drop(&mut self) {
        // The failure that led here is the one to report.
        if !self.is_kept && handles::remove_tree(&self.path).is_ok() && self.existed {
            let _ = fs::create_dir(&self.path);
        }
    }
}
