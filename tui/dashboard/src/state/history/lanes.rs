//! Decides which checkpoints, commands and runs get a row, and in which lane (column of the branch graph).

use std::collections::{HashMap, HashSet};

use belay_base::ids::{CheckpointNumber, RunNumber};
use belay_catalog::checkpoints::Cause;
use belay_catalog::runs::Decision;
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;

use super::{Entry, History, Kind};

/// The rows in chronological order, each with its checkpoint number and its parent row.
#[derive(Default)]
struct Graph {
    rows: Vec<(Kind, Option<CheckpointNumber>, Option<usize>)>,
    by_checkpoint: HashMap<CheckpointNumber, usize>,
    /// The checkpoint that was head at this point in the history, and the last row added on top of it.
    tip: Option<(CheckpointNumber, usize)>,
}

impl Graph {
    fn after(&self, number: CheckpointNumber) -> Option<usize> {
        self.tip
            .filter(|(head, _)| *head == number)
            .map(|(_, row)| row)
            .or_else(|| self.by_checkpoint.get(&number).copied())
    }

    fn push(&mut self, kind: Kind, number: Option<CheckpointNumber>, parent: Option<usize>) -> usize {
        self.rows.push((kind, number, parent));
        self.rows.len() - 1
    }

    /// Adds a step that changed nothing and was not taken back. It stays on the way to head, whatever leaves `head` later.
    fn push_lasting(&mut self, index: usize, head: CheckpointNumber) {
        let row = self.push(Kind::Step(index), None, self.by_checkpoint.get(&head).copied());
        self.by_checkpoint.insert(head, row);
        self.tip.take_if(|(own, _)| *own == head);
    }

    fn push_command(&mut self, index: usize, head: CheckpointNumber) {
        self.tip = Some((head, self.push(Kind::Step(index), None, self.after(head))));
    }
}

impl History {
    fn graph(&self) -> Graph {
        let Timeline { checkpoints, steps: commands, rewinds, .. } = &*self.timeline;
        // A step that has left a server running has no end yet. Its changes so far are in the first checkpoint after it.
        let first_after = |command: &Step| {
            let later = &checkpoints[checkpoints.partition_point(|own| own.id.number() <= command.before)..];
            let next = later.iter().find(|own| own.created_at >= command.started_at)?.id.number();
            let is_own = self.parent(next) == Some(command.before)
                && commands.iter().all(|other| other.after != Some(next));
            is_own.then_some(next)
        };
        let made = |command: &Step| match command.after {
            None if command.running && command.saved && command.ran_in_background() => first_after(command),
            after => after.filter(|&after| after != command.before),
        };
        let makers: HashMap<CheckpointNumber, usize> = commands
            .iter()
            .enumerate()
            .filter_map(|(index, command)| Some((made(command)?, index)))
            .collect();
        let revisited: HashSet<CheckpointNumber> =
            rewinds.iter().map(|rewind| rewind.target).chain([self.head]).collect();
        let parts: HashSet<CheckpointNumber> =
            commands.iter().flat_map(|command| self.parts(command)).collect();
        let is_own_row =
            |index: usize, command: &Step| made(command).is_none_or(|after| makers[&after] != index);
        let (running, idle): (Vec<_>, Vec<_>) = commands
            .iter()
            .enumerate()
            .filter(|(index, command)| is_own_row(*index, command))
            .partition(|(_, command)| command.running);
        let (mut idle, mut rewinds) = (idle.into_iter().peekable(), rewinds.iter().peekable());

        let (mut graph, lineage) =
            (Graph::default(), HashSet::<CheckpointNumber>::from_iter(self.timeline.ancestry(self.head)));
        // Add the commands that changed nothing, and account for the rewinds, in time order up to `until`.
        let mut catch_up = |graph: &mut Graph, until: jiff::Timestamp| loop {
            let next_rewind = rewinds.peek().map_or(until, |rewind| rewind.time.min(until));
            if let Some((index, command)) = idle.next_if(|(_, command)| command.started_at < next_rewind) {
                let at = made(command)
                    .filter(|after| graph.by_checkpoint.contains_key(after))
                    .unwrap_or(command.before);
                let is_rejected = command
                    .run
                    .and_then(|run| self.run_numbered(run))
                    .is_some_and(|run| run.decision == Some(Decision::Rejected));
                let is_lasting =
                    command.run.is_some() && !is_rejected && !self.undone.contains(&command.step);
                match self
                    .timeline
                    .ancestry(at)
                    .find(|number| !is_lasting || lineage.contains(number))
                    .filter(|_| is_lasting)
                {
                    Some(on_the_way) => graph.push_lasting(index, on_the_way),
                    None => graph.push_command(index, at),
                }
            } else if rewinds.next_if(|rewind| rewind.time < until).is_some() {
                graph.tip = None;
            } else {
                return;
            }
        };
        // A step that leaves a server has no checkpoint at its end, so the watcher may be the first to save its files.
        let in_background =
            Vec::from_iter(self.timeline.steps.iter().filter(|step| step.ran_in_background()));
        for checkpoint in checkpoints {
            catch_up(&mut graph, checkpoint.created_at);
            let number = checkpoint.id.number();
            let mut row = checkpoint.parent.as_ref().and_then(|parent| graph.after(parent.number()));
            let is_automatic =
                matches!(checkpoint.cause, Cause::Command | Cause::Watch) && checkpoint.label.is_none();
            let maker = makers.get(&number);
            if let Some(&index) = maker {
                row = Some(graph.push(Kind::Step(index), is_automatic.then_some(number), row));
            }
            let is_awaited =
                number == self.head && running.iter().any(|(_, command)| command.before == number);
            let kind = match maker {
                _ if !is_automatic => Some(Kind::Checkpoint),
                Some(_) => None,
                None if checkpoint.joined > 0 && !parts.contains(&number) => Some(Kind::Checkpoint),
                None if parts.contains(&number) => revisited.contains(&number).then_some(Kind::Checkpoint),
                None if checkpoint.cause == Cause::Watch => {
                    let is_first_after = |step: &&Step| {
                        checkpoint.parent.as_ref().is_some_and(|parent| parent.number() == step.before)
                            && step.started_at < checkpoint.created_at
                    };
                    let is_during = running.iter().any(|(_, command)| command.before < number)
                        || in_background.iter().any(is_first_after);
                    Some(if is_during { Kind::Checkpoint } else { Kind::Outside })
                }
                None if !self.lists_processes || self.edited.contains(&number) => Some(Kind::Outside),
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

    /// Returns the heading row of each run that has steps, keyed by the run's number.
    fn headings(&self) -> HashMap<RunNumber, Kind> {
        let mut headings = HashMap::new();
        for (index, step) in self.timeline.steps.iter().enumerate() {
            let Some(number) = step.run else { continue };
            let Ok(run) = self.timeline.runs.binary_search_by_key(&number, |run| run.number) else {
                continue;
            };
            if let Kind::Run { last, .. } = headings.entry(number).or_insert(Kind::Run {
                run,
                first: index,
                last: index,
                again_above: None,
            }) {
                *last = index;
            }
        }
        headings
    }

    pub(super) fn lay_out(&mut self) {
        // For each lane, the row further down that the lane leads to.
        let mut lanes: Vec<Option<usize>> = Vec::new();
        self.entries.clear();
        let (headings, mut headed, mut last_run, is_flat) =
            (self.headings(), HashSet::new(), None, self.filter.is_set());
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
            let entry = if is_flat {
                Entry { kind, number, lane: 0, passing: 0 }
            } else {
                Entry { kind, number, lane, passing: passing(&lanes) }
            };
            if !self.passes(&entry) {
                continue;
            }
            let run = self.command(&entry).and_then(|step| step.run);
            let heading = run
                .filter(|run| last_run != Some(*run) && !(self.folded.contains(run) && headed.contains(run)))
                .and_then(|run| {
                    let (mut heading, is_first) = (*headings.get(&run)?, headed.insert(run));
                    if let (Kind::Run { again_above, .. }, Kind::Step(index), false) =
                        (&mut heading, kind, is_first)
                    {
                        *again_above = Some(index);
                    }
                    last_run = Some(run);
                    Some(heading)
                });
            // Hide the steps of a folded run, except one that starts a branch and has no heading to replace it.
            let is_hidden = run.is_some_and(|run| self.folded.contains(&run))
                && (heading.is_some() || !begins_lane || is_flat);
            self.entries.extend(heading.map(|kind| Entry { kind, number: None, ..entry }));
            self.entries.extend((!is_hidden).then_some(entry));
            // Two lanes that lead to the same row merge into the left one.
            match lanes.iter().position(|&awaited| awaited.is_some() && awaited == parent) {
                _ if is_flat => {}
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
        self.lanes = if is_flat { 1 } else { lanes.len() };
    }
}
