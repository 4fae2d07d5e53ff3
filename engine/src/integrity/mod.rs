//! Checks the whole store, and lists what is damaged. [`repair`] then recovers what it can.

pub mod repair;

use belay_base::error::{ErrorKind, Result};
use belay_base::names::CheckpointId;
use belay_history::sandbox::{Engine, Sandbox};
use belay_store::{DamagedPack, Harm, Live, Survey};
pub use repair::{Loss, Repair};
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    pub ok: bool,
    /// How many packs were checked.
    pub packs: usize,
    pub checkpoints: usize,
    pub problems: Vec<Problem>,
    /// The checkpoints that cannot be fully restored.
    pub affected: Vec<CheckpointId>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Problem {
    pub kind: ProblemKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    MissingPack,
    CutPack,
    AlteredPack,
    StrayPack,
    Catalog,
    Log,
    Image,
}

/// Checks the store. Reads every byte, and changes nothing.
pub fn audit(engine: &Engine) -> Result<Audit> {
    let _held = engine.store.hold_packs(&*engine.reporter)?;
    let mut judge = Judge::new(engine)?;
    let mut audit = Audit { packs: judge.survey.packs, ..Audit::default() };
    engine
        .store
        .catalog_problems()?
        .iter()
        .for_each(|text| audit.add(ProblemKind::Catalog, format!("catalog.db: {text}")));
    for DamagedPack { path, harm, .. } in &judge.survey.harmed {
        let (kind, what) = match harm {
            Harm::Missing => (ProblemKind::MissingPack, "is missing".to_owned()),
            Harm::Stray => (ProblemKind::StrayPack, "is not in the catalog".to_owned()),
            Harm::Cut => (ProblemKind::CutPack, "is cut short, or its end is damaged".to_owned()),
            Harm::Altered(count) => {
                (ProblemKind::AlteredPack, format!("is altered in {count} of its objects"))
            }
        };
        audit.add(kind, format!("{} {what}", path.display()));
    }
    if !judge.is_whole(|live| (engine.wiring.mark_images)(&engine.store, live))? {
        audit.add(
            ProblemKind::Image,
            "an image is damaged; `belay image rm` and `belay setup` get it anew".to_owned(),
        );
    }
    for sandbox in engine.sandboxes()? {
        match audit_sandbox(&sandbox, &mut judge, &mut audit) {
            Err(error) if error.kind() == ErrorKind::UnknownSandbox => {}
            audited => audited?,
        }
    }
    Ok(Audit { ok: audit.problems.is_empty() && audit.affected.is_empty(), ..audit })
}

impl Audit {
    fn add(&mut self, kind: ProblemKind, message: String) {
        self.problems.push(Problem { kind, message });
    }
}

fn audit_sandbox(sandbox: &Sandbox, judge: &mut Judge, audit: &mut Audit) -> Result<()> {
    let (store, name) = (&*sandbox.engine.store, &sandbox.name);
    for (number, state) in sandbox.states()? {
        sandbox.engine.reporter.step("checking checkpoints", audit.checkpoints as u64, None)?;
        audit.checkpoints += 1;
        if !judge.is_whole(|live| state.mark(store, live))? {
            audit.affected.push(name.checkpoint(number));
        }
    }
    if !judge.is_whole(|live| sandbox.backend.mark(store, live))? {
        audit.add(ProblemKind::Image, format!("the image or kernel of {name} is damaged"));
    }
    if let Some(problem) = sandbox.verify_log(None)?.problem {
        audit.add(ProblemKind::Log, format!("the log of {name}: {problem}"));
    }
    Ok(())
}

/// Decides whether all the data of a checkpoint or an image can be read. The caller holds
/// [`hold_packs`](belay_store::Store::hold_packs).
struct Judge<'a> {
    engine: &'a Engine,
    survey: Survey,
    whole: Live,
}

impl<'a> Judge<'a> {
    fn new(engine: &'a Engine) -> Result<Self> {
        Ok(Self { engine, survey: engine.store.survey(&*engine.reporter)?, whole: Live::default() })
    }

    fn is_whole(&mut self, mark: impl FnOnce(&mut Live) -> Result<()>) -> Result<bool> {
        self.whole.attempt(|hash| self.survey.can_read(&self.engine.store, hash), mark)
    }
}
