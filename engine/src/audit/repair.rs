//! Salvages damaged packs, takes what they lost from the live folders, and only then gives up the rest.
//!
//! Each step leaves a store that is no worse, so a repair that is killed can be run again.

use std::path::PathBuf;

use serde::Serialize;
use serde_json::json;

use super::Judge;
use crate::engine::Engine;
use crate::error::{ErrorKind, Result};
use crate::folder::{self, Base, Mender, Scans};
use crate::log::{self, Event, LogKind};
use crate::names::CheckpointId;
use crate::sandbox::Sandbox;
use crate::store::Writer;
use crate::timeline::State;

#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// Where the damaged packs are kept.
    pub set_aside: Vec<String>,
    pub lost: Vec<Loss>,
}

/// What a checkpoint no longer has. All else in it can be restored.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Loss {
    pub checkpoint: CheckpointId,
    pub paths: Vec<String>,
    /// The machine boots from its disk.
    pub memory: bool,
}

impl Engine {
    /// No checkpoint is removed. A machine's disk cannot be mended, and stays as it is.
    pub fn repair(&self) -> Result<Repair> {
        let (store, reporter) = (&*self.store, &*self.reporter);
        let harmed = store.lease(reporter).and_then(|_lease| store.survey(reporter))?.harmed;
        // Until the caches are gone, no checkpoint may be taken: they vouch for objects that are lost.
        let mut sandboxes = self.sandboxes()?;
        sandboxes.sort_by_key(|sandbox| sandbox.id);
        let _locks = sandboxes.iter().map(Sandbox::lock).collect::<Result<Vec<_>>>()?;
        for sandbox in &sandboxes {
            store.write(|db| Base::clear_all(db, sandbox.id))?;
            folder::remove_caches(sandbox)?;
        }
        let kept: Vec<Option<PathBuf>> =
            harmed.iter().map(|(path, _)| store.salvage(path, reporter)).collect::<Result<_>>()?;
        let set_aside = kept.iter().flatten().map(|path| path.display().to_string()).collect();

        let _lease = store.lease(reporter)?;
        for sandbox in &sandboxes {
            let writer = Writer::new(store, reporter)?;
            match Scans::first(self, &sandbox.name, &sandbox.spec, &writer) {
                Err(error) if error.kind() == ErrorKind::FolderGone => reporter.notice(&error.to_string()),
                scans => scans.and_then(|_| writer.commit(|_, _| Ok(())))?,
            }
        }
        let mut judge = Judge::new(self)?;
        let lost =
            sandboxes.iter().map(|sandbox| sandbox.give_up_lost(&mut judge)).collect::<Result<Vec<_>>>()?;
        Ok(Repair { set_aside, lost: lost.concat() })
    }
}

impl Sandbox {
    fn give_up_lost(&self, judge: &mut Judge) -> Result<Vec<Loss>> {
        let (store, mut damaged) = (&*self.engine.store, Vec::new());
        for (number, mut state) in self.states()? {
            if !judge.is_whole(|live| state.mark(store, live))? {
                let mut is_memory_lost = false;
                if let State::Machine(machine) = &mut state {
                    is_memory_lost = !judge.is_whole(|live| machine.mark_memory(store, live))?;
                    is_memory_lost.then(|| machine.lose_memory());
                }
                damaged.push((number, state, is_memory_lost));
            }
        }
        let writer = Writer::unlimited(store, &*self.engine.reporter)?;
        let (mut mender, mut mended, mut losses) =
            (Mender::new(store, &judge.survey, &writer), Vec::new(), Vec::new());
        for (number, state, memory) in damaged {
            let (mut snapshots, mut paths) = (Vec::new(), Vec::new());
            for folder in self.spec.folders() {
                let (snapshot, lost) = mender.snapshot(state.snapshot(folder.slot)?)?;
                snapshots.push(snapshot);
                paths.extend(lost.iter().map(|path| folder.place.below(path).to_string()));
            }
            if memory || !paths.is_empty() {
                mended.push((number, state.with_snapshots(&snapshots)));
                losses.push(Loss { checkpoint: self.name.checkpoint(number), paths, memory });
            }
        }
        if !mended.is_empty() {
            writer.commit(|db, _| {
                self.replace_states(db, &mended)?;
                let details = json!({"count": mended.len()});
                log::append(db, self.id, Event::new(LogKind::Repair, &self.engine.host.actor, details))
            })?;
        }
        Ok(losses)
    }
}
