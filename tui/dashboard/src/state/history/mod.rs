//! A sandbox's timeline as rows, newest first, and what each row stands for. [`lanes`] lays the rows out.

mod filter;
mod lanes;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use belay_base::ids::{CheckpointNumber, RunNumber, SessionId, StepId, StepNumber};
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_catalog::runs::Run;
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_history::view::Moment;
use belay_undo::history::StepStatuses;
use belay_view::words::one_line;

pub(crate) use self::filter::{Filter, PathFilter};
use super::{Owner, Pair};

/// Identifies a row, so that the selection stays on it while other rows are added or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RowId {
    Now,
    Checkpoint(CheckpointNumber),
    Step(StepId),
    /// A run's first heading, or the one above the given step.
    Run(RunNumber, Option<StepId>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Now,
    Checkpoint,
    /// A checkpoint that holds outside edits: changes that no recorded command made.
    Outside,
    /// A command, by its index in the timeline's commands.
    Step(usize),
    /// A run's heading with its prompt, above its newest step. `run` is an index into the timeline's runs. `first` and
    /// `last` are the indices of its first and last step in the timeline's commands. Where another run's steps come in
    /// between, the heading is repeated, and `again_above` is the index of the step below it.
    Run {
        run: usize,
        first: usize,
        last: usize,
        again_above: Option<usize>,
    },
    /// The row where a branch's lane joins the given lane. This row cannot be selected.
    Join(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    /// The checkpoint that this row stands for.
    pub(crate) number: Option<CheckpointNumber>,
    pub(crate) lane: usize,
    /// A bit for each other lane that runs past this row.
    pub(crate) passing: u64,
}

/// An agent's conversation.
pub(crate) struct Session {
    /// The agent's name, with a number if the sandbox has several sessions of that agent.
    pub(crate) name: String,
    /// The session's place among the sandbox's sessions, which picks its colour.
    pub(crate) index: usize,
}

pub(crate) struct History {
    pub(crate) sessions: HashMap<SessionId, Session>,
    pub(crate) undone: HashSet<StepNumber>,
    /// Those of `undone` whose undo left some paths as they were.
    pub(crate) partly_undone: HashSet<StepNumber>,
    /// For the steps that have been judged by their output: whether it shows a failure.
    pub(super) verdicts: HashMap<StepNumber, bool>,
    pub(crate) filter: Filter,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) entries: Vec<Entry>,
    pub(crate) lanes: usize,
    pub(crate) head: CheckpointNumber,
    /// The runs whose steps are hidden.
    pub(crate) folded: HashSet<RunNumber>,
    /// Whether checkpoints tell of processes, so that the one before a step may have no changed file.
    lists_processes: bool,
    /// The checkpoints of `saved_before` that are known to hold outside edits. A machine is saved before every command,
    /// so most of these checkpoints need no row.
    edited: HashSet<CheckpointNumber>,
    /// The checkpoints that hold the state just before a command.
    saved_before: HashSet<CheckpointNumber>,
}

impl History {
    pub(crate) fn new(timeline: Timeline, lists_processes: bool) -> Self {
        let head = timeline.head();
        let saved_before = timeline.steps.iter().filter(|step| step.saved).map(|step| step.before).collect();
        let statuses = StepStatuses::new(&timeline);
        let undone =
            timeline.steps.iter().filter(|step| statuses.is_undone(step)).map(|step| step.step).collect();
        let has_paths_left = |step: &&Step| !statuses.left_by_undo(step).is_empty();
        let partly_undone = timeline.steps.iter().filter(has_paths_left).map(|step| step.step).collect();
        let mut history = Self {
            sessions: sessions_of(&timeline),
            undone,
            partly_undone,
            verdicts: HashMap::new(),
            filter: Filter::default(),
            saved_before,
            timeline: Arc::new(timeline),
            entries: Vec::new(),
            lanes: 1,
            head,
            lists_processes,
            edited: HashSet::new(),
            folded: HashSet::new(),
        };
        history.lay_out();
        history
    }

    /// Takes over what the user has chosen and what has been found out, from the history that this one replaces.
    pub(super) fn inherit(&mut self, older: Self) {
        (self.folded, self.verdicts, self.filter) = (older.folded, older.verdicts, older.filter);
        if !self.folded.is_empty() || self.filter.is_set() {
            self.lay_out();
        }
    }

    pub(crate) fn has_failed(&self, step: &Step) -> bool {
        step.exit_code.map_or_else(|| self.verdicts.get(&step.step) == Some(&true), |code| code != 0)
    }

    /// The session of a step's row or of a run's.
    pub(crate) fn session(&self, entry: &Entry) -> Option<&Session> {
        self.sessions.get(&self.command(entry).or_else(|| self.steps(entry).next())?.session?)
    }

    /// The run of a step's row or of a run's.
    pub(crate) fn run_of(&self, entry: &Entry) -> Option<&Run> {
        self.run(entry).or_else(|| self.run_numbered(self.command(entry)?.run?))
    }

    pub(super) fn run_numbered(&self, number: RunNumber) -> Option<&Run> {
        self.timeline
            .runs
            .binary_search_by_key(&number, |run| run.number)
            .ok()
            .map(|index| &self.timeline.runs[index])
    }

    /// Marks these checkpoints as holding outside edits, which gives each a row of its own.
    pub(super) fn show_edits(&mut self, numbers: impl IntoIterator<Item = CheckpointNumber>) {
        let known = self.edited.len();
        self.edited.extend(numbers);
        if self.edited.len() > known {
            self.lay_out();
        }
    }

    pub(super) fn fold(&mut self, runs: HashSet<RunNumber>) {
        if self.folded != runs {
            self.folded = runs;
            self.lay_out();
        }
    }

    pub(crate) fn run(&self, entry: &Entry) -> Option<&Run> {
        if let Kind::Run { run, .. } = entry.kind { self.timeline.runs.get(run) } else { None }
    }

    /// Returns the steps of the run that `entry` stands for, oldest first.
    pub(crate) fn steps(&self, entry: &Entry) -> impl Iterator<Item = &Step> + Clone {
        let range = if let Kind::Run { first, last, .. } = entry.kind { first..last + 1 } else { 0..0 };
        let number = self.run(entry).map(|run| run.number);
        self.timeline.steps[range].iter().filter(move |step| step.run == number)
    }

    pub(crate) fn checkpoint(&self, number: CheckpointNumber) -> Option<&Checkpoint> {
        let checkpoints = &self.timeline.checkpoints;
        checkpoints
            .binary_search_by_key(&number, |checkpoint| checkpoint.id.number())
            .ok()
            .map(|index| &checkpoints[index])
    }

    pub(super) fn parent(&self, number: CheckpointNumber) -> Option<CheckpointNumber> {
        Some(self.checkpoint(number)?.parent.as_ref()?.number())
    }

    pub(crate) fn command(&self, entry: &Entry) -> Option<&Step> {
        if let Kind::Step(index) = entry.kind { self.timeline.steps.get(index) } else { None }
    }

    pub(crate) fn id(&self, entry: &Entry) -> Option<RowId> {
        match entry.kind {
            Kind::Now => Some(RowId::Now),
            Kind::Step(_) => self.command(entry).map(|step| RowId::Step(step.id)),
            Kind::Run { again_above, .. } => self
                .run(entry)
                .map(|run| RowId::Run(run.number, again_above.map(|index| self.timeline.steps[index].id))),
            _ => entry.number.map(RowId::Checkpoint),
        }
    }

    pub(super) fn position(&self, id: RowId) -> Option<usize> {
        match id {
            RowId::Checkpoint(number) => self.position_of(number),
            _ => self.entries.iter().position(|entry| self.id(entry) == Some(id)),
        }
    }

    /// Finds a checkpoint's row, or else the row of the command or run that includes the checkpoint.
    pub(super) fn position_of(&self, number: CheckpointNumber) -> Option<usize> {
        let own = self.entries.iter().position(|entry| entry.number == Some(number));
        own.or_else(|| {
            self.entries
                .iter()
                .rposition(|entry| self.command(entry).is_some_and(|step| step.before == number))
        })
        .or_else(|| {
            let has = |step: &Step| step.after == Some(number) || self.parts(step).any(|part| part == number);
            self.entries
                .iter()
                .position(|entry| self.command(entry).is_some_and(has))
                .or_else(|| self.entries.iter().position(|entry| self.steps(entry).any(has)))
        })
    }

    /// The row of the latest change: that of head, or of a later step that changed only files outside the sandbox.
    pub(super) fn position_of_head(&self) -> Option<usize> {
        let is_later =
            |step: &Step| step.before == self.head && step.after == Some(self.head) && step.outside.is_some();
        self.entries
            .iter()
            .position(|entry| self.command(entry).is_some_and(is_later))
            .or_else(|| self.position_of(self.head))
    }

    /// Returns the two states to compare to see what a row changed.
    pub(crate) fn pair(&self, entry: &Entry) -> Option<Pair> {
        match (entry.kind, self.command(entry)) {
            (Kind::Now, _) => Some(Pair::new(self.head, Moment::Now)),
            (Kind::Run { first, last, .. }, _) => {
                let (first, last) = (&self.timeline.steps[first], &self.timeline.steps[last]);
                let to = if last.ended_at.is_none() {
                    Moment::Now
                } else {
                    Moment::Checkpoint(last.after.unwrap_or(last.before))
                };
                Some(Pair { owner: first.run.map(Owner::Run), ..Pair::new(first.before, to) })
            }
            (_, Some(step)) => {
                let to = if step.ended_at.is_none() { Moment::Now } else { Moment::Checkpoint(step.after?) };
                Some(Pair { owner: Some(Owner::Step(step.step)), ..Pair::new(step.before, to) })
            }
            _ => self.step_to(entry.number?),
        }
    }

    /// Returns the pair that compares a checkpoint's parent with the checkpoint.
    fn step_to(&self, number: CheckpointNumber) -> Option<Pair> {
        Some(Pair::new(self.parent(number)?, Moment::Checkpoint(number)))
    }

    /// Returns the pair for the changes just before a machine's command. If files changed, they get their own row.
    pub(super) fn folded_pair(&self, entry: &Entry) -> Option<Pair> {
        self.step_to(self.command(entry).filter(|step| step.saved && self.lists_processes)?.before)
    }

    /// Whether a pair is one that [`folded_pair`](Self::folded_pair) gives.
    pub(super) fn is_folded(&self, pair: Pair) -> bool {
        let Moment::Checkpoint(number) = pair.to else { return false };
        self.lists_processes && self.step_to(number) == Some(pair) && self.saved_before.contains(&number)
    }

    /// The state that a row ends in.
    pub(crate) fn moment(&self, entry: &Entry) -> Moment {
        let own =
            entry.number.or_else(|| self.command(entry).map(|step| step.before)).map(Moment::Checkpoint);
        self.pair(entry).map(|pair| pair.to).or(own).unwrap_or(Moment::Now)
    }

    /// Returns the checkpoint that a rewind on this row goes to: the row's own checkpoint for a plain checkpoint row,
    /// and the state just before the row for any other.
    pub(super) fn target(&self, entry: &Entry) -> Option<&Checkpoint> {
        self.checkpoint(match (entry.kind, self.command(entry)) {
            (Kind::Checkpoint, _) => entry.number?,
            (_, Some(step)) => step.before,
            _ => self.pair(entry)?.from,
        })
    }

    /// Returns a row's trace id and span id.
    pub(super) fn span(&self, entry: &Entry) -> Option<(&str, &str)> {
        let (trace, span) = match self.command(entry).or_else(|| self.steps(entry).next()) {
            Some(step) => (&step.trace_id, &step.span_id),
            None => self
                .checkpoint(entry.number.unwrap_or(self.head))
                .map(|checkpoint| (&checkpoint.trace_id, &checkpoint.span_id))?,
        };
        trace.as_deref().zip(span.as_deref())
    }

    /// Returns the note of the rewind that moved away from this row's checkpoint.
    pub(crate) fn note(&self, entry: &Entry) -> Option<String> {
        let rewind = self.timeline.rewinds.iter().rfind(|rewind| Some(rewind.saved) == entry.number)?;
        rewind.note.as_ref().map(|note| format!("rewound: {note}"))
    }

    /// Returns the text that the timeline shows for a row.
    pub(crate) fn title(&self, entry: &Entry) -> String {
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

    /// Returns the checkpoints that a watcher took while `command` ran, which hold some of its changes.
    fn parts<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = CheckpointNumber> + 'a {
        let parent = |number: &CheckpointNumber| self.parent(*number);
        std::iter::successors(step.after.as_ref().and_then(parent), parent).take_while(|&number| {
            number > step.before
                && !self.saved_before.contains(&number)
                && self.checkpoint(number).is_some_and(|own| own.cause == Cause::Watch)
        })
    }
}

fn sessions_of(timeline: &Timeline) -> HashMap<SessionId, Session> {
    let mut seen = HashSet::new();
    let agents = timeline.steps.iter().filter(|step| step.actor != "human");
    let all = Vec::from_iter(
        agents.filter_map(|step| Some((step.session.filter(|&id| seen.insert(id))?, &step.actor))),
    );
    let mut ordinals = HashMap::<&String, usize>::new();
    let describe = |(index, &(id, actor)): (usize, &(SessionId, _))| {
        let ordinal = *ordinals.entry(actor).and_modify(|count| *count += 1).or_insert(1);
        let is_alone = all.iter().all(|&(other, name)| other == id || name != actor);
        (
            id,
            Session {
                name: if is_alone { String::clone(actor) } else { format!("{actor}-{ordinal}") },
                index,
            },
        )
    };
    all.iter().enumerate().map(describe).collect()
}
