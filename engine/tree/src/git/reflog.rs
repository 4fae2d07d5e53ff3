//! Edits reflogs: adds belay's entry, restores entries that a step erased, and reverses the stash, which is a reflog.

use std::collections::HashSet;

use belay_base::path::TreePath;
use bstr::ByteSlice;
use gix_hash::ObjectId;
use gix_ref::log::Line;
use jiff::Timestamp;

use super::{in_worktree, split_worktree};

/// The path of a ref's reflog.
pub(super) fn path_of(reference: &TreePath) -> TreePath {
    let (worktree, own) = split_worktree(reference);
    in_worktree(&worktree, "logs").below(&own)
}

/// The inverse of [`path_of`].
pub(super) fn ref_of(log: &TreePath) -> TreePath {
    let worktree = split_worktree(log).0;
    in_worktree(&worktree, "").below(&log.strip_prefix(&in_worktree(&worktree, "logs")).unwrap_or_default())
}

pub(super) fn entry([previous_oid, new_oid]: [ObjectId; 2], time: Timestamp, message: &str) -> Vec<u8> {
    let time = gix_actor::date::Time::new(time.as_second(), 0);
    let signature = gix_actor::Signature { name: "belay".into(), email: "belay@localhost".into(), time };
    to_bytes([Line { previous_oid, new_oid, signature, message: message.into() }])
}

/// Returns all lines of `old`, followed by the lines that only `live` has.
pub(super) fn union(old: &[u8], live: &[u8]) -> Vec<u8> {
    let known = HashSet::<&[u8]>::from_iter(old.lines());
    let lines = old.lines().chain(live.lines().filter(|line| !known.contains(line)));
    lines.flat_map(|line| [line, b"\n"]).flatten().copied().collect()
}

/// Parses a reflog, oldest entry first. Unreadable lines are skipped, as git does.
pub(super) fn parse(log: &[u8]) -> Vec<Line> {
    gix_ref::file::log::iter::forward(log).flatten().map(|line| line.to_owned()).collect()
}

pub(super) fn to_bytes(lines: impl IntoIterator<Item = Line>) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Writing to memory fails only for a line break, which no entry has.
    lines.into_iter().for_each(|line| _ = line.write_to(&mut bytes));
    bytes
}

/// Returns the live stash with the change from `old` to `new` reversed: added entries are removed, and dropped entries
/// are restored.
pub(super) fn reverse_stash([old, new, live]: [&[Line]; 3]) -> Vec<Line> {
    let place = |all: &[Line], one: &Line| all.iter().position(|own| own.new_oid == one.new_oid);
    let was_added = |one: &Line| place(new, one).is_some() && place(old, one).is_none();
    let mut stash = Vec::from_iter(live.iter().filter(|one| !was_added(one)).cloned());
    for (index, dropped) in old.iter().enumerate().filter(|(_, one)| place(new, one).is_none()) {
        if place(&stash, dropped).is_none() {
            let older = stash.iter().take_while(|one| place(old, one).is_some_and(|own| own < index)).count();
            stash.insert(older, dropped.clone());
        }
    }
    let mut previous = None;
    for line in &mut stash {
        line.previous_oid = previous.replace(line.new_oid).unwrap_or(line.new_oid.kind().null());
    }
    stash
}
