//! The processes that started or exited in a machine between two moments.

use std::collections::HashMap;

use belay_wire::Process;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum ProcessEvent {
    Started,
    Exited,
}

/// A process that started or exited. A process whose listening ports changed is listed twice under one pid: as exited
/// with the old ports, and as started with the new ports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessChange {
    pub change: ProcessEvent,
    pub pid: u32,
    pub command: String,
    pub ports: Vec<u16>,
    /// The process is there on both sides, and only its ports differ.
    pub ports_only: bool,
}

pub(super) fn compare(old: &[Process], new: &[Process]) -> Vec<ProcessChange> {
    let only_in = |these: &[Process], those: &[Process], change| -> Vec<ProcessChange> {
        let others: HashMap<_, _> =
            those.iter().map(|process| ((process.pid, process.started), &process.ports)).collect();
        let describe = |process: &Process| {
            let other = others.get(&(process.pid, process.started));
            let Process { pid, command, ports, .. } = process.clone();
            (other != Some(&&ports)).then_some(ProcessChange {
                change,
                pid,
                command,
                ports,
                ports_only: other.is_some(),
            })
        };
        these.iter().filter_map(describe).collect()
    };
    let mut changes =
        [only_in(old, new, ProcessEvent::Exited), only_in(new, old, ProcessEvent::Started)].concat();
    changes.sort_by_key(|change| change.pid);
    changes
}
