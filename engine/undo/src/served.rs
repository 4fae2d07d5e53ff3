//! Plans an undo's files together with a container's processes, whose servers keep writing to some of them.

use belay_base::error::Result;
use belay_base::ids::StepNumber;
use belay_history::detached;

use crate::change::Area;
use crate::files::{EXPLAINED_CONFLICTS, FilePlan};
use crate::history::History;
use crate::intent::{Intent, Method};
use crate::processes::{ProcessPlan, ProcessPlanner, Reversal};
use crate::request::{Conflict, Request};
use crate::subject::{GIT, Subject};

impl<'a> History<'a> {
    /// `earlier` is what a first attempt at the same change has done to processes.
    pub(crate) fn plan_files(
        &'a self,
        request: &Request,
        intent: &Intent,
        earlier: &ProcessPlan,
    ) -> Result<FilePlan> {
        let reversal = match (&intent.method, &intent.redoes) {
            (Method::Steps, _) if request.choice.only.is_empty() && !request.choice.files_only => {
                Reversal::Undo(&intent.steps)
            }
            (Method::Move, Some(last)) => Reversal::Redo(&intent.steps, last.saved),
            _ => Reversal::Files,
        };
        let processes = ProcessPlanner::new(self, reversal)?;
        let must_change = intent.run.is_none() && processes.plan.is_empty();
        let mut plan = self.plan_contents(request, intent, must_change, Vec::new())?;
        let served = self.written_only_by_servers(&plan, intent, &processes.plan, earlier);
        if !served.is_empty() && !request.choice.overwrite {
            let note = |(area, subject): &(Area, Subject)| {
                matches!(subject, Subject::Whole(..)).then(|| {
                    format!(
                        "{} also loses what its server has written since",
                        self.place(*area).below(subject.path())
                    )
                })
            };
            let notes = Vec::from_iter(served.iter().filter_map(note));
            plan = self.plan_contents(request, intent, must_change, served)?;
            plan.warnings.extend(notes);
        }
        let transitions =
            if self.sandbox.backend.container().is_some() { self.transitions(&plan)? } else { Vec::new() };
        let mut processes = processes.clear_the_way(&transitions, &request.options)?;
        if !processes.on_host.is_empty() {
            let (users, ending) = (self.users_in_container(), processes.host_pids());
            let is_served = |(area, subject): &&(Area, Subject)| {
                users(*area, subject).iter().any(|pid| ending.contains(pid))
            };
            processes.served = plan.findings.reversed.keys().filter(is_served).cloned().collect();
        }
        processes.served.extend(earlier.served.iter().cloned());
        Ok(FilePlan { processes, ..plan })
    }

    /// Tells which of a container's processes write to a subject or work in it.
    fn users_in_container(&self) -> impl Fn(Area, &Subject) -> Vec<u32> {
        let all = Vec::from_iter(self.directories.iter().map(|own| own.users_in_container()));
        move |area, subject| {
            if let Area::Saved(index) = area { all[index](subject.path()) } else { Vec::new() }
        }
    }

    /// The conflicts in a container that are no later step's work: in a database whose server is running, which writes to it
    /// all the time, and in the files that the programs which are being ended have open.
    fn written_only_by_servers(
        &self,
        plan: &FilePlan,
        intent: &Intent,
        processes: &ProcessPlan,
        earlier: &ProcessPlan,
    ) -> Vec<(Area, Subject)> {
        if plan.findings.conflicts.is_empty() {
            return Vec::new();
        }
        let users = self.users_in_container();
        // The step that started a server lasts as long as the server does.
        let is_harmless = |number: &StepNumber| {
            intent.steps.iter().all(|undone| *number < undone.step)
                && detached::is_remembered(self.sandbox, *number)
                || self.steps().iter().any(|step| step.step == *number && step.footprint.is_query)
        };
        let is_served = |(area, subject, conflict): &&(Area, Subject, Conflict)| {
            let is_database = matches!(subject, Subject::Whole(_, system) if *system != GIT);

            conflict.steps.iter().all(is_harmless)
                && (earlier.served.contains(&(*area, subject.clone()))
                    || users(*area, subject)
                        .iter()
                        .any(|pid| is_database || processes.host_pids().contains(pid)))
        };
        let known = plan.findings.conflicts.iter().take(EXPLAINED_CONFLICTS);
        known.filter(is_served).map(|(area, subject, _)| (*area, subject.clone())).collect()
    }
}
