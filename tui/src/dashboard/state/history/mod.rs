//! A sandbox's timeline as rows, newest first, and what each stands for. [`lanes`] lays them out.

mod lanes;

use std::collections::HashSet;
use std::sync::Arc;

use belay_engine::{Cause, Checkpoint, Command, Moment, Run, SandboxKind, Timeline};

use super::{Owner, Pair};
use crate::view::words::one_line;

/// Holds a selection while rows come and go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::dashboard) enum RowId {
    Now,
    Checkpoint(u64),
    Command(u64),
    Run(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::dashboard) enum Kind {
    Now,
    Checkpoint,
    /// A checkpoint before a command, which found changes that no command made.
    Outside,
    /// An index into the timeline's commands.
    Command(usize),
    /// An agent's prompt, above its newest step. Each is an index: into the runs, and of its steps.
    Run {
        run: usize,
        first: usize,
        last: usize,
    },
    /// The end of a branch, where its lane joins the one given. It cannot be selected.
    Join(usize),
}

#[derive(Clone, Debug)]
pub(in crate::dashboard) struct Entry {
    pub(in crate::dashboard) kind: Kind,
    /// The checkpoint that this row stands for.
    pub(in crate::dashboard) number: Option<u64>,
    pub(in crate::dashboard) lane: usize,
    /// A bit for each other lane that runs past this row.
    pub(in crate::dashboard) passing: u64,
}

pub(in crate::dashboard) struct History {
    pub(in crate::dashboard) timeline: Arc<Timeline>,
    pub(in crate::dashboard) entries: Vec<Entry>,
    pub(in crate::dashboard) lanes: usize,
    pub(in crate::dashboard) head: u64,
    /// The runs whose steps are hidden.
    pub(in crate::dashboard) folded: HashSet<u64>,
    kind: SandboxKind,
    /// A machine is saved before every command. Of those checkpoints, the ones known to hold outside edits.
    edited: HashSet<u64>,
    /// All of those checkpoints.
    saved_before: HashSet<u64>,
}

impl History {
    pub(in crate::dashboard) fn new(timeline: Timeline, kind: SandboxKind) -> Self {
        let head = timeline
            .checkpoints
            .iter()
            .find(|checkpoint| checkpoint.head)
            .map_or(0, |checkpoint| checkpoint.id.number());
        let saved_before =
            timeline.commands.iter().filter(|command| command.saved).map(|command| command.before).collect();
        let mut history = Self {
            saved_before,
            timeline: Arc::new(timeline),
            entries: Vec::new(),
            lanes: 1,
            head,
            kind,
            edited: HashSet::new(),
            folded: HashSet::new(),
        };
        history.lay_out();
        history
    }

    /// Gives these checkpoints rows of their own, where they have none.
    pub(super) fn show_edits(&mut self, numbers: impl IntoIterator<Item = u64>) {
        let known = self.edited.len();
        self.edited.extend(numbers);
        if self.edited.len() > known {
            self.lay_out();
        }
    }

    pub(super) fn fold(&mut self, runs: HashSet<u64>) {
        if self.folded != runs {
            self.folded = runs;
            self.lay_out();
        }
    }

    pub(in crate::dashboard) fn run(&self, entry: &Entry) -> Option<&Run> {
        if let Kind::Run { run, .. } = entry.kind { self.timeline.runs.get(run) } else { None }
    }

    /// Those of a run's row, oldest first.
    pub(in crate::dashboard) fn steps(&self, entry: &Entry) -> impl Iterator<Item = &Command> + Clone {
        let range = if let Kind::Run { first, last, .. } = entry.kind { first..last + 1 } else { 0..0 };
        let number = self.run(entry).map(|run| run.number);
        self.timeline.commands[range].iter().filter(move |command| command.run == number)
    }

    pub(in crate::dashboard) fn checkpoint(&self, number: u64) -> Option<&Checkpoint> {
        let checkpoints = &self.timeline.checkpoints;
        checkpoints
            .binary_search_by_key(&number, |checkpoint| checkpoint.id.number())
            .ok()
            .map(|index| &checkpoints[index])
    }

    pub(super) fn parent(&self, number: u64) -> Option<u64> {
        Some(self.checkpoint(number)?.parent.as_ref()?.number())
    }

    pub(in crate::dashboard) fn command(&self, entry: &Entry) -> Option<&Command> {
        if let Kind::Command(index) = entry.kind { self.timeline.commands.get(index) } else { None }
    }

    pub(in crate::dashboard) fn id(&self, entry: &Entry) -> Option<RowId> {
        match entry.kind {
            Kind::Now => Some(RowId::Now),
            Kind::Command(_) => self.command(entry).map(|command| RowId::Command(command.id)),
            Kind::Run { .. } => self.run(entry).map(|run| RowId::Run(run.number)),
            _ => entry.number.map(RowId::Checkpoint),
        }
    }

    pub(super) fn position(&self, id: RowId) -> Option<usize> {
        match id {
            RowId::Checkpoint(number) => self.position_of(number),
            _ => self.entries.iter().position(|entry| self.id(entry) == Some(id)),
        }
    }

    /// The row that stands for a checkpoint, or that it is folded into.
    pub(super) fn position_of(&self, number: u64) -> Option<usize> {
        let own = self.entries.iter().position(|entry| entry.number == Some(number));
        own.or_else(|| {
            self.entries
                .iter()
                .rposition(|entry| self.command(entry).is_some_and(|command| command.before == number))
        })
        .or_else(|| {
            let has = |command: &Command| {
                command.after == Some(number) || self.parts(command).any(|part| part == number)
            };
            self.entries
                .iter()
                .position(|entry| self.command(entry).is_some_and(has))
                .or_else(|| self.entries.iter().position(|entry| self.steps(entry).any(has)))
        })
    }

    /// What a row changed.
    pub(in crate::dashboard) fn pair(&self, entry: &Entry) -> Option<Pair> {
        match (entry.kind, self.command(entry)) {
            (Kind::Now, _) => Some(Pair::new(self.head, Moment::Now)),
            (Kind::Run { first, last, .. }, _) => {
                let (first, last) = (&self.timeline.commands[first], &self.timeline.commands[last]);
                let to = Moment::Checkpoint(last.after.unwrap_or(last.before));
                Some(Pair { from: first.before, to, owner: first.run.map(Owner::Run) })
            }
            (_, Some(command)) => {
                let to =
                    if command.ended_at.is_none() { Moment::Now } else { Moment::Checkpoint(command.after?) };
                Some(Pair { from: command.before, to, owner: Some(Owner::Step(command.step)) })
            }
            _ => self.step_to(entry.number?),
        }
    }

    /// From a checkpoint's parent to it.
    fn step_to(&self, number: u64) -> Option<Pair> {
        Some(Pair::new(self.parent(number)?, Moment::Checkpoint(number)))
    }

    /// What happened just before a machine's command, which may turn out to deserve a row.
    pub(super) fn folded_pair(&self, entry: &Entry) -> Option<Pair> {
        self.step_to(
            self.command(entry).filter(|command| command.saved && self.kind == SandboxKind::Machine)?.before,
        )
    }

    /// Whether a pair is one that [`folded_pair`](Self::folded_pair) gives.
    pub(super) fn is_folded(&self, pair: Pair) -> bool {
        let Moment::Checkpoint(number) = pair.to else { return false };
        self.kind == SandboxKind::Machine
            && self.step_to(number) == Some(pair)
            && self.saved_before.contains(&number)
    }

    /// The state that a row ends in.
    pub(super) fn moment(&self, entry: &Entry) -> Moment {
        let own = entry
            .number
            .or_else(|| self.command(entry).map(|command| command.before))
            .map(Moment::Checkpoint);
        self.pair(entry).map(|pair| pair.to).or(own).unwrap_or(Moment::Now)
    }

    /// Where a rewind on a row goes: to a checkpoint, and to just before anything else.
    pub(super) fn target(&self, entry: &Entry) -> Option<&Checkpoint> {
        self.checkpoint(match (entry.kind, self.command(entry)) {
            (Kind::Checkpoint, _) => entry.number?,
            (_, Some(command)) => command.before,
            _ => self.pair(entry)?.from,
        })
    }

    /// A row's trace and its span there.
    pub(super) fn span(&self, entry: &Entry) -> Option<(&str, &str)> {
        let (trace, span) = match self.command(entry).or_else(|| self.steps(entry).next()) {
            Some(command) => (&command.trace_id, &command.span_id),
            None => self
                .checkpoint(entry.number.unwrap_or(self.head))
                .map(|checkpoint| (&checkpoint.trace_id, &checkpoint.span_id))?,
        };
        trace.as_deref().zip(span.as_deref())
    }

    /// Why a rewind left this row's state.
    pub(in crate::dashboard) fn note(&self, entry: &Entry) -> Option<String> {
        let rewind = self.timeline.rewinds.iter().rfind(|rewind| Some(rewind.saved) == entry.number)?;
        rewind.note.as_ref().map(|note| format!("rewound: {note}"))
    }

    /// What a row says about itself.
    pub(in crate::dashboard) fn title(&self, entry: &Entry) -> String {
        let checkpoint = entry.number.and_then(|number| self.checkpoint(number));
        match (entry.kind, self.command(entry), checkpoint) {
            (Kind::Now, ..) => "now".to_owned(),
            (Kind::Outside, ..) => "outside edits".to_owned(),
            (Kind::Run { run, .. }, ..) => one_line(&self.timeline.runs[run].prompt),
            (_, Some(command), _) => one_line(&command.line),
            (_, _, Some(Checkpoint { label: Some(label), .. })) => label.clone(),
            (_, _, Some(checkpoint)) => match checkpoint.cause {
                Cause::Command | Cause::Watch if checkpoint.joined > 0 => {
                    format!("{} steps in one", checkpoint.joined + 1)
                }
                Cause::Create => "created".to_owned(),
                Cause::Command => "before a command".to_owned(),
                Cause::Undo => "after an undo".to_owned(),
                Cause::Restore => "after a restore".to_owned(),
                Cause::Watch => "written".to_owned(),
                Cause::Stop => "stopped".to_owned(),
                Cause::Rewind => self.note(entry).unwrap_or_else(|| "saved before rewind".to_owned()),
                _ => "checkpoint".to_owned(),
            },
            _ => String::new(),
        }
    }

    /// The checkpoints in which a watcher saved some of a command's changes, before its end.
    fn parts<'a>(&'a self, command: &'a Command) -> impl Iterator<Item = u64> + 'a {
        let parent = |number: &u64| self.parent(*number);
        std::iter::successors(command.after.as_ref().and_then(parent), parent).take_while(|&number| {
            number > command.before
                && !self.saved_before.contains(&number)
                && self.checkpoint(number).is_some_and(|own| own.cause == Cause::Watch)
        })
    }
}
