//! Which paths of one directory were written, and in what order.

use std::collections::HashMap;

use belay_base::names::random;
use belay_base::path::TreePath;
use serde::{Deserialize, Serialize};

/// The most paths that a ledger tracks. With more, scanning everything is about as fast, and needs no memory here.
const MAX_PATHS: usize = 200_000;

/// A point in a ledger's history. The ledger starts a new epoch when it loses track, and
/// ignores clocks of other epochs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    epoch: u64,
    tick: u64,
}

/// Whether only a path itself may have changed, or also everything below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Depth {
    /// Bytes were written, and no program has closed the file or changed its attributes.
    Written,
    Itself,
    AllBelow,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub now: Clock,
    /// `None` if anything may have changed.
    pub changes: Option<Vec<(TreePath, Depth)>>,
    /// Why `changes` is `None`, if the cause is unusual.
    pub problem: Option<String>,
    /// Whether the last scan's [files with other names](crate::links) are untouched.
    pub are_links_quiet: bool,
}

pub struct Ledger {
    now: Clock,
    /// Changes up to and including this tick have been forgotten.
    floor: u64,
    changes: HashMap<TreePath, (u64, Depth)>,
    /// The problem that ended the previous epoch, if any.
    problem: Option<String>,
}

impl Default for Ledger {
    fn default() -> Self {
        let now = Clock { epoch: u64::from_le_bytes(random()), tick: 0 };
        Self { now, floor: 0, changes: HashMap::new(), problem: None }
    }
}

impl Clock {
    /// Clocks of different epochs have no order.
    pub fn is_before(self, other: Self) -> bool {
        self.epoch == other.epoch && self.tick < other.tick
    }
}

impl Ledger {
    pub fn now(&self) -> Clock {
        self.now
    }

    pub fn note(&mut self, path: TreePath, depth: Depth) {
        self.now.tick += 1;
        let known = self.changes.entry(path).or_insert((0, depth));
        *known = (self.now.tick, known.1.max(depth));
        if self.changes.len() > MAX_PATHS {
            self.lose_track(None);
        }
    }

    pub fn lose_track(&mut self, problem: Option<String>) {
        *self = Self { problem, ..Self::default() };
    }

    /// Forgets the changes up to the clock `saved`, which a scan has saved.
    pub fn forget_until(&mut self, saved: Clock) {
        if saved.epoch == self.now.epoch && saved.tick > self.floor {
            self.floor = saved.tick;
            self.changes.retain(|_, (tick, _)| *tick > saved.tick);
            self.changes.shrink_to_fit();
        }
    }

    pub fn since(&self, then: Option<Clock>) -> Report {
        let then = then.filter(|then| then.epoch == self.now.epoch && then.tick >= self.floor);
        let changes = then.map(|then| {
            let later = self.changes.iter().filter(|(_, (tick, _))| *tick > then.tick);
            later.map(|(path, (_, depth))| (path.clone(), *depth)).collect()
        });
        Report {
            now: self.now,
            problem: self.problem.clone().filter(|_| changes.is_none()),
            changes,
            are_links_quiet: false,
        }
    }
}
