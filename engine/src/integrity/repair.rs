//! Repairs the store: salvages damaged packs, recovers lost data from the live sandboxes, and only then removes what is
//! still missing from the checkpoints.
//!
//! No stage leaves the store worse than before, so a repair that is killed can be run again.

use belay_base::error::{ErrorKind, Result};
use belay_base::names::CheckpointId;
use belay_catalog::log::{Event, LogKind};
use belay_directory::mend::Mender;
use belay_history::sandbox::{Engine, Locked, Sandbox};
use belay_history::scan;
use belay_history::scan::Scans;
use belay_store::Writer;
use serde::Serialize;
use serde_json::json;

use super::Judge;

const MAX_NAMED: usize = 5;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Repair {
    /// The paths that the damaged packs were moved to.
    pub set_aside: Vec<String>,
    pub lost: Vec<Loss>,
}

/// What a checkpoint has lost. Everything else in the checkpoint can be restored.
#[derive(Clone, Debug, Serialize)]
pub struct Loss {
    pub checkpoint: CheckpointId,
    pub paths: Vec<String>,
    /// Whether a machine's memory was lost. The machine then boots from its disk.
    pub memory: bool,
}

/// Repairs the store without removing any checkpoint. A machine's disk cannot be repaired, and stays as it is.
pub fn repair(engine: &Engine) -> Result<Repair> {
    let (store, reporter) = (&*engine.store, &*engine.reporter);
    // Block all checkpoints until the caches are deleted, because the caches treat lost objects as still stored.
    let mut sandboxes = engine.sandboxes()?;
    sandboxes.sort_by_key(|sandbox| sandbox.id);
    let locked = sandboxes.iter().map(Sandbox::lock_even_mirror).collect::<Result<Vec<_>>>()?;
    for sandbox in &sandboxes {
        store.write(|db| sandbox.rows(db).set_watch_bases(&[]))?;
        scan::remove_caches(sandbox)?;
    }
    let _held = store.hold_packs(reporter)?;
    let (mut judge, mut repair) = (Judge::new(engine)?, Repair::default());
    for harmed in &judge.survey.harmed {
        repair.set_aside.extend(store.salvage(harmed, reporter)?.map(|path| path.display().to_string()));
    }
    let mut reached = Vec::new();
    // The next pull fetches what a mirror has lost.
    for sandbox in locked.iter().filter(|sandbox| sandbox.mirror.is_none()) {
        match store_what_is_live(sandbox) {
            Ok(()) => reached.push(sandbox),
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            Err(error) => reporter.notice(&format!(
                "{} is left as it is, since it may still have what was lost: {error}; {}",
                sandbox.name,
                error.hint().unwrap_or_else(|| "repair again once it can be read".to_owned())
            )),
        }
    }
    for sandbox in reached {
        repair.lost.extend(give_up_lost(sandbox, &mut judge)?);
    }
    Ok(repair)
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

/// Stores the sandbox's folders, and a running machine's memory, again without relying on any earlier checkpoint.
fn store_what_is_live(sandbox: &Locked) -> Result<()> {
    sandbox.with_supervisor(|supervisor| supervisor.save_anew())?;
    sandbox.folders().iter().try_for_each(|folder| folder.check_reach(&sandbox.name))?;
    let writer = Writer::for_repair(&sandbox.engine.store, &*sandbox.engine.reporter)?;
    Scans::first(&sandbox.engine, &sandbox.name, &*sandbox.backend, None, &writer)?;
    writer.commit(|_, _| Ok(()))
}

fn give_up_lost(sandbox: &Sandbox, judge: &mut Judge) -> Result<Vec<Loss>> {
    let (store, mut damaged) = (&*sandbox.engine.store, Vec::new());
    for (number, state) in sandbox.states()? {
        if !judge.is_whole(|live| state.mark(store, live))? {
            let lost = match state.memory() {
                Some(memory) if !judge.is_whole(|live| memory.mark_memory(store, live))? => {
                    Some(memory.without_memory())
                }
                _ => None,
            };
            let is_memory_lost = lost.is_some();
            damaged.push((number, lost.unwrap_or(state), is_memory_lost));
        }
    }
    let writer = Writer::unlimited(store, &*sandbox.engine.reporter)?;
    let (mut mender, mut mended, mut losses) =
        (Mender::new(store, &judge.survey, &writer), Vec::new(), Vec::new());
    for (number, state, memory) in damaged {
        let (mut snapshots, mut paths) = (Vec::new(), Vec::new());
        for folder in sandbox.directories().into_iter().take(state.snapshots().len()) {
            let (snapshot, lost) = mender.snapshot(state.snapshot(folder.index)?)?;
            snapshots.push(snapshot);
            paths.extend(lost.iter().map(|path| folder.place.below(path).to_string()));
        }
        if memory || !paths.is_empty() {
            mended.push((number, state.with_snapshots(&snapshots)));
            losses.push(Loss { checkpoint: sandbox.name.checkpoint(number), paths, memory });
        }
    }
    if !mended.is_empty() {
        writer.commit(|db, _| {
            let rows = sandbox.rows(db);
            mended.iter().try_for_each(|(number, state)| rows.replace_state(*number, &state.to_json()))?;
            for loss in &losses {
                rows.add_warning(loss.checkpoint.number(), &format!("lost to damage: {}", loss.in_words()))?;
            }
            let details = json!({"count": mended.len()});
            rows.log(Event::new(LogKind::Repair, &sandbox.engine.host.actor, details))
        })?;
    }
    Ok(losses)
}
