//! The processes of a container, and which step has started each of them.

use std::cell::OnceCell;
use std::collections::HashMap;

use belay_base::error::Result;
use belay_base::ids::StepNumber;
use belay_base::sys::processes::{self, Process};
use belay_catalog::steps::Step;
use belay_wire::container::Resident;

use crate::sandbox::Sandbox;

const INIT: u32 = 1;

/// The processes that are running in a container. Empty for the other kinds of sandbox.
pub struct Residents {
    pub all: Vec<Resident>,
    init: Option<Process>,
    /// The same processes as the host knows them, by their id in the container.
    on_host: OnceCell<HashMap<u32, Process>>,
}

/// The step with whose number the guest agent has marked `resident`.
pub fn mark_of(resident: &Resident) -> Option<StepNumber> {
    resident.step.map(StepNumber)
}

pub fn is_same(a: &Resident, b: &Resident) -> bool {
    (a.process.pid, a.process.started) == (b.process.pid, b.process.started)
}

impl Residents {
    pub fn of(sandbox: &Sandbox) -> Result<Self> {
        let container = sandbox.backend.container();
        let all =
            container.map(|container| container.residents(sandbox, None)).transpose()?.unwrap_or_default();
        Ok(Self { all, init: container.and_then(|container| container.init()), on_host: OnceCell::new() })
    }

    /// `None` if the process has ended.
    pub fn on_host(&self, resident: &Resident) -> Option<Process> {
        let init = self.init?.pid();
        let list = || {
            let depth = processes::ids_of(init).len().saturating_sub(1);
            let pair = |pid| Some((*processes::ids_of(pid).get(depth)?, Process::find(pid)?));
            processes::descendants(init).into_iter().filter_map(pair).collect()
        };
        self.on_host.get_or_init(list).get(&resident.process.pid).copied()
    }

    /// `resident` and its ancestors, up to the one that an agent or the init has started. Empty for an agent.
    pub fn family<'a>(&'a self, resident: &'a Resident) -> Vec<&'a Resident> {
        let parent = |child: &&Resident| self.all.iter().find(|own| own.process.pid == child.parent);
        std::iter::successors(Some(resident), parent)
            .take(self.all.len())
            .take_while(|own| !own.is_agent)
            .collect()
    }

    /// The step that has started `resident`. `None` for an agent, and for what an agent runs for itself.
    pub fn starter<'a>(&self, resident: &Resident, steps: &'a [Step]) -> Option<&'a Step> {
        let family = self.family(resident);
        let top = *family.last()?;
        if let Some(mark) = self.own_mark(top) {
            return steps.iter().rfind(|step| step.step == mark);
        }
        let has_left_it = |step: &&Step| {
            !step.processes.is_empty()
                && family.iter().filter_map(|own| self.on_host(own)).any(|own| step.processes.contains(&own))
        };
        let is_running_it =
            |step: &&Step| step.running && step.session.is_some() && self.has_begun_in(top, step);
        steps.iter().find(has_left_it).or_else(|| steps.iter().rfind(is_running_it))
    }

    /// The processes that `step` leaves running as it ends. An agent's children count only with `goes_on`, since the
    /// agent may have started them for itself.
    pub fn left_by(&self, sandbox: &Sandbox, step: &Step, goes_on: bool) -> Result<Vec<Process>> {
        let open = sandbox.read(|rows| rows.open_steps())?;
        let is_left = |resident: &&Resident| {
            let is_apart = self
                .family(resident)
                .last()
                .is_some_and(|top| top.parent == INIT || self.own_mark(top).is_some());
            (goes_on || is_apart) && self.starter(resident, &open).is_some_and(|own| own.id == step.id)
        };
        Ok(self.all.iter().filter(is_left).filter_map(|resident| self.on_host(resident)).collect())
    }

    /// The process's mark, unless it is that of a command which has started an agent. The agent's steps count then.
    fn own_mark(&self, resident: &Resident) -> Option<StepNumber> {
        mark_of(resident).filter(|_| !self.all.iter().any(|own| own.is_agent && own.step == resident.step))
    }

    fn has_begun_in(&self, resident: &Resident, step: &Step) -> bool {
        self.on_host(resident).is_some_and(|process| !process.started_before(step.started_at))
    }
}
