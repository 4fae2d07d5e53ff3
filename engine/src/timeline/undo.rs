//! Takes back one command: in a machine by a rewind to before it, in a folder by putting back what it touched.

use std::collections::HashSet;

use super::{Command, Moment, Moved, Preview, RewindOptions, Timeline, Way};
use crate::error::{Error, ErrorKind, Result};
use crate::sandbox::Sandbox;

/// A command that can be taken back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Undo {
    pub command: Command,
    /// Where those of its changes that the live state has end.
    pub(super) until: Moment,
    /// Those that ran at the same time and ended first. Their changes cannot be told from its own.
    pub(super) along: Vec<Command>,
}

/// Head, and all that it descends from.
struct Lineage<'a> {
    timeline: &'a Timeline,
    members: HashSet<u64>,
}

impl Sandbox {
    /// The last command that may have changed something, and whose changes the live state still has.
    pub fn undo_target(&self) -> Result<Undo> {
        self.complete_rewind()?;
        let (timeline, is_folder) = (self.timeline()?, self.folder().is_some());
        let lineage = Lineage::of(&timeline, self.head_number()?);
        let mut has_named_skipped = false;
        for (index, command) in timeline.commands.iter().enumerate().rev() {
            // A hooked agent is its calls, and what changed between them was not its doing. So is a shell that runs.
            let stands_for =
                |part: &Command| part.is_part_of(command) && (part.session.is_some() || command.running);
            if command.is_read_only() || (is_folder && timeline.commands[index + 1..].iter().any(stands_for))
            {
                continue;
            }
            // A folder cannot stop one that is running. An agent's may only seem to, having been interrupted.
            let (is_running, line) = (command.running && is_folder, &command.line);
            if is_running && command.session.is_none() {
                self.engine.reporter.notice(&format!("`{line}` is still running, and is left as it is"));
            } else if let Some(until) = lineage.end_of(index)
                && (!is_folder || self.differs(command.before, until)?)
            {
                let is_unreported = command.session.is_some()
                    && command.after.is_none()
                    && (command.running || command.unanswered);
                if is_unreported && !self.may_have_run(command, until)? {
                    self.engine.reporter.notice(&format!(
                        "`{line}` has reported no end and seems not to have run; `belay rewind {} --to {}` goes to before it",
                        self.name, command.before
                    ));
                    continue;
                }
                if is_running {
                    self.engine
                        .reporter
                        .notice(&format!("`{line}` has reported no end; an undo does not stop it"));
                }
                let along = if is_folder { lineage.within(command, until) } else { Vec::new() };
                return Ok(Undo { command: command.clone(), until, along });
            } else if command.irreversible
                && command.after == Some(command.before)
                && lineage.members.contains(&command.before)
                && !std::mem::replace(&mut has_named_skipped, true)
            {
                self.engine.reporter.notice(&format!(
                    "`{line}` changed no file here, and what it did elsewhere cannot be undone"
                ));
            }
        }
        Err(Error::new(ErrorKind::NothingToUndo, format!("{} has no command to take back", self.name))
            .with_hint(format!(
                "`belay rewind {} --to REF` goes to any checkpoint, and takes back outside edits too",
                self.name
            )))
    }

    /// Changes nothing.
    pub fn preview_undo(&self, undo: &Undo, options: &RewindOptions) -> Result<Preview> {
        self.preview_of(undo.command.before, self.folder().map(|_| undo), options)
    }

    /// Saves the live state, then takes the command back.
    pub fn undo(&self, undo: &Undo, options: &RewindOptions) -> Result<Moved> {
        let only_until = match undo.until {
            Moment::Checkpoint(number) if self.folder().is_some() => Some(number),
            _ => None,
        };
        let moved = self.travel(
            undo.command.before,
            Way::Undo { command: undo.command.id, only_until },
            &undo.along,
            options,
        )?;
        for other in &undo.along {
            self.engine
                .reporter
                .notice(&format!("`{}` ran at the same time, and is taken back too", other.line));
        }
        Ok(moved)
    }

    /// For a command whose end was not reported: whether the changes up to `until` look like its own, and not like
    /// edits made after it was refused. They do if it names one, or is destructive and something is gone.
    pub(crate) fn may_have_run(&self, command: &Command, until: Moment) -> Result<bool> {
        if self.folder().is_none() {
            return Ok(true);
        }
        let words: HashSet<&[u8]> = command
            .line
            .split(|c: char| c.is_whitespace() || "/'\"<>=;&|()".contains(c))
            .map(str::as_bytes)
            .collect();
        let changed =
            self.changed_files(&self.view(Moment::Checkpoint(command.before))?, &self.view(until)?)?;
        Ok(changed.iter().any(|file| {
            (command.destructive && file.new.is_none())
                || file.path.parts().any(|part| words.contains(&**part))
        }))
    }

    fn differs(&self, from: u64, to: Moment) -> Result<bool> {
        let (from, to) = (self.view(Moment::Checkpoint(from))?, self.view(to)?);
        Ok(!from.folder(0).snapshot.differs_only_in_times(&to.folder(0).snapshot))
    }
}

impl<'a> Lineage<'a> {
    fn of(timeline: &'a Timeline, head: u64) -> Self {
        Self { timeline, members: timeline.ancestry(head).collect() }
    }

    /// The other commands whose changes lie between the start of `command` and `until`.
    fn within(&self, command: &Command, until: Moment) -> Vec<Command> {
        let last = if let Moment::Checkpoint(number) = until { number } else { u64::MAX };
        let is_within =
            |after: u64| self.members.contains(&after) && (command.before + 1..=last).contains(&after);
        let is_other =
            |other: &&Command| other.id != command.id && !other.is_read_only() && !command.is_part_of(other);
        let others = self.timeline.commands.iter().filter(is_other);
        others
            .filter(|other| other.after.is_some_and(|after| after != other.before && is_within(after)))
            .cloned()
            .collect()
    }

    /// How far the live state has the changes of the command at `index`. `None` if it has none of them.
    fn end_of(&self, index: usize) -> Option<Moment> {
        let Timeline { commands, rewinds, .. } = self.timeline;
        let command = &commands[index];
        // Without a checkpoint of its own, its changes are in the one before the next command.
        let next = |ended| commands[index + 1..].iter().find(|next| next.saved && next.started_at > ended);
        let saved = match (command.after, command.ended_at) {
            (Some(after), Some(ended)) => Some((after, ended)),
            (_, ended) => ended.and_then(next).map(|next| (next.before, next.started_at)),
        };
        // A move while it ran, perhaps one that it made itself, ends what it can be held to have done.
        let moved = rewinds.get(rewinds.partition_point(|own| own.time < command.started_at));
        let last = match (moved, saved) {
            (Some(moved), Some((number, time))) if time < moved.time => number,
            (Some(moved), _) => moved.saved,
            (None, Some((number, _))) => number,
            (None, None) => return Some(Moment::Now),
        };
        let mut upwards = self.timeline.ancestry(last);
        let end = upwards.find(|number| self.members.contains(number)).filter(|&end| end > command.before)?;
        let is_undone = rewinds.iter().any(|own| own.takes_back(command, end, &self.members));
        (!is_undone).then_some(Moment::Checkpoint(end))
    }
}
