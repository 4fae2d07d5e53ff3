//! Repairs the store: salvages damaged packs, recovers lost data from the live sandboxes, and only then removes what is
//! still missing from the checkpoints.
//!
//! No stage leaves the store worse than before, so a repair that is killed can be run again.

use belay_base::error::{ErrorKind, Result};
use belay_base::names::CheckpointId;
use belay_directory::mend::Mender;
use belay_store::Writer;
use serde::Serialize;
use serde_json::json;

use super::Judge;
use crate::engine::Engine;
use crate::folder::{
    Scans, {self},
};
use crate::log::{
    Event, LogKind, {self},
};
use crate::machine;
use crate::sandbox::Sandbox;
use crate::timeline::State;

const MAX_NAMED: usize = 5;

#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// The paths that the damaged packs were moved to.
    pub set_aside: Vec<String>,
    pub lost: Vec<Loss>,
}

/// What a checkpoint has lost. Everything else in the checkpoint can be restored.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Loss {
    pub checkpoint: CheckpointId,
    pub paths: Vec<String>,
    /// Whether a machine's memory was lost. The machine then boots from its disk.
    pub memory: bool,
}

impl Engine {
    /// Repairs the store without removing any checkpoint. A machine's disk cannot be repaired, and stays as it is.
    pub fn repair(&self) -> Result<Repair> {
        let (store, reporter) = (&*self.store, &*self.reporter);
        // Block all checkpoints until the caches are deleted, because the caches treat lost objects as still stored.
        let mut sandboxes = self.sandboxes()?;
        sandboxes.sort_by_key(|sandbox| sandbox.id);
        let _locks = sandboxes.iter().map(Sandbox::lock).collect::<Result<Vec<_>>>()?;
        for sandbox in &sandboxes {
            store.write(|db| crate::folder::set_watch_bases(db, sandbox.id, &[]))?;
            folder::remove_caches(sandbox)?;
        }
        let _held = store.hold_packs(reporter)?;
        let (mut judge, mut repair) = (Judge::new(self)?, Repair::default());
        for harmed in &judge.survey.harmed {
            repair.set_aside.extend(store.salvage(harmed, reporter)?.map(|path| path.display().to_string()));
        }
        let mut reached = Vec::new();
        for sandbox in &sandboxes {
            match sandbox.store_what_is_live() {
                Ok(()) => reached.push(sandbox),
                Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                Err(error) => reporter.notice(&format!(
                    "{} is left as it is, since it may still have what was lost: {error}; {}",
                    sandbox.name,
                    error.hint().unwrap_or("repair again once it can be read")
                )),
            }
        }
        for sandbox in reached {
            repair.lost.extend(sandbox.give_up_lost(&mut judge)?);
        }
        Ok(repair)
    }
}

impl Loss {
    /// Lists the loss, such as "a, b, 3 more, the machine's memory".
    pub fn in_words(&self) -> String {
        let named = self.paths.iter().take(MAX_NAMED).cloned();
        let more = (self.paths.len() > MAX_NAMED).then(|| format!("{} more", self.paths.len() - MAX_NAMED));
        let memory = self.memory.then(|| "the machine's memory".to_owned());
        Vec::from_iter(named.chain(more).chain(memory)).join(", ")
    }
}

impl Sandbox {
    /// Stores the sandbox's folders, and a running machine's memory, again without relying on any earlier checkpoint.
    fn store_what_is_live(&self) -> Result<()> {
        if self.folder().is_none() {
            machine::save_anew(self)?;
        }
        self.spec.folders().iter().try_for_each(|folder| folder.check_reach(&self.name))?;
        let writer = Writer::for_repair(&self.engine.store, &*self.engine.reporter)?;
        Scans::first(&self.engine, &self.name, &self.spec, &writer)?;
        writer.commit(|_, _| Ok(()))
    }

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
            for folder in self.spec.directories().into_iter().take(state.snapshots().len()) {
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
                for loss in &losses {
                    self.add_warning(
                        db,
                        loss.checkpoint.number(),
                        &format!("lost to damage: {}", loss.in_words()),
                    )?;
                }
                let details = json!({"count": mended.len()});
                log::append(db, self.id, Event::new(LogKind::Repair, &self.engine.host.actor, details))
            })?;
        }
        Ok(losses)
    }
}
