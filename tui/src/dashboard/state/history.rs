//! A sandbox's timeline as rows, newest first, with branches as lanes.

use std::collections::{HashMap, HashSet};

use belay_engine::{Cause, Checkpoint, Command, Moment, Run, SandboxKind, Timeline};

use super::Pair;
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
    pub(in crate::dashboard) timeline: Timeline,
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

/// Rows in the order in which they happened, each with the row that it follows.
#[derive(Default)]
struct Graph {
    rows: Vec<(Kind, Option<u64>, Option<usize>)>,
    by_checkpoint: HashMap<u64, usize>,
    /// The checkpoint that was head, and the last row that followed from it.
    tip: Option<(u64, usize)>,
}

impl Graph {
    fn after(&self, number: u64) -> Option<usize> {
        self.tip
            .filter(|(head, _)| *head == number)
            .map(|(_, row)| row)
            .or_else(|| self.by_checkpoint.get(&number).copied())
    }

    fn push(&mut self, kind: Kind, number: Option<u64>, parent: Option<usize>) -> usize {
        self.rows.push((kind, number, parent));
        self.rows.len() - 1
    }

    fn push_command(&mut self, index: usize, head: u64) {
        self.tip = Some((head, self.push(Kind::Command(index), None, self.after(head))));
    }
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
            timeline,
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
            (Kind::Now, _) => Some(Pair { from: self.head, to: Moment::Now }),
            (Kind::Run { first, last, .. }, _) => {
                let (first, last) = (&self.timeline.commands[first], &self.timeline.commands[last]);
                Some(Pair { from: first.before, to: Moment::Checkpoint(last.after.unwrap_or(last.before)) })
            }
            (_, Some(command)) if command.running => Some(Pair { from: command.before, to: Moment::Now }),
            (_, Some(command)) => Some(Pair { from: command.before, to: Moment::Checkpoint(command.after?) }),
            _ => self.step_to(entry.number?),
        }
    }

    /// From a checkpoint's parent to it.
    fn step_to(&self, number: u64) -> Option<Pair> {
        Some(Pair {
            from: self.checkpoint(number)?.parent.as_ref()?.number(),
            to: Moment::Checkpoint(number),
        })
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
        let parent = |number: &u64| Some(self.checkpoint(*number)?.parent.as_ref()?.number());
        std::iter::successors(command.after.as_ref().and_then(parent), parent).take_while(|&number| {
            number > command.before
                && !self.saved_before.contains(&number)
                && self.checkpoint(number).is_some_and(|own| own.cause == Cause::Watch)
        })
    }

    fn graph(&self) -> Graph {
        let Timeline { checkpoints, commands, rewinds, .. } = &self.timeline;
        let made = |command: &Command| command.after.filter(|&after| after != command.before);
        let makers: HashMap<u64, usize> = commands
            .iter()
            .enumerate()
            .filter_map(|(index, command)| Some((made(command)?, index)))
            .collect();
        let revisited: HashSet<u64> = rewinds.iter().map(|rewind| rewind.target).chain([self.head]).collect();
        let parts: HashSet<u64> = commands.iter().flat_map(|command| self.parts(command)).collect();
        let is_own_row =
            |index: usize, command: &Command| made(command).is_none_or(|after| makers[&after] != index);
        let (running, idle): (Vec<_>, Vec<_>) = commands
            .iter()
            .enumerate()
            .filter(|(index, command)| is_own_row(*index, command))
            .partition(|(_, command)| command.running);
        let (mut idle, mut rewinds) = (idle.into_iter().peekable(), rewinds.iter().peekable());

        let mut graph = Graph::default();
        // Commands that changed nothing, and rewinds, take their places by time.
        let mut catch_up = |graph: &mut Graph, until: jiff::Timestamp| loop {
            let next_rewind = rewinds.peek().map_or(until, |rewind| rewind.time.min(until));
            if let Some((index, command)) = idle.next_if(|(_, command)| command.started_at < next_rewind) {
                graph.push_command(
                    index,
                    made(command)
                        .filter(|after| graph.by_checkpoint.contains_key(after))
                        .unwrap_or(command.before),
                );
            } else if rewinds.next_if(|rewind| rewind.time < until).is_some() {
                graph.tip = None;
            } else {
                return;
            }
        };
        for checkpoint in checkpoints {
            catch_up(&mut graph, checkpoint.created_at);
            let number = checkpoint.id.number();
            let mut row = checkpoint.parent.as_ref().and_then(|parent| graph.after(parent.number()));
            let is_automatic =
                matches!(checkpoint.cause, Cause::Command | Cause::Watch) && checkpoint.label.is_none();
            let maker = makers.get(&number);
            if let Some(&index) = maker {
                row = Some(graph.push(Kind::Command(index), is_automatic.then_some(number), row));
            }
            let is_awaited =
                number == self.head && running.iter().any(|(_, command)| command.before == number);
            let kind = match maker {
                _ if !is_automatic => Some(Kind::Checkpoint),
                Some(_) => None,
                None if checkpoint.joined > 0 && !parts.contains(&number) => Some(Kind::Checkpoint),
                None if parts.contains(&number) => revisited.contains(&number).then_some(Kind::Checkpoint),
                None if checkpoint.cause == Cause::Watch => {
                    let is_during = running.iter().any(|(_, command)| command.before < number);
                    Some(if is_during { Kind::Checkpoint } else { Kind::Outside })
                }
                None if self.kind == SandboxKind::Folder || self.edited.contains(&number) => {
                    Some(Kind::Outside)
                }
                None => (revisited.contains(&number) && !is_awaited).then_some(Kind::Checkpoint),
            };
            let row = kind.map(|kind| graph.push(kind, Some(number), row)).or(row);
            graph.by_checkpoint.extend(row.map(|row| (number, row)));
            graph.tip = row.map(|row| (number, row));
        }
        catch_up(&mut graph, jiff::Timestamp::MAX);
        running.into_iter().for_each(|(index, _)| graph.push_command(index, self.head));
        graph.push(Kind::Now, None, graph.after(self.head));
        graph
    }

    /// The row of each run that has steps, by its number.
    fn headings(&self) -> HashMap<u64, Kind> {
        let mut headings = HashMap::new();
        for (index, command) in self.timeline.commands.iter().enumerate() {
            let Some(number) = command.run else { continue };
            let Ok(run) = self.timeline.runs.binary_search_by_key(&number, |run| run.number) else {
                continue;
            };
            if let Kind::Run { last, .. } =
                headings.entry(number).or_insert(Kind::Run { run, first: index, last: index })
            {
                *last = index;
            }
        }
        headings
    }

    fn lay_out(&mut self) {
        // For each lane, the row that it runs down to.
        let mut lanes: Vec<Option<usize>> = Vec::new();
        self.entries.clear();
        let mut headings = self.headings();
        for (row, (kind, number, parent)) in self.graph().rows.into_iter().enumerate().rev() {
            let lane = [Some(row), None]
                .into_iter()
                .find_map(|wanted| lanes.iter().position(|&awaited| awaited == wanted))
                .unwrap_or(lanes.len());
            lanes.resize(lanes.len().max(lane + 1), None);
            let begins_lane = lanes[lane].take().is_none();
            let passing = |lanes: &[Option<usize>]| {
                lanes
                    .iter()
                    .take(64)
                    .enumerate()
                    .map(|(lane, awaited)| u64::from(awaited.is_some()) << lane)
                    .sum()
            };
            let entry = Entry { kind, number, lane, passing: passing(&lanes) };
            let run = self.command(&entry).and_then(|command| command.run);
            let heading = run.and_then(|run| headings.remove(&run));
            // A branch must keep a row to begin with.
            let is_hidden =
                run.is_some_and(|run| self.folded.contains(&run)) && (heading.is_some() || !begins_lane);
            self.entries.extend(heading.map(|kind| Entry { kind, number: None, ..entry }));
            self.entries.extend((!is_hidden).then_some(entry));
            // Two lanes that run to the same row become the left one of the two.
            match lanes.iter().position(|&awaited| awaited.is_some() && awaited == parent) {
                Some(other) => {
                    lanes[other] = None;
                    self.entries.push(Entry {
                        kind: Kind::Join(lane.min(other)),
                        number: None,
                        lane: lane.max(other),
                        passing: passing(&lanes),
                    });
                    lanes[lane.min(other)] = parent;
                }
                None => lanes[lane] = parent,
            }
        }
        self.lanes = lanes.len();
    }
}
