//! Marks a process with the step that started it.
//!
//! The mark is the limit on file locks, which the kernel has ignored since Linux 2.4. A daemon keeps its limits, whereas
//! it leaves its parent and its session, and may overwrite its environment with its title.

use std::fs::File;

use belay_wire::Program;
use belay_wire::container::STEP_VARIABLE;
use rustix::process::{Resource, Rlimit, getrlimit};

use crate::processes;

/// The limit that stands for step 0. No system sets so high a limit by itself.
const BASE: u64 = 1 << 40;

/// The value of [`Resource::Locks`] to start `program` with.
pub(crate) fn mark_for(program: &Program) -> Rlimit {
    let variable = program.env.iter().rfind(|(name, _)| &name[..] == STEP_VARIABLE.as_bytes());
    let step = variable.and_then(|(_, number)| str::from_utf8(number).ok()?.parse::<u32>().ok());
    let maximum = getrlimit(Resource::Locks).maximum;
    Rlimit { current: maximum.or(step.map(|step| BASE + u64::from(step))), maximum }
}

pub(crate) fn read(proc: &File, pid: u32) -> Option<u64> {
    let limits = processes::read(proc, &format!("{pid}/limits"), 4096)?;
    let limit = limits.split_once("Max file locks")?.1.split_whitespace().next()?;
    limit.parse::<u64>().ok()?.checked_sub(BASE)
}
