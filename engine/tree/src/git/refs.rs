//! Reverses changes to refs and to the stash, and records the reversal in the reflogs.

use std::collections::BTreeMap;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_base::words::count;
use bstr::ByteSlice;
use gix_ref::Target;

use super::repository::{STASH, path_of};
use super::reverse::Reverser;
use super::{describe_ref, in_worktree, reflog};

/// Git keeps reflogs for the refs with these prefixes by default.
const LOGGED: [&str; 3] = ["refs/heads/", "refs/remotes/", "refs/notes/"];

impl Reverser<'_> {
    pub(super) fn refs(&mut self, changed: &[&TreePath]) -> Result<()> {
        let mut moves = BTreeMap::new();
        for &path in changed {
            let [old, new, live] =
                [self.old, self.new, &self.live].map(|version| version.refs.get(path).cloned());
            // The files and the index are reversed along with HEAD, so HEAD must be at the commit where the step left
            // it.
            let is_at_same_commit =
                path.name() != "HEAD" || self.live.resolve(path) == self.new.resolve(path);
            if live != old
                && (live == new && is_at_same_commit
                    || self.conflict(format!("{} has moved since", describe_ref(path))))
            {
                moves.insert(path.clone(), old);
            }
        }
        self.check_branches_returned_to(&mut moves);
        let before = self.live.refs.clone();
        let logged = Vec::from_iter(
            self.live.worktrees().map(|name| in_worktree(&name, "HEAD")).chain(moves.keys().cloned()),
        );
        let resolved =
            BTreeMap::from_iter(logged.into_iter().map(|path| (path.clone(), self.live.resolve(&path))));
        for (path, target) in &moves {
            _ = match target {
                Some(target) => self.live.refs.insert(path.clone(), target.clone()),
                None => self.live.refs.remove(path),
            };
        }
        self.check_moves(&mut moves);
        self.unpack(&moves)?;
        // Delete refs first: a ref such as `a` must be gone before `a/b` can be written.
        for (path, _) in moves.iter().filter(|(_, target)| target.is_none()) {
            self.remove(path).and_then(|()| self.remove(&reflog::path_of(path)))?;
            self.done.changes.push(format!("deletes {}", describe_ref(path)));
        }
        for (path, target) in moves.iter().filter_map(|(path, target)| Some((path, target.as_ref()?))) {
            let (text, shown) = match target {
                Target::Object(id) => (format!("{id}\n").into_bytes(), id.to_hex_with_len(7).to_string()),
                Target::Symbolic(name) => {
                    ([b"ref: ", name.as_bstr().as_bytes(), b"\n"].concat(), name.shorten().to_string())
                }
            };
            self.write(path, text)?;
            self.done.changes.push(match before.contains_key(path) {
                true => format!("moves {} to {shown}", describe_ref(path)),
                false => format!("restores {} at {shown}", describe_ref(path)),
            });
        }
        for (path, from) in resolved {
            if let Some(to) =
                self.live.resolve(&path).filter(|to| Some(*to) != from || moves.contains_key(&path))
            {
                self.log(&path, [from.unwrap_or(self.live.hash.null()), to], before.contains_key(&path))?;
            }
        }
        Ok(())
    }

    /// Reports a conflict if HEAD returns to a branch that has since moved or been deleted. The files and the index
    /// return to that branch's old commit, so the branch must still point to that commit.
    fn check_branches_returned_to(&mut self, moves: &mut BTreeMap<TreePath, Option<Target>>) {
        for worktree in Vec::from_iter(self.live.worktrees()) {
            let is_switched = moves.contains_key(&in_worktree(&worktree, "HEAD"));
            let Some(branch) =
                self.old.branch(&worktree).filter(|branch| is_switched && !moves.contains_key(branch))
            else {
                continue;
            };
            let [old, live] = [self.old, &self.live].map(|version| version.refs.get(&branch).cloned());
            let event = if live.is_none() { "been deleted" } else { "moved" };
            if old != live
                && self.conflict(format!("{} has {event} since", describe_ref(&branch)))
                && live.is_none()
            {
                moves.insert(branch, old);
            }
        }
    }

    /// Reports a conflict for each moved branch that has been checked out since, and for each ref whose name blocks a
    /// moved ref. `self.live.refs` must already include `moves`.
    fn check_moves(&mut self, moves: &mut BTreeMap<TreePath, Option<Target>>) {
        for worktree in Vec::from_iter(self.live.worktrees()) {
            let Some(branch) = self.live.branch(&worktree).filter(|branch| moves.contains_key(branch)) else {
                continue;
            };
            if [self.old, self.new].iter().all(|version| version.branch(&worktree).as_ref() != Some(&branch))
            {
                self.conflict(format!("{} has been checked out since", describe_ref(&branch)));
            }
        }
        for path in
            Vec::from_iter(moves.iter().filter(|(_, target)| target.is_some()).map(|(path, _)| path.clone()))
        {
            let is_in_the_way =
                |other: &&TreePath| **other != path && (other.starts_with(&path) || path.starts_with(other));
            for other in Vec::from_iter(self.live.refs.keys().filter(is_in_the_way).cloned()) {
                self.conflict(format!("{} is in the way of {}", describe_ref(&other), describe_ref(&path)));
                self.live.refs.remove(&other);
                moves.insert(other, None);
            }
        }
    }

    /// Removes the deleted refs from `packed-refs`. Moved refs can stay there, because their loose files override it.
    fn unpack(&mut self, moves: &BTreeMap<TreePath, Option<Target>>) -> Result<()> {
        let path = in_worktree(&None, "packed-refs");
        let (text, mut is_deleted) = (self.current(&path)?, false);
        let stays = |line: &&[u8]| {
            // A line that begins with `^` has the commit of the tag above it.
            if !line.starts_with(b"^") {
                let name = line.trim_ascii().split_once_str(" ").and_then(|(_, name)| path_of(name));
                is_deleted = name.is_some_and(|name| moves.get(&name) == Some(&None));
            }
            !is_deleted
        };
        let kept = Vec::from_iter(text.lines_with_terminator().filter(stays)).concat();
        if kept == text { Ok(()) } else { self.write(&path, kept) }
    }

    /// Appends belay's entry to a ref's reflog. A deleted ref that is restored also gets its old reflog back.
    fn log(&mut self, reference: &TreePath, ids: [gix_hash::ObjectId; 2], existed: bool) -> Result<()> {
        let path = reflog::path_of(reference);
        let earlier = if existed { self.current(&path)? } else { self.old.bytes(&path)? };
        let is_logged = reference.name() == "HEAD"
            || LOGGED.iter().any(|top| reference.as_bytes().starts_with(top.as_bytes()));
        if earlier.is_empty() && !(is_logged && self.live.entry(&in_worktree(&None, "logs"))?.is_some()) {
            return Ok(());
        }
        self.write(&path, [earlier, reflog::entry(ids, self.context.time, self.context.reason)].concat())
    }

    pub(super) fn stash(&mut self) -> Result<()> {
        let reference = in_worktree(&None, STASH);
        let path = reflog::path_of(&reference);
        let [old, new, live] = [self.old.bytes(&path)?, self.new.bytes(&path)?, self.current(&path)?]
            .map(|log| reflog::parse(&log));
        let stash = reflog::reverse_stash([&old, &new, &live]);
        // Git keeps the stash ref even when all its reflog entries have expired.
        let unlogged = [(self.old, &old), (&self.live, &live)]
            .into_iter()
            .find_map(|(version, log)| version.resolve(&reference).filter(|_| log.is_empty()));
        let top = stash.last().map(|line| line.new_oid).or(unlogged);
        let count_new = |all: &[gix_ref::log::Line], known: &[gix_ref::log::Line]| {
            all.iter().filter(|one| known.iter().all(|own| own.new_oid != one.new_oid)).count()
        };
        let changes = [("restores", count_new(&stash, &live)), ("drops", count_new(&live, &stash))];
        if changes.iter().all(|(_, number)| *number == 0) && self.live.resolve(&reference) == top {
            return Ok(());
        }
        let changes = changes.into_iter().filter(|(_, number)| *number > 0);
        self.done
            .changes
            .extend(changes.map(|(verb, number)| format!("{verb} {}", count(number, "stashed change"))));
        match top {
            Some(id) => {
                self.write(&reference, format!("{id}\n").into_bytes())?;
                self.write(&path, reflog::to_bytes(stash))
            }
            None => {
                self.unpack(&BTreeMap::from([(reference.clone(), None)]))?;
                self.remove(&reference).and_then(|()| self.remove(&path))
            }
        }
    }
}
