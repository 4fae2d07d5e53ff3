//! A conversation's commands. Each process that records one lives for a single event, so the catalog has all state.

use belay_tracing::mark_failed;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use serde_json::json;
use tracing::field::Empty;

use super::{excerpt, head, notice};
use crate::error::Result;
use crate::log::{self, Event, LogKind};
use crate::risk::{Risk, mask};
use crate::sandbox::Sandbox;
use crate::step::{Beginning, Step};
use crate::store::Time;
use crate::timeline::{Command, Moment};

const MAX_LINE: usize = 64 << 10;
const MAX_OUTPUT: usize = 2 << 10;
/// Read beyond what is kept, so that a credential that lies across the cut is still recognised.
const MASK_MARGIN: usize = 4 << 10;

/// The commands that still seem to run, given the session as `?1`.
const OPEN: &str =
    "ended_at IS NULL AND id IN (SELECT command FROM calls WHERE session = ?1 AND output IS NULL)";

pub(crate) type SessionId = i64;

pub(crate) struct Session {
    pub(super) sandbox: Sandbox,
    pub(super) id: SessionId,
    pub(super) is_inside: bool,
    /// Its commands count as running while this process does.
    waiter: u32,
    /// The one that acts, if not the agent itself.
    pub(super) subagent: Option<String>,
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

impl Session {
    pub(super) fn on_host(sandbox: Sandbox, id: SessionId, waiter: u32) -> Self {
        Self { sandbox, id, is_inside: false, waiter, subagent: None }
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
            subagent: None,
            waiter: std::os::unix::process::parent_id(),
        })
    }

    /// For a command, under the current run's.
    pub(crate) fn span(&self, name: &str, line: &str) -> Result<tracing::Span> {
        let span = tracing::info_span!(
            "call",
            otel.name = name,
            belay.sandbox = %self.sandbox.name,
            belay.command = excerpt(line),
            belay.provisional = true,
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
            self.stop_waiting(db)?;
            let line = head(call.line, MAX_LINE);
            let beginning = Beginning { waiter: self.waiter, session: Some(self.id), ..Beginning::new("", &line, call.risk) };
            let command = self.sandbox.begin_command(db, &beginning, before, span)?;
            db.execute("INSERT INTO calls (command, session, key) VALUES (?, ?, ?)", (command, self.id, call.key))?;
            self.reopen_run(db).map(|()| None)
        })
    }

    /// The newest call with this key whose end has not been reported.
    pub(crate) fn awaited(&self, key: &str) -> Result<Option<Command>> {
        self.follow_moves()?;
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
        let span = tracing::info_span!("result", belay.prolongs = true, belay.sandbox = %self.sandbox.name, process.exit.code = outcome.exit_code);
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
        saved.map(drop)
    }

    /// Records that a call was denied.
    pub(super) fn deny(&self, line: &str, reason: &str) -> Result<()> {
        self.write(|db| self.log_denial(db, line, reason))
    }

    /// For a call that gets no row. Returns the denial, if it must be denied.
    pub(super) fn pass(&self, line: &str) -> Result<Option<String>> {
        self.write(|db| self.stop_waiting(db).and_then(|()| self.take_denial(db, line)))
    }

    fn take_denial(&self, db: &Connection, line: &str) -> Result<Option<String>> {
        let denial = notice::take(db, self.id, self.subagent.as_deref())?.map(|text| notice::denial(&text));
        denial.iter().try_for_each(|denial| self.log_denial(db, line, denial)).map(|()| denial)
    }

    fn log_denial(&self, db: &Connection, line: &str, reason: &str) -> Result<()> {
        let event = Event::new(LogKind::Denied, &self.sandbox.engine.host.actor, json!({"reason": reason}));
        log::append(db, self.sandbox.id, Event { command: Some(&mask(&head(line, MAX_LINE))), ..event })
    }

    /// The agent has gone on, so its open calls were refused or are in the background. No change is held against
    /// them, unless their ends are reported after all.
    pub(super) fn stop_waiting(&self, db: &Connection) -> Result<()> {
        let sql =
            format!("UPDATE commands SET ended_at = ?2, after = iif(is_saved, before, NULL) WHERE {OPEN}");
        Ok(db.execute(&sql, (self.id, Time::now())).map(drop)?)
    }

    /// The user has cut in, so its open calls may have run in part. They end here, and later edits are not theirs.
    pub(super) fn interrupt(&self, save: impl FnOnce() -> Result<u64>) -> Result<()> {
        self.follow_moves()?;
        let open: Vec<Command> = self.sandbox.engine.store.read(|db| {
            let mut query = db.prepare(&format!("SELECT id FROM commands WHERE is_saved AND {OPEN}"))?;
            query.query_map([self.id], |row| row.get(0))?.map(|id| self.sandbox.command(db, id?)).collect()
        })?;
        if open.is_empty() {
            return Ok(());
        }
        let after = save()?;
        for command in open {
            if self.sandbox.may_have_run(&command, Moment::Checkpoint(after))? {
                let sql = "UPDATE commands SET ended_at = ?, after = ? WHERE id = ? AND ended_at IS NULL";
                self.write(|db| Ok(db.execute(sql, (Time::now(), after, command.id))?))?;
            }
        }
        Ok(())
    }

    /// A call that waited for approval during a rewind has run from where that led.
    fn follow_moves(&self) -> Result<()> {
        const LATER: &str = "FROM moves WHERE sandbox = commands.sandbox AND time > started_at";
        let sql = format!(
            "UPDATE commands SET (before, started_at) = (SELECT target, time + 1 {LATER} ORDER BY id DESC)
             WHERE {OPEN} AND EXISTS (SELECT 1 {LATER})"
        );
        // One in the machine has gone back with it.
        if self.is_inside { Ok(()) } else { self.write(|db| Ok(db.execute(&sql, [self.id]).map(drop)?)) }
    }

    /// It knows of the last move, and needs no telling.
    pub(super) fn forget_notices(&self) -> Result<()> {
        self.write(|db| notice::take(db, self.id, self.subagent.as_deref()).map(drop))
    }

    /// Nothing is recorded for a program that a rewind has ended meanwhile.
    pub(super) fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.sandbox.engine.store.write(|db| self.sandbox.engine.reporter.go_on().and_then(|()| change(db)))
    }
}
