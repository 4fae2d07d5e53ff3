//! Applies the results of jobs to the state. The result of an outdated query is dropped.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_history::view::Moment;
use belay_review::test_command::Health;
use belay_view::changes::Tally;
use belay_view::document::{NEW, OLD};

use super::{
    App, Busy, Confirming, Dialog, DiffKey, Done, Effect, Event, History, Landing, Listed, Log, Pair, Pane,
    Spans, Stream, Tab,
};

impl App {
    pub(super) fn receive(&mut self, answer: Event) {
        let is_current = |app: &Self, sandbox| app.sandbox().is_some_and(|current| current.is(sandbox));
        match answer {
            Event::StoreChanged { timeline, spans } => {
                if timeline {
                    self.reload();
                }
                if spans {
                    self.current.asked.trace = None;
                }
            }
            Event::Sandboxes(Ok((listed, bytes))) => {
                self.store_bytes = bytes;
                self.relist(listed);
            }
            Event::Sandboxes(Err(error)) => {
                self.sandboxes.get_or_insert_default();
                self.warn(error.to_string());
            }
            Event::History(sandbox, history) if is_current(self, &sandbox) => self.replace_history(history),
            Event::Review(sandbox, review) if is_current(self, &sandbox) => self.replace_review(review),
            Event::Diff(key, tree, cost) if self.current.asked.diff.as_ref() == Some(&key) => {
                if key.pair.to == Moment::Now {
                    self.looked(cost);
                }
                self.replace_diff(key, tree);
            }
            Event::Tally(sandbox, pair, tally, cost) if is_current(self, &sandbox) => {
                if pair.to == Moment::Now {
                    self.looked(cost);
                }
                self.count(pair, tally);
            }
            Event::Content(key, file, loaded) if self.content_key().as_ref() == Some(&key) => {
                _ = self.with_stream(|stream, frame| stream.receive(file, key, loaded, frame.palette))
            }
            Event::Colours { key, file, first, lines, is_last }
                if self.content_key().as_ref() == Some(&key) =>
            {
                if let Some(viewer) = self.stream_mut().and_then(|stream| stream.viewer_mut(file)) {
                    // A query that was started again repeats the colours that are known already.
                    for (known, more) in
                        viewer.colours.iter_mut().zip(lines).filter(|(known, _)| known.len() >= first)
                    {
                        known.extend(more.into_iter().skip(known.len() - first));
                    }
                    viewer.is_coloured = is_last;
                }
            }
            Event::Blame(key, file, authors) if self.content_key().as_ref() == Some(&key) => {
                if let Some(viewer) = self.stream_mut().and_then(|stream| stream.viewer_mut(file)) {
                    // The authors are of no use if they are those of another version than the one in view.
                    let [old, new] = authors;
                    viewer.blame = Some([(OLD, old), (NEW, new)].map(|(side, own)| {
                        own.filter(|own| viewer.side(side).is_some_and(|side| side.text() == own.text))
                    }));
                }
            }
            Event::Moves(key, moves) if self.shows(&key) => {
                _ = self.with_stream(|stream, frame| stream.receive_moves(moves, frame.palette))
            }
            Event::Found { key, file: Some(file), backwards } if self.shows(&key) => {
                self.show_file(file, Landing::Match { backwards })
            }
            Event::Found { key, .. } if self.shows(&key) => self.warn_not_found(),
            Event::Output(key, printed) if self.current.asked.output.as_ref() == Some(&key) => {
                self.replace_output(key, printed)
            }
            Event::Processes(sandbox, all) if is_current(self, &sandbox) => {
                self.current.processes = Some(all);
                self.list_tab();
            }
            Event::Notes(sandbox, notes) if is_current(self, &sandbox) => {
                self.current.asked.contents += u64::from(notes.comments != self.current.notes.comments);
                self.current.notes = notes;
            }
            Event::Failures(sandbox, verdicts) if is_current(self, &sandbox) => {
                if let Some(history) = self.history_mut() {
                    history.verdicts.extend(verdicts);
                }
                if self.history().is_some_and(|history| history.filter.failed) {
                    self.change_filter(|_| ());
                }
            }
            Event::Touching(path, versions) => self.receive_touching(&path, versions),
            Event::Unreadable(name, error) if self.unreadable.insert(name.clone()) => {
                self.warn(format!("{name} is not listed, since it cannot be read: {error}"))
            }
            Event::Probe(probe)
                if self.sandbox().is_some_and(|own| {
                    own.name().checkpoint(probe.checkpoint.number()) == probe.checkpoint
                }) =>
            {
                self.current.probes.insert(probe.checkpoint.number(), probe);
            }
            Event::Stored(Err(error)) | Event::Returned(Err(error)) => {
                self.dialog = Some(Dialog::Failure(error))
            }
            Event::Stored(Ok(())) => self.reload(),
            Event::Returned(Ok(())) => {
                self.reload();
                self.current.asked.look_again();
            }
            Event::Trace(id, trace) if self.trace_id() == Some(&id) => {
                let older = self.current.spans.take().and_then(Result::ok);
                let is_new = older.as_ref().is_none_or(|older| older.id != id);
                self.current.spans = Some(trace.map(|trace| Spans::new(id, trace, older)));
                is_new.then(|| self.select_span());
            }
            Event::Plan(request, plan) => {
                if let Some(Dialog::Confirm(confirming)) = &mut self.dialog {
                    confirming.receive(*request, plan);
                }
            }
            Event::Versions(path, found) => {
                if let Some(Dialog::Versions(versions)) = &mut self.dialog
                    && versions.path == path
                {
                    versions.found = Some(found.map(|oldest_first| oldest_first.into_iter().rev().collect()));
                }
            }
            Event::Log(sandbox, log) if is_current(self, &sandbox) => self.replace_log(log),
            Event::Progress(activity, done, total) => {
                self.busy = self.busy.take().map(|busy| Busy { activity, done, total, ..busy })
            }
            Event::Notice(text) => self.warn(
                self.notice
                    .iter()
                    .filter(|notice| notice.is_warning)
                    .fold(text, |text, earlier| format!("{}; {text}", earlier.text)),
            ),
            Event::Finished(outcome) => self.finish(outcome),
            _ => {}
        }
    }

    fn shows(&self, key: &DiffKey) -> bool {
        self.current.changes.as_ref().is_some_and(|(own, _)| own == key)
    }

    fn reload(&mut self) {
        self.listed_at = None;
        (self.current.asked.history, self.current.asked.log, self.current.asked.review) = Default::default();
    }

    /// Stores a reloaded log, and keeps the same entry selected. A selection on the newest entry moves to the new
    /// newest entry instead, unless it is on a refused host that the user could allow.
    fn replace_log(&mut self, log: Result<Box<Log>>) {
        let at = self.current.list_cursor.at;
        let selected =
            self.log().and_then(|log| log.entries.get(at)).filter(|_| at > 0 || self.remedy().is_some());
        let selected = selected.map(|entry| entry.seq);
        self.current.log = Some(log);
        if self.tab == Tab::Log {
            let row =
                self.log().and_then(|log| log.entries.iter().position(|entry| Some(entry.seq) == selected));
            self.current.list_cursor.at = row.unwrap_or(0);
            self.list_tab();
        }
    }

    fn relist(&mut self, listed: Vec<Listed>) {
        let wanted = listed.iter().position(|listed| Some(&listed.info.name) == self.wanted.as_ref());
        self.wanted.take_if(|_| wanted.is_some());
        let same = || {
            listed.iter().position(|listed| self.sandbox().is_some_and(|sandbox| sandbox.is(&listed.sandbox)))
        };
        let latest = || (0..listed.len()).max_by_key(|&index| listed[index].info.last_saved_at);
        self.sandbox_cursor.at = wanted.or_else(same).or_else(latest).unwrap_or(self.sandbox_cursor.at);
        self.sandboxes = Some(listed);
    }

    fn replace_history(&mut self, mut history: Result<Box<History>>) {
        // Skip an unchanged timeline. Reading a machine's live state also writes to the catalog, and that write must
        // not trigger another read.
        if self.history().zip(history.as_ref().ok()).is_none_or(|(old, new)| old.timeline != new.timeline) {
            let selected = self.entry_id();
            if let (Some(Ok(old)), Ok(new)) = (self.current.history.take(), &mut history) {
                new.inherit(*old);
            }
            (self.current.asked.failures, self.current.asked.touching) = (false, None);
            self.current.history = Some(history);
            self.current.asked.look_again();
            self.current.tallies.retain(|pair, _| pair.to != Moment::Now);
            let row = selected.and_then(|id| self.history()?.position(id));
            self.current.asked.follow_head |= row.is_none();
            self.current.cursor.at = row.unwrap_or(0);
            self.show_outside_edits();
        }
        // An attempt opens on the live row, which shows all of its changes.
        if std::mem::take(&mut self.current.asked.follow_head)
            && self.selected().is_none_or(|own| own.info.attempt.is_none())
        {
            self.select_head();
        }
    }

    fn count(&mut self, pair: Pair, tally: Option<Tally>) {
        self.current.tallies.insert(pair, tally);
        if self.history().is_some_and(|history| history.is_folded(pair))
            && tally.is_some_and(|tally| tally.files() > 0)
        {
            self.show_outside_edits();
        }
    }

    fn show_outside_edits(&mut self) {
        let selected = self.entry_id();
        let Some(Ok(history)) = &mut self.current.history else { return };
        let edited = self.current.tallies.iter().filter(|(pair, tally)| {
            history.is_folded(**pair) && tally.is_some_and(|tally| tally.files() > 0)
        });
        let numbers: Vec<CheckpointNumber> = edited
            .filter_map(
                |(pair, _)| if let Moment::Checkpoint(number) = pair.to { Some(number) } else { None },
            )
            .collect();
        history.show_edits(numbers);
        self.current.cursor.at =
            selected.and_then(|id| history.position(id)).unwrap_or(self.current.cursor.at);
    }

    fn replace_diff(&mut self, key: DiffKey, mut stream: Result<Box<Stream>>) {
        let older = self.current.changes.take();
        // A run's diff grows with each of its steps.
        let is_refresh = older.as_ref().is_some_and(|(older, _)| {
            older.pair == key.pair || (older.pair.owner.is_some() && older.pair.owner == key.pair.owner)
        });
        match (&mut stream, older) {
            (Ok(stream), Some((_, Ok(older)))) if is_refresh => {
                // Until the user goes into the files, a file that is added at the top comes into view.
                let stays_at_start = older.is_at_start() && !matches!(self.focus, Pane::Detail | Pane::Diff);
                stream.inherit(*older);
                if stays_at_start {
                    stream.go_to_first(Landing::Start);
                }
            }
            (Ok(stream), _) if self.focus == Pane::Diff => stream.go_to_first(Landing::FirstHunk),
            _ => {}
        }
        self.count(key.pair, stream.as_ref().ok().map(|stream| stream.tree.tally));
        self.current.changes = Some((key, stream));
        self.current.list_cursor.at *= usize::from(is_refresh || matches!(self.tab, Tab::Log | Tab::Review));
        self.select_wanted_file();
        self.list_tab();
    }

    fn finish(&mut self, outcome: Result<Done, Error>) {
        self.effects.extend(self.busy.take().and_then(|busy| busy.exit).map(Effect::Exit));
        self.reload();
        self.current.asked.look_again();
        // A warning from during the operation matters more than its success message, so keep the warning.
        let warning = self.notice.take().filter(|notice| notice.is_warning);
        let text = match outcome {
            Ok(Done::Moved(text)) => {
                self.current.asked.follow_head = true;
                self.current.mark = None;
                text
            }
            Ok(Done::Said(text)) => text,
            Ok(Done::Merged(origin, text)) => {
                (self.wanted, self.focus, self.marked_sandbox) = (Some(origin), Pane::Timeline, None);
                text
            }
            Ok(Done::Created(name)) => format!("{} is ready", self.wanted.insert(name)),
            Ok(Done::NeedsConsent(sandbox, request, refusal)) => {
                self.notice = warning;
                return self.dialog = Some(Dialog::Confirm(Confirming::new(sandbox, *request, refusal)));
            }
            Ok(Done::HomePlanned(sandbox, plan)) => {
                self.notice = warning;
                return self.dialog = Some(Dialog::ApplyHome(sandbox, plan));
            }
            Ok(Done::Checked(probe)) if probe.result != Health::Good => {
                return self.warn(Self::describe_probe(&probe));
            }
            Ok(Done::Checked(probe)) => Self::describe_probe(&probe),
            Ok(Done::Bisected(found)) => self.show_culprit(&found),
            Err(error) if error.kind() == ErrorKind::Cancelled => error.to_string(),
            Err(error) => return self.dialog = Some(Dialog::Failure(error)),
        };
        match warning {
            Some(warning) => self.warn(format!("{}; {text}", warning.text)),
            None => self.say(text),
        }
    }
}
