//! Begins and ends the runs of a session.

use std::process::Stdio;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::masking::{excerpt, mask};
use belay_base::words::shortened;
use belay_catalog::runs::{EndedRun, Run, RunRow};
use belay_history::helper::Job;
use belay_history::sandbox::{Engine, Sandbox};
use belay_tracing::TraceContext;

use crate::event::HookEvent;
use crate::session::Session;

const MAX_TEXT: usize = 16 << 10;

/// Finds a run by its id.
pub fn find_run(engine: &Engine, id: &str) -> Result<(Sandbox, Run)> {
    let unknown = || {
        Error::new(ErrorKind::UnknownRun, format!("there is no run {id:?}"))
            .with_hint("`belay run ls` lists them")
    };
    let sandbox = engine.sandbox(id.rsplit_once("-run-").ok_or_else(unknown)?.0)?;
    let run = sandbox.runs()?.into_iter().find(|run| run.id == id).ok_or_else(unknown)?;
    Ok((sandbox, run))
}

impl Session {
    /// `conversation` is the agent's own id for it, and `transcript` is the path of the agent's record.
    pub(crate) fn begin_run(&self, prompt: &str, conversation: &str, transcript: Option<&str>) -> Result<()> {
        let (sandbox, actor, prompt) = (&self.sandbox, &self.sandbox.engine.host.actor, kept(prompt));
        let mut closed = None;
        self.write(|rows| {
            // The run exists already: two hooks were called for the same prompt.
            if rows.has_just_begun(self.id, &prompt)? {
                return Ok(());
            }
            closed = rows.close_run(self.id)?;
            let number = rows.next_run()?;
            let span = tracing::info_span!(
                "run",
                otel.name = format!("invoke_agent {actor}"),
                belay.sandbox = %sandbox.name,
                belay.run = sandbox.name.run(number),
                belay.prompt = excerpt(&prompt),
                belay.provisional = true,
                gen_ai.operation.name = "invoke_agent",
                gen_ai.agent.name = actor,
                gen_ai.conversation.id = conversation,
            );
            let outer = sandbox.engine.host.trace_parent.as_ref();
            // An agent that belay launched has one trace context for its whole life. Its first run continues that trace,
            // and later runs link to it.
            match outer {
                Some(outer) if rows.is_launch_with_run(&outer.trace_id())? => outer.link_from(&span),
                Some(outer) => outer.adopt(&span),
                None => {}
            }
            // Ignore a transcript path from inside a machine, since a guest must not make the host read a file.
            let transcript = transcript.filter(|_| !self.is_inside);
            let (trace, outer_trace_id) = (TraceContext::of(&span), outer.map(TraceContext::trace_id));
            rows.begin_run(&RunRow {
                number,
                session: self.id,
                actor,
                prompt: &prompt,
                trace,
                outer_trace_id,
                transcript,
            })
        })?;
        self.wind_up(closed);
        Ok(())
    }

    /// Continues a run in this sandbox, when the conversation has moved here from another sandbox during the run.
    pub(crate) fn take_over_run(&self, event: &HookEvent) -> Result<()> {
        let open = self.sandbox.read(|rows| rows.open_run_of_conversation(self.id))?;
        open.filter(|(_, session)| *session != self.id).map_or(Ok(()), |(prompt, _)| {
            self.begin_run(&prompt, &event.session, event.transcript.as_deref())
        })
    }

    pub(crate) fn has_open_run(&self) -> Result<bool> {
        self.sandbox.read(|rows| rows.has_open_run(self.id))
    }

    pub(crate) fn end_run(&self, message: Option<&str>) -> Result<()> {
        let (actor, message) = (&self.sandbox.engine.host.actor, message.map(kept));
        let ended = self.write(|rows| rows.end_run(self.id, actor, message.as_deref()))?;
        self.wind_up(ended);
        Ok(())
    }

    /// Closes the current run without a last message, as when the agent has exited or was interrupted.
    pub fn leave(&self) -> Result<()> {
        self.write(|rows| rows.close_run(self.id)).map(|closed| self.wind_up(closed))
    }

    /// Ends the run's span, and starts a helper to review the run. If the helper fails, the run is reviewed when its
    /// findings are asked for.
    fn wind_up(&self, ended: Option<EndedRun>) {
        let Some(EndedRun { number, trace }) = ended else { return };
        let stop = || tracing::info_span!("stop", belay.prolongs = true, belay.sandbox = %self.sandbox.name);
        trace.into_iter().for_each(|run| run.adopt(&stop()));
        let _ = self.sandbox.engine.spawn_helper(&Job::Review(self.sandbox.id, number), Stdio::null());
    }

    pub fn run_trace(&self) -> Result<Option<TraceContext>> {
        self.sandbox.read(|rows| rows.run_trace(self.id))
    }
}

/// Masks and shortens a prompt or message. Masking comes before the final cut, since a credential that is cut may not
/// be recognised.
fn kept(text: &str) -> String {
    shortened(&mask(&shortened(text.trim(), 2 * MAX_TEXT)), MAX_TEXT)
}
