//! A conversation's commands. Each process that records one lives for a single event, so the catalog has all state.

use belay_tracing::{TraceContext, mark_failed};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};
use serde_json::json;
use tracing::field::Empty;

use super::{head, notice};
use crate::engine::Engine;
use crate::error::Result;
use crate::log::{self, Event, LogKind};
use crate::risk::{Risk, mask};
use crate::sandbox::{Sandbox, SandboxId};
use crate::step::{Beginning, Step};
use crate::store::Time;
use crate::timeline::Command;

const MAX_LINE: usize = 64 << 10;
const MAX_OUTPUT: usize = 2 << 10;
/// Read beyond what is kept, so that a credential that lies across the cut is still recognised.
const MASK_MARGIN: usize = 4 << 10;

pub(crate) type SessionId = i64;

pub(crate) struct Session {
    pub(super) sandbox: Sandbox,
    pub(super) id: SessionId,
    pub(super) is_inside: bool,
    /// Its commands count as running while this process does.
    waiter: u32,
}

pub(crate) struct Call<'a> {
    /// What pairs its end with its beginning.
    pub(crate) key: &'a str,
    pub(crate) line: &'a str,
    pub(crate) risk: Risk,
}

#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub(crate) exit_code: Option<i32>,
    pub(crate) output: String,
}

/// Why the ends of a session's open commands are no longer waited for. One that comes all the same is recorded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Silence {
    /// The agent has gone on, so they were refused or are in the background. No change is held against them.
    WentOn,
    /// They may have run in part.
    Interrupted,
}

/// The sandbox of a session on the host.
#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub(super) id: SessionId,
    pub(super) sandbox: Option<SandboxId>,
}

impl Binding {
    pub(super) fn find(engine: &Engine, key: &str) -> Result<Option<Self>> {
        engine.store.read(|db| Self::select(db, &engine.host.actor, key))
    }

    /// Says whether it is new: two hooks may be called for one event.
    pub(super) fn make(engine: &Engine, key: &str, sandbox: Option<SandboxId>) -> Result<(Self, bool)> {
        engine.store.write(|db| {
            if let Some(known) =
                Self::select(db, &engine.host.actor, key)?.filter(|known| known.sandbox == sandbox)
            {
                return Ok((known, false));
            }
            let sql = "INSERT INTO sessions (sandbox, actor, key, is_inside) VALUES (?, ?, ?, 0)";
            db.execute(sql, (sandbox, &engine.host.actor, key))?;
            Ok((Self { id: db.last_insert_rowid(), sandbox }, true))
        })
    }

    fn select(db: &Connection, actor: &str, key: &str) -> Result<Option<Self>> {
        let sql =
            "SELECT id, sandbox FROM sessions WHERE key = ? AND actor = ? AND NOT is_inside ORDER BY id DESC";
        Ok(db
            .query_row(sql, (key, actor), |row| Ok(Self { id: row.get(0)?, sandbox: row.get(1)? }))
            .optional()?)
    }
}

impl Session {
    pub(super) fn on_host(sandbox: Sandbox, id: SessionId, waiter: u32) -> Self {
        Self { sandbox, id, is_inside: false, waiter }
    }

    /// For a helper process, whose parent is the machine's supervisor.
    pub(crate) fn inside(sandbox: &Sandbox, key: &str) -> Result<Self> {
        let id = sandbox.engine.store.write(|db| {
            let values = (sandbox.id, &sandbox.engine.host.actor, key);
            let sql = "SELECT id FROM sessions WHERE sandbox = ? AND actor = ? AND key = ? AND is_inside";
            let insert =
                "INSERT INTO sessions (sandbox, actor, key, is_inside) VALUES (?, ?, ?, 1) RETURNING id";
            let known = db.query_row(sql, values, |row| row.get(0)).optional()?;
            Ok(known.map_or_else(|| db.query_row(insert, values, |row| row.get(0)), Ok)?)
        })?;
        Ok(Self {
            sandbox: sandbox.clone(),
            id,
            is_inside: true,
            waiter: std::os::unix::process::parent_id(),
        })
    }

    /// For a command, under the current run's.
    pub(crate) fn span(&self, name: &str) -> Result<tracing::Span> {
        let span = tracing::info_span!(
            "call",
            otel.name = name,
            belay.sandbox = %self.sandbox.name,
            gen_ai.operation.name = Empty,
            gen_ai.tool.name = Empty,
            gen_ai.tool.call.id = Empty,
        );
        Ok(match self.run_trace()? {
            Some(run) => {
                run.adopt(&span);
                span
            }
            None => self.sandbox.engine.continuing(span),
        })
    }

    /// An agent on the host does not start a machine whose mount it works in.
    pub(crate) fn save(sandbox: &Sandbox) -> Result<u64> {
        let known = sandbox.checkpoint_at(sandbox.head_number()?)?;
        Ok(Step::save_with(sandbox, &known, Sandbox::save_as_it_is)?.id.number())
    }

    /// Records a call that starts from checkpoint `before`, unless it must be denied. Returns the denial.
    pub(crate) fn begin(
        &self,
        call: &Call,
        before: Option<u64>,
        span: &tracing::Span,
    ) -> Result<Option<String>> {
        self.write(|db| {
            if let Some(denial) = self.take_denial(db, call.line)? {
                mark_failed(span, "denied after a rewind");
                return Ok(Some(denial));
            }
            let sql = "SELECT 1 FROM calls JOIN commands ON id = command
                       WHERE calls.session = ? AND output IS NULL AND key = ? AND before = ? AND ended_at IS NULL";
            // Two hooks were called for it.
            if db.prepare(sql)?.exists((self.id, call.key, before))? {
                return Ok(None);
            }
            self.stop_waiting(db, Silence::WentOn)?;
            let line = head(call.line, MAX_LINE);
            let beginning = Beginning { waiter: self.waiter, session: Some(self.id), ..Beginning::new("", &line, call.risk) };
            let command = self.sandbox.begin_command(db, &beginning, before, span)?;
            db.execute("INSERT INTO calls (command, session, key) VALUES (?, ?, ?)", (command, self.id, call.key))?;
            self.reopen_run(db).map(|()| None)
        })
    }

    /// The newest call with this key whose end has not been reported.
    pub(crate) fn awaited(&self, key: &str) -> Result<Option<Command>> {
        self.sandbox.engine.store.read(|db| {
            let sql = "SELECT max(command) FROM calls WHERE session = ? AND key = ? AND output IS NULL";
            let id: Option<u64> = db.query_row(sql, (self.id, key), |row| row.get(0))?;
            id.map(|id| self.sandbox.command(db, id)).transpose()
        })
    }

    /// The end is recorded even if `save` fails.
    pub(crate) fn end(
        &self,
        command: &Command,
        outcome: &Outcome,
        save: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        let span = tracing::info_span!("result", belay.sandbox = %self.sandbox.name, process.exit.code = outcome.exit_code);
        command.trace().into_iter().for_each(|parent| parent.adopt(&span));
        if let Some(code) = outcome.exit_code.filter(|&code| code != 0) {
            mark_failed(&span, format_args!("exit code {code}"));
        }
        let (ended, saved) = (Timestamp::now(), span.in_scope(save));
        let tail =
            |text: &str, limit| text[text.ceil_char_boundary(text.len().saturating_sub(limit))..].to_owned();
        let output = tail(&mask(&tail(&outcome.output, MAX_OUTPUT + MASK_MARGIN)), MAX_OUTPUT);
        self.write(|db| {
            let after = saved.as_ref().ok().copied().filter(|_| command.saved);
            match db.execute(
                "UPDATE calls SET output = ? WHERE command = ? AND output IS NULL",
                (output, command.id),
            )? {
                0 => Ok(()),
                _ => self.sandbox.end_command(db, command.id, ended, outcome.exit_code, after),
            }
        })?;
        drop(span);
        self.prolong(command.trace().into_iter().chain(self.run_trace()?));
        saved.map(drop)
    }

    /// Records that a call was denied. The agent has then heard all that it was to be told.
    pub(super) fn deny(&self, line: &str, reason: &str) -> Result<()> {
        self.write(|db| {
            if self.is_inside {
                notice::take(db, self.id)?;
            }
            self.log_denial(db, line, reason)
        })
    }

    /// For a call that gets no row. Returns the denial, if it must be denied.
    pub(super) fn pass(&self, line: &str) -> Result<Option<String>> {
        self.write(|db| self.stop_waiting(db, Silence::WentOn).and_then(|()| self.take_denial(db, line)))
    }

    fn take_denial(&self, db: &Connection, line: &str) -> Result<Option<String>> {
        let denial = notice::take(db, self.id)?.map(|text| notice::denial(&text));
        denial.iter().try_for_each(|denial| self.log_denial(db, line, denial)).map(|()| denial)
    }

    fn log_denial(&self, db: &Connection, line: &str, reason: &str) -> Result<()> {
        let event = Event::new(LogKind::Denied, &self.sandbox.engine.host.actor, json!({"reason": reason}));
        log::append(db, self.sandbox.id, Event { command: Some(&mask(&head(line, MAX_LINE))), ..event })
    }

    pub(super) fn stop_waiting(&self, db: &Connection, silence: Silence) -> Result<()> {
        let sql = "UPDATE commands SET ended_at = ?, after = iif(? AND is_saved, before, NULL)
                   WHERE ended_at IS NULL AND id IN (SELECT command FROM calls WHERE session = ? AND output IS NULL)";
        Ok(db.execute(sql, params![Time::now(), silence == Silence::WentOn, self.id]).map(drop)?)
    }

    /// Nothing is recorded for a program that a rewind has ended meanwhile.
    pub(super) fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.sandbox.engine.store.write(|db| self.sandbox.engine.reporter.go_on().and_then(|()| change(db)))
    }

    /// A span that is too short harms nobody, so a failure is not reported.
    pub(super) fn prolong(&self, spans: impl IntoIterator<Item = TraceContext>) {
        for span in spans {
            let _ = self.sandbox.engine.with_spans(|store| store.prolong(&span, Timestamp::now()));
        }
    }
}
