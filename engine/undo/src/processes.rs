//! What an undo or a rewind does to a container's processes, whose memory is in no checkpoint.
//!
//! It ends those that the undone steps started. It starts again those that `exec --detach` started, if they were killed
//! meanwhile or are using files that must be replaced. The others that were killed can only be named.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::sys::processes;
use belay_base::words::first_few;
use belay_catalog::moves::RewindOptions;
use belay_catalog::steps::Step;
use belay_history::detached;
use belay_history::residents::{Residents, is_same, mark_of};
use belay_history::restore::transition::{Transition, Writing};
use belay_history::sandbox::Sandbox;
use belay_wire::container::Resident;
use serde::Serialize;

use crate::change::Area;
use crate::history::History;
use crate::subject::Subject;

const LISTED: usize = 5;
const MAX_COMMAND: usize = 100;
const INIT: u32 = 1;
/// The programs that only run others or wait, among them those that agents put around their commands.
const WRAPPERS: [&str; 12] = [
    "sh",
    "bash",
    "dash",
    "zsh",
    "env",
    "nohup",
    "timeout",
    "sleep",
    "bwrap",
    "socat",
    "apply-seccomp",
    "codex-linux-sandbox",
];

/// How long a program that is started again may take to listen on its ports.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, Serialize)]
pub struct ProcessPlan {
    pub ended: Vec<Program>,
    pub restarted: Vec<Program>,
    /// The programs that were killed, and that belay cannot start again.
    pub lost: Vec<Program>,
    /// Every process to end, as the host knows it. This includes those of programs that are started again.
    #[serde(skip)]
    pub(crate) on_host: Vec<processes::Process>,
    /// The ids in the container of the processes that end for good.
    #[serde(skip)]
    pub(crate) gone: Vec<u32>,
    /// What these programs use among the things to change. They may write to it once more as they end.
    #[serde(skip)]
    pub(crate) served: Vec<(Area, Subject)>,
}

/// A process, which stands for its descendants too.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Program {
    pub pid: u32,
    pub command: String,
    pub ports: Vec<u16>,
    /// The step that started it, if that is known.
    pub step: Option<StepNumber>,
    /// Whether it is running, and is stopped only because it uses files that are replaced.
    #[serde(skip)]
    is_in_the_way: bool,
}

impl std::fmt::Display for Program {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "`{}`", belay_base::words::shortened(&self.command, MAX_COMMAND))?;
        if self.ports.is_empty() {
            Ok(())
        } else {
            write!(formatter, " (port {})", first_few(&self.ports, LISTED))
        }
    }
}

/// The topmost of `residents`, each with the ports of its descendants among them.
fn programs(residents: &[&Resident], step: impl Fn(&Resident) -> Option<StepNumber>) -> Vec<Program> {
    let top = |resident: &Resident| {
        let parent =
            |child: &&Resident| residents.iter().copied().find(|own| own.process.pid == child.parent);
        std::iter::successors(Some(resident), parent).take(residents.len()).last().map(|top| top.process.pid)
    };
    let program = |own: &&Resident| {
        let family = Vec::from_iter(residents.iter().filter(|other| top(other) == Some(own.process.pid)));
        // A shell that has started a server says less than the server.
        let is_wrapper = |command: &str| {
            command
                .split(' ')
                .next()
                .and_then(|path| path.rsplit('/').next())
                .is_some_and(|name| WRAPPERS.contains(&name))
        };
        let serving = family.iter().find(|member| !member.process.ports.is_empty());
        let telling = serving
            .or_else(|| family.iter().find(|member| !is_wrapper(&member.process.command)))
            .or(family.first())?;
        let ports = Vec::from_iter(BTreeSet::from_iter(
            family.iter().flat_map(|member| member.process.ports.clone()),
        ));
        Some(Program {
            pid: telling.process.pid,
            command: telling.process.command.clone(),
            ports,
            step: step(own),
            is_in_the_way: false,
        })
    };
    residents.iter().filter_map(program).collect()
}

impl ProcessPlan {
    pub fn is_empty(&self) -> bool {
        self.ended.is_empty() && self.restarted.is_empty() && self.lost.is_empty()
    }

    /// A sentence for each list that is not empty. `verbs` introduce what is ended, started again and lost.
    pub fn describe(&self, verbs: [&str; 3]) -> Vec<String> {
        let lists = verbs.into_iter().zip([&self.ended, &self.restarted, &self.lost]);
        lists
            .filter(|(_, list)| !list.is_empty())
            .map(|(verb, list)| format!("{verb} {}", first_few(list, LISTED)))
            .collect()
    }

    pub(crate) fn host_pids(&self) -> Vec<u32> {
        self.on_host.iter().map(|process| process.pid()).collect()
    }

    /// Adds what an earlier attempt at the same change has done.
    pub(crate) fn add_earlier(&mut self, earlier: &Self) {
        let ended = Vec::from_iter(
            earlier.ended.iter().filter(|own| self.ended.iter().all(|new| new.pid != own.pid)).cloned(),
        );
        let restarted = Vec::from_iter(
            earlier
                .restarted
                .iter()
                .filter(|own| self.restarted.iter().all(|new| new.step != own.step))
                .cloned(),
        );
        self.ended.extend(ended);
        self.restarted.extend(restarted);
    }

    /// Starts the programs again, and returns a warning for each that is not running afterwards. After a failed change,
    /// only those are started that the attempt has stopped. The caller must not hold the sandbox's lock.
    pub(crate) fn restart(&mut self, sandbox: &Sandbox, has_failed: bool) -> Vec<String> {
        let running = |step| {
            let all = Residents::of(sandbox).map(|own| own.all).unwrap_or_default();
            programs(&Vec::from_iter(all.iter().filter(|own| mark_of(own) == step)), |_| step)
        };
        let mut warnings = Vec::new();
        self.restarted.retain_mut(|program| {
            let Some(step) = program.step.filter(|_| program.is_in_the_way || !has_failed) else {
                return false;
            };
            let started =
                if running(Some(step)).is_empty() { detached::start_again(sandbox, step) } else { Ok(()) };
            let (deadline, mut now) = (Instant::now() + PATIENCE, running(Some(step)));
            let is_ready =
                |now: &[Program]| program.ports.is_empty() || now.iter().any(|own| !own.ports.is_empty());
            while !now.is_empty()
                && !is_ready(&now)
                && Instant::now() < deadline
                && !sandbox.engine.is_cancelled()
            {
                std::thread::sleep(Duration::from_millis(20));
                now = running(Some(step));
            }
            let why = started.map_or_else(
                |error| error.to_string(),
                |()| format!("`belay step show {} {step}` has its output", sandbox.name),
            );
            warnings.extend(now.is_empty().then(|| format!("{program} did not start again: {why}")));
            now.first().map(|now| program.pid = now.pid).is_some()
        });
        warnings
    }
}

/// What is being taken back, as far as it concerns processes.
#[derive(Clone, Copy)]
pub(crate) enum Reversal<'a> {
    Rewind(CheckpointNumber),
    Undo(&'a [Step]),
    /// These steps are brought back, and this checkpoint was saved before they were undone.
    Redo(&'a [Step], CheckpointNumber),
    /// Only some files change.
    Files,
}

/// Works out a [`ProcessPlan`].
pub(crate) struct ProcessPlanner<'a> {
    history: &'a History<'a>,
    residents: Residents,
    pub(crate) plan: ProcessPlan,
}

impl<'a> ProcessPlanner<'a> {
    /// Plans for the steps. The plan is empty unless the sandbox is a container.
    pub(crate) fn new(history: &'a History<'a>, reversal: Reversal) -> Result<Self> {
        let mut planner =
            Self { history, residents: Residents::of(history.sandbox)?, plan: ProcessPlan::default() };
        if history.sandbox.backend.container().is_none() {
            return Ok(planner);
        }
        let (ending, wanted): (Vec<StepNumber>, _) = match reversal {
            Reversal::Files => return Ok(planner),
            Reversal::Undo(steps) => {
                (steps.iter().map(|step| step.step).collect(), planner.killed_by(steps)?)
            }
            Reversal::Rewind(target) => {
                let then = planner.saved(target)?;
                (planner.steps_begun_since(target, &then), then)
            }
            Reversal::Redo(steps, saved) => {
                // A process that an agent's step has left has no mark.
                let was_ended = |own: &Resident| {
                    steps
                        .iter()
                        .any(|step| mark_of(own).map_or(!step.processes.is_empty(), |mark| mark == step.step))
                };
                let mut then = planner.saved(saved)?;
                then.retain(was_ended);
                (planner.killed_by(steps)?.iter().filter_map(mark_of).collect(), then)
            }
        };
        let all = planner.residents.all.clone();
        planner.end(&Vec::from_iter(
            all.iter().filter(|own| planner.starter(own).is_some_and(|step| ending.contains(&step))),
        ));
        let stays_undone = |step: StepNumber| match reversal {
            Reversal::Undo(_) => {
                ending.contains(&step)
                    || history.steps().iter().any(|own| own.step == step && history.standing.is_undone(own))
            }
            _ => false,
        };
        planner
            .bring_back(&Vec::from_iter(wanted.iter().filter(|own| !mark_of(own).is_some_and(stays_undone))));
        Ok(planner)
    }

    /// Adds the programs that are using files which `transitions` replace, as far as they can be started again. With
    /// `--force` the others are ended. Without it they remain, and so the change is refused.
    pub(crate) fn clear_the_way(
        mut self,
        transitions: &[Transition],
        options: &RewindOptions,
    ) -> Result<ProcessPlan> {
        let (sandbox, unforced, all) = (
            self.history.sandbox,
            RewindOptions { force: false, ..options.clone() },
            self.residents.all.clone(),
        );
        for transition in transitions.iter().filter(|_| !all.is_empty()) {
            let writing = Writing::plan(
                &sandbox.engine,
                transition,
                (&unforced, &self.plan.host_pids()),
                &mut Vec::new(),
            )?;
            for (pid, _) in writing.into_iter().flat_map(|writing| writing.in_use.blockers) {
                let is_blocker =
                    |own: &&Resident| self.residents.on_host(own).is_some_and(|own| own.pid() == pid);
                let Some(blocker) =
                    all.iter().find(is_blocker).filter(|_| !self.plan.host_pids().contains(&pid))
                else {
                    continue;
                };
                let Some(top) = self.residents.family(blocker).last().map(|top| top.process.pid) else {
                    continue;
                };
                match self.starter(blocker).filter(|&step| detached::is_remembered(sandbox, step)) {
                    Some(step) => {
                        let own = Vec::from_iter(all.iter().filter(|own| self.starter(own) == Some(step)));
                        self.plan.on_host.extend(own.iter().filter_map(|own| self.residents.on_host(own)));
                        let program =
                            programs(&own, |_| Some(step)).into_iter().max_by_key(|own| own.ports.len());
                        self.plan.restarted.extend(program.map(|own| Program { is_in_the_way: true, ..own }));
                    }
                    None if options.force => self.end(&Vec::from_iter(all.iter().filter(|own| {
                        self.residents.family(own).last().is_some_and(|own| own.process.pid == top)
                    }))),
                    None => {}
                }
            }
        }
        Ok(self.plan)
    }

    fn starter(&self, resident: &Resident) -> Option<StepNumber> {
        self.residents.starter(resident, self.history.steps()).map(|step| step.step)
    }

    fn saved(&self, number: CheckpointNumber) -> Result<Vec<Resident>> {
        let (sandbox, state) = (self.history.sandbox, self.history.sandbox.state(number)?);
        // A list that is lost to damage must not stop a rewind.
        Ok(sandbox
            .backend
            .container()
            .and_then(|container| container.residents(sandbox, Some(&state)).ok())
            .unwrap_or_default())
    }

    /// The processes that ran before one of `steps` and not after it.
    fn killed_by(&self, steps: &[Step]) -> Result<Vec<Resident>> {
        let mut killed = Vec::new();
        for step in steps.iter().filter(|step| step.saved && !step.is_read_only()) {
            let end = step.after.or(step.footprint.unattended_from);
            let after = end.map_or_else(|| Ok(self.residents.all.clone()), |end| self.saved(end))?;
            killed.extend(
                self.saved(step.before)?
                    .into_iter()
                    .filter(|own| !after.iter().any(|other| is_same(own, other))),
            );
        }
        Ok(killed)
    }

    /// The steps that have processes now, and had none at checkpoint `target`, whose processes are `then`.
    fn steps_begun_since(&self, target: CheckpointNumber, then: &[Resident]) -> Vec<StepNumber> {
        let (steps, all) = (self.history.steps(), &self.residents.all);
        let saved_at = self.history.standing.timeline.checkpoint(target).map(|own| own.created_at);
        let starters =
            Vec::from_iter(all.iter().filter_map(|own| Some((self.residents.starter(own, steps)?, own))));
        let was_there = |step: &Step| {
            (step.running && Some(step.started_at) < saved_at)
                || then.iter().any(|old| {
                    mark_of(old) == Some(step.step)
                        || starters.iter().any(|(starter, own)| starter.id == step.id && is_same(old, own))
                })
        };
        starters.iter().filter(|(step, _)| !was_there(step)).map(|(step, _)| step.step).collect()
    }

    fn end(&mut self, residents: &[&Resident]) {
        let ended = programs(residents, |own| self.starter(own));
        self.plan.ended.extend(ended);
        self.plan.gone.extend(residents.iter().map(|own| own.process.pid));
        self.plan.on_host.extend(residents.iter().filter_map(|own| self.residents.on_host(own)));
    }

    /// Plans for those of the `wanted` processes that are not running.
    fn bring_back(&mut self, wanted: &[&Resident]) {
        let staying = Vec::from_iter(
            self.residents.all.iter().filter(|own| !self.plan.gone.contains(&own.process.pid)),
        );
        let is_there = |own: &Resident| {
            staying.iter().any(|live| {
                is_same(own, live) || (own.step.is_some() && live.step == own.step && !live.is_agent)
            })
        };
        let missing = Vec::from_iter(wanted.iter().copied().filter(|own| !own.is_agent && !is_there(own)));
        for program in programs(&missing, mark_of) {
            let is_daemon = missing.iter().any(|own| own.process.pid == program.pid && own.parent == INIT);
            match program.step.filter(|&step| detached::is_remembered(self.history.sandbox, step)) {
                Some(step) if self.plan.restarted.iter().any(|own| own.step == Some(step)) => {}
                Some(_) => self.plan.restarted.push(program),
                // An agent's short commands come and go, and nobody misses them.
                None => self.plan.lost.extend((is_daemon || !program.ports.is_empty()).then_some(program)),
            }
        }
    }
}
