//! A dashboard whose jobs run inline, and whose answers are made the same in every run.

use std::collections::VecDeque;
use std::sync::Arc;

use belay_history::sandbox::{SandboxKind, SandboxState};
use belay_tracing::Span;
use belay_undo::plan::Plan;
use belay_view::waterfall::Trace;
use crossterm::event::KeyCode;
use jiff::{SignedDuration, Timestamp};
use ratatui::Terminal;
use ratatui::backend::TestBackend;

use super::fixture::{Fixture, Quiet};
use super::{NOW, PROJECT};
use crate::draw;
use crate::keys::Key;
use crate::state::{App, Effect, Event, History, Query};

pub(super) struct Session<'a> {
    pub(super) fixture: &'a Fixture,
    pub(super) app: App,
    /// Makes the folder look like a machine, by changing its kind and adding processes to its diffs.
    pub(super) is_machine: bool,
    /// If set, the answers to queries wait here, as if they were slow.
    pub(super) late: Option<Vec<Event>>,
}

impl Session<'_> {
    pub(super) fn send(&mut self, event: Event) {
        let events = std::cell::RefCell::new(VecDeque::from([event]));
        while let Some(event) = { events.borrow_mut().pop_front() } {
            let event = self.pinned(event);
            if let Some(late) = self.late.as_mut().filter(|_| !matches!(event, Event::Key(_))) {
                late.push(event);
                continue;
            }
            for effect in self.app.update(event) {
                let (engine, reporter) = (&self.fixture.engine, &(Arc::new(Quiet) as _));
                let send = |event| events.borrow_mut().push_back(event);
                match effect {
                    // Use the real timeline here, because a step's changes are worked out from the real times.
                    Effect::Query(Query::Diff(sandbox, _, key)) => Query::Diff(
                        sandbox.clone(),
                        sandbox.timeline().unwrap().into(),
                        key,
                    )
                    .run(engine, &Default::default(), reporter, &send),
                    Effect::Query(Query::Tallies(sandbox, _, pairs)) => Query::Tallies(
                        sandbox.clone(),
                        sandbox.timeline().unwrap().into(),
                        pairs,
                    )
                    .run(engine, &Default::default(), reporter, &send),
                    Effect::Query(query) => query.run(engine, &Default::default(), reporter, &send),
                    Effect::Errand(sandbox, errand) => send(Event::Stored(errand.run(&sandbox))),
                    _ => {}
                }
            }
        }
    }

    /// Replaces what differs from run to run: times, sizes, paths and ids.
    fn pinned(&self, event: Event) -> Event {
        let in_project = |mut plan: Box<Plan>| {
            plan.preview.iter_mut().for_each(|preview| preview.only_under = Some(PROJECT.to_owned()));
            plan
        };
        match event {
            Event::Sandboxes(Ok((mut listed, _))) => {
                for info in listed.iter_mut().map(|listed| &mut listed.info) {
                    (info.last_saved_at, info.path) =
                        (NOW - SignedDuration::from_secs(4), Some(PROJECT.to_owned()));
                    if self.is_machine {
                        (info.kind, info.capabilities.saves_processes) = (SandboxKind::Machine, true);
                        info.state = SandboxState::Running;
                    }
                }
                Event::Sandboxes(Ok((listed, 412 << 20)))
            }
            Event::Log(sandbox, Ok(mut log)) => {
                log.entries
                    .iter_mut()
                    .for_each(|entry| entry.time = NOW + SignedDuration::from_secs(entry.seq as i64));
                Event::Log(sandbox, Ok(log))
            }
            Event::History(sandbox, Ok(history)) => {
                let mut timeline = Arc::unwrap_or_clone(history.timeline);
                timeline.steps.iter_mut().for_each(|command| {
                    command.footprint.saved_at = None;
                    (command.trace_id, command.span_id) = (Some("0".to_owned()), Some("exec".to_owned()))
                });
                let mut times: Vec<&mut Timestamp> =
                    timeline.checkpoints.iter_mut().map(|checkpoint| &mut checkpoint.created_at).collect();
                times.extend(
                    timeline.steps.iter_mut().flat_map(|command| {
                        [&mut command.started_at].into_iter().chain(&mut command.ended_at)
                    }),
                );
                times.extend(timeline.runs.iter_mut().map(|run| &mut run.started_at));
                times.extend(timeline.rewinds.iter_mut().map(|rewind| &mut rewind.time));
                times.sort_by(|a, b| b.cmp(a));
                (1..).zip(times).for_each(|(step, time)| *time = NOW - SignedDuration::from_secs(4 * step));
                Event::History(sandbox, Ok(Box::new(History::new(timeline, false))))
            }
            Event::Diff(key, Ok(mut tree), _) => {
                let processes = r#"[{"change": "exited", "pid": 168, "command": "redis-server *:6379", "ports": [6379], "ports_only": false},
                                    {"change": "started", "pid": 201, "command": "python3 worker.py", "ports": [], "ports_only": false}]"#;
                if self.is_machine {
                    Arc::make_mut(&mut tree.tree.diff).processes = serde_json::from_str(processes).unwrap();
                }
                Event::Diff(key, Ok(tree), Default::default())
            }
            Event::Trace(id, _) => {
                let spans = [
                    ("exec", "", 0, 900),
                    ("checkpoint", "exec", 0, 80),
                    ("scan", "checkpoint", 5, 60),
                    ("make", "exec", 80, 800),
                    ("log", "exec", 90, 300),
                ];
                let mut spans = spans.map(|(name, parent, start, end)| Span {
                    trace_id: "4bf92f3577b34da6a3ce929d0e0e4736".to_owned(),
                    span_id: name.to_owned(),
                    parent_span_id: Some(parent.to_owned()),
                    name: name.to_owned(),
                    start: Timestamp::from_millisecond(start).unwrap(),
                    end: Timestamp::from_millisecond(end).ok(),
                    ..Span::default()
                });
                (spans[3].status, spans[3].status_message) =
                    (belay_tracing::Status::Error, Some("exit code 2".to_owned()));
                spans[3].attributes = [("process.exit.code".to_owned(), 2.into())].into_iter().collect();
                Event::Trace(id, Ok(Trace::new(spans.into())))
            }
            Event::Plan(request, Ok(plan)) => Event::Plan(request, Ok(in_project(plan))),

            Event::Versions(path, Ok(mut versions)) => {
                versions.iter_mut().for_each(|one| {
                    one.time = NOW + SignedDuration::from_secs(one.checkpoint.number().0 as i64)
                });
                Event::Versions(path, Ok(versions))
            }
            other => other,
        }
    }

    pub(super) fn press(&mut self, script: &str) -> &mut Self {
        for (index, part) in script.split('\'').enumerate() {
            match index % 2 {
                0 => {
                    part.split_whitespace().for_each(|name| self.send(Event::Key(Key::parse(name).unwrap())))
                }
                _ => part.chars().for_each(|c| self.send(Event::Key(KeyCode::Char(c).into()))),
            }
        }
        self
    }

    pub(super) fn screen(&mut self, columns: u16, rows: u16) -> String {
        self.send(Event::Resize(columns, rows));
        let mut terminal = Terminal::new(TestBackend::new(columns, rows)).unwrap();
        terminal.draw(|frame| draw::draw(frame, &self.app)).unwrap();
        let cells = &terminal.backend().buffer().content;
        cells
            .chunks(columns.max(1).into())
            .map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned() + "\n")
            .collect()
    }
}
