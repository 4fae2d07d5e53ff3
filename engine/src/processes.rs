//! The processes that are running in a sandbox, each with the step that started it.

use std::path::{Path, PathBuf};

use belay_base::error::Result;
use belay_base::ids::StepNumber;
use belay_base::masking::mask;
use belay_base::sys::processes::{self, Process};
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_history::residents::{Residents, mark_of};
use belay_history::sandbox::{Sandbox, SandboxState};
use belay_history::view::Moment;
use belay_wire::container::Resident;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RunningProcess {
    pub pid: u32,
    /// The command line, with credentials masked.
    pub command: String,
    /// The TCP ports that it listens on.
    pub ports: Vec<u16>,
    /// `None` if no recorded step started it.
    pub step: Option<StepNumber>,
}

/// Lists the processes, in the order of their ids. A folder's are those that work in it, or that its steps started.
pub fn running(sandbox: &Sandbox, timeline: &Timeline) -> Result<Vec<RunningProcess>> {
    let mut all = match sandbox.capabilities() {
        can if can.saves_processes => inside(sandbox, timeline)?,
        can if can.isolates_programs => in_container(&Residents::of(sandbox)?, timeline),
        _ => on_host(sandbox, timeline),
    };
    all.sort_by_key(|process| process.pid);
    Ok(all)
}

fn in_container(residents: &Residents, timeline: &Timeline) -> Vec<RunningProcess> {
    let describe = |resident: &Resident| {
        let belay_wire::Process { pid, command, ports, .. } = resident.process.clone();
        let step = residents.starter(resident, &timeline.steps).map(|step| step.step).or(mark_of(resident));
        RunningProcess { pid, command, ports, step }
    };
    residents.all.iter().map(describe).collect()
}

fn on_host(sandbox: &Sandbox, timeline: &Timeline) -> Vec<RunningProcess> {
    let (roots, own) = (sandbox.host_paths(), Vec::from_iter(processes::ancestry(std::process::id())));
    let describe = |process: Process| {
        let pid = process.pid();
        let (is_inside, step) = (works_in(&roots, pid), starter_on_host(process, &roots, &timeline.steps));
        let words = processes::arguments_of(pid).filter(|_| is_inside || step.is_some())?;
        let command = Vec::from_iter(words.iter().map(|word| word.to_string_lossy())).join(" ");
        Some(RunningProcess {
            pid,
            command: mask(command.trim()),
            ports: processes::listening_ports(pid),
            step: step.map(|step| step.step),
        })
    };
    let is_belay =
        |pid: &u32| own.contains(pid) || processes::program_of(*pid) == processes::program_of(own[0]);
    processes::all()
        .into_iter()
        .filter(|pid| !is_belay(pid))
        .filter_map(Process::find)
        .filter_map(describe)
        .collect()
}

fn works_in(roots: &[PathBuf], pid: u32) -> bool {
    processes::directory_of(pid).is_some_and(|here| roots.iter().any(|root| here.starts_with(root)))
}

/// The newest step that is known to have started `process`. For a process that comes from the folder and has lost its
/// parent, it is enough that the step was running when the process began.
fn starter_on_host<'a>(process: Process, roots: &[PathBuf], steps: &'a [Step]) -> Option<&'a Step> {
    let family = Vec::from_iter(processes::ancestry(process.pid()).filter_map(Process::find));
    let trace = processes::variable_of(process.pid(), "TRACEPARENT").unwrap_or_default();
    // A daemon leaves the folder, and its environment still says where it was started.
    let is_in_roots = |name: &&str| {
        processes::variable_of(process.pid(), name)
            .is_some_and(|path| roots.iter().any(|root| Path::new(&path).starts_with(root)))
    };
    let is_inside = works_in(roots, process.pid()) || ["PWD", "OLDPWD"].iter().any(is_in_roots);
    let started = process.started_at();
    let is_starter = |step: &&Step| {
        let was_running = || {
            step.ended_at.map_or(step.running, |end| started <= end)
                && !process.started_before(step.started_at)
        };
        let is_orphan = || {
            !family.iter().any(|above| above.started_before(step.started_at) && works_in(roots, above.pid()))
        };
        let is_below_waiter = family.iter().skip(1).any(|above| above.pid() == step.waiter);
        step.processes.iter().any(|left| family.contains(left))
            || (step.session.is_none() && step.trace_id.as_ref().is_some_and(|id| trace.contains(id)))
            || ((is_below_waiter || is_inside) && was_running() && (is_below_waiter || is_orphan()))
    };
    steps.iter().rfind(is_starter)
}

fn inside(sandbox: &Sandbox, timeline: &Timeline) -> Result<Vec<RunningProcess>> {
    if sandbox.backend.status(sandbox)? != SandboxState::Running {
        return Ok(Vec::new());
    }
    let (lineage, mut lists) =
        (Vec::from_iter(timeline.ancestry(sandbox.head_number()?)), std::collections::HashMap::new());
    let describe = |process: belay_wire::Process| {
        // A process is in every checkpoint since its start, and in none before.
        let holding = lineage.partition_point(|&number| {
            let list = lists.entry(number).or_insert_with(|| {
                sandbox.view(Moment::Checkpoint(number)).map(|view| view.into_processes())
            });
            list.iter().flatten().any(|own| (own.pid, own.started) == (process.pid, process.started))
        });
        let step = match holding.checked_sub(1) {
            Some(oldest) => timeline.steps_into(&[lineage[oldest]]).last().copied(),
            None => timeline.steps.iter().rfind(|step| step.is_at_work()),
        };
        RunningProcess {
            pid: process.pid,
            command: mask(&process.command),
            ports: process.ports,
            step: step.map(|step| step.step),
        }
    };
    Ok(sandbox.view(Moment::Now)?.into_processes().into_iter().map(describe).collect())
}
