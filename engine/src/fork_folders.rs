//! Creates the host directories of a fork or an import.

use std::fs;
use std::fs::File;
use std::path::{Path, PathBuf};

use belay_backends::container::spec::LAYER;
use belay_backends::kinds::Spec;
use belay_base::error::{Context, Error, Result};
use belay_base::names::{SandboxName, random};
use belay_history::restore::write_copy::write_copy;
use belay_history::sandbox::{Engine, PRIVATE_COPIES};
use belay_history::state::State;
use belay_history::tracked::{FolderSpec, Tracked};
use belay_history::unfinished_folder::{Claim, clear_abandoned_claims};
use belay_store::{Hash, private_directory};

/// The new host directories of a fork or an import. Dropping this deletes them, unless `keep` was called.
pub struct Copies<'a> {
    engine: &'a Engine,
    /// The directory that the user chose. With `None`, the copies go into the store.
    chosen: Option<PathBuf>,
    /// The original directories. The copies must not lie inside them, or inside the store.
    originals: Vec<PathBuf>,
    /// The claim on each new directory, and a lock that keeps other forks and imports out of it.
    made: Vec<(Claim<'a>, File)>,
}

impl<'a> Copies<'a> {
    /// Checks the destination, so that a bad one is refused before any slow work begins.
    pub fn plan(
        engine: &'a Engine,
        spec: &Spec,
        chosen: Option<PathBuf>,
        originals: Vec<PathBuf>,
    ) -> Result<Self> {
        if spec.backend().folders().is_empty() && chosen.is_some() {
            return Err(Error::usage("that machine has no mounts to copy")
                .with_flag_hint("leave --folder out", "give no directory"));
        }
        clear_abandoned_claims(engine)?;
        let copies = Self { engine, chosen, originals, made: Vec::new() };
        copies.chosen.iter().try_for_each(|path| copies.check(path)).map(|()| copies)
    }

    /// Writes copies of the host directories in `state`, and points `spec` at the copies.
    pub fn make(&mut self, name: &SandboxName, spec: &mut Spec, state: &State) -> Result<()> {
        let (engine, folders) = (self.engine, spec.backend().folders());
        if folders.is_empty() {
            return Ok(());
        }
        let (private, own) =
            (engine.store.directory().join(PRIVATE_COPIES), format!("{name}-{}", hex::encode(random::<4>())));
        private_directory(&private)?;
        // A container's layer is always in the store.
        let (in_store, chosen): (Vec<_>, Vec<_>) =
            folders.into_iter().partition(|folder| self.chosen.is_none() || folder.is_layer());
        spec.set_private_copies((!in_store.is_empty()).then(|| own.clone()));
        for (top, folders) in [(Some(private.join(&own)), in_store), (self.chosen.clone(), chosen)] {
            top.filter(|_| !folders.is_empty())
                .map_or(Ok(()), |top| self.copy(top, &folders, spec, state))?;
        }
        Ok(())
    }

    fn copy(&mut self, top: PathBuf, folders: &[Tracked], spec: &mut Spec, state: &State) -> Result<()> {
        let engine = self.engine;
        let source = |folder: &Tracked| {
            let place = match folders.len() {
                _ if folder.is_layer() => Path::new(LAYER),
                1 => Path::new(""),
                _ => folder.place.relative(),
            };
            Ok((place.to_owned(), state.snapshot(folder.index)?))
        };
        let sources = folders.iter().map(source).collect::<Result<Vec<_>>>()?;
        let top = self.claim(top, &sources)?;
        for (folder, (place, _)) in folders.iter().zip(&sources) {
            let path = PathBuf::from_iter(top.components().chain(place.components()));
            fs::create_dir_all(&path).doing(format_args!("create {}", path.display()))?;
            let notes = write_copy(
                engine,
                folder,
                &folder.on_disk(&engine.store, state)?,
                &path,
                !spec.backend().capabilities().isolates_programs,
            )?;
            notes.iter().for_each(|note| engine.reporter.notice(note));
            spec.set_folder(folder.index, FolderSpec { repository: None, ..folder.spec.with_root(&path)? });
        }
        Ok(())
    }

    pub fn keep(self) {
        self.made.into_iter().for_each(|(claim, _)| claim.keep());
    }

    /// Creates, locks and claims the destination. It is checked again once it is locked, because only then is it
    /// certain which directory `path` leads to.
    fn claim(&mut self, path: PathBuf, sources: &[(PathBuf, Hash)]) -> Result<PathBuf> {
        let is_chosen = self.chosen.as_ref() == Some(&path);
        let check = |path: &Path| if is_chosen { self.check(path) } else { Ok(()) };
        check(&path)?;
        let (mut claim, action) =
            (Claim::new(self.engine, &path, sources)?, format!("create {}", path.display()));
        let path = fs::create_dir_all(&path).and_then(|()| path.canonicalize()).doing(&action)?;
        let lock = File::open(&path).doing(&action)?;
        // Some filesystems have no locks. The check below still works there, unless two processes race.
        let _ = lock.lock();
        check(&path)?;
        claim.take(&lock)?;
        self.made.push((claim, lock));
        Ok(path)
    }

    fn check(&self, path: &Path) -> Result<()> {
        let refuse = |why: &str| {
            Err(Error::usage(format!("{} {why}", path.display()))
                .with_flag_hint("give a new directory with --folder", "give the fork another name"))
        };
        let (real, store) = (belay_base::path::resolved(path), self.engine.store.directory());
        match fs::read_dir(path).map(|mut entries| entries.next().is_none()) {
            _ if real.starts_with(store) => refuse("lies inside belay's store"),
            _ if self.originals.iter().any(|root| real.starts_with(root)) => {
                refuse("lies inside the original")
            }
            Ok(true) => Ok(()),
            _ if path.symlink_metadata().is_ok() => refuse("exists, and is not an empty directory"),
            _ => Ok(()),
        }
    }
}
