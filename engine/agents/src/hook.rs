//! What belay does for each event of an agent.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::progress::{Progress, Reporter};
use belay_base::risk::{Effect, Place, Reach};
use belay_catalog::comments::Strays;
use belay_catalog::steps::StepState;
use belay_engine::layer::uncover_host_edits;
use belay_engine::steps::footprint::recheck_before;
use belay_history::draft::Recheck;
use belay_history::sandbox::{Engine, Sandbox};
use belay_wire::inside::{RestoreCause, Restored};
use parking_lot::Mutex;

use crate::answer::HookAnswer;
use crate::binding::{Bound, bind, real};
use crate::event::{Action, HookEvent, Kind, Tool};
use crate::known::Agent;
use crate::outcome::Outcome;
use crate::provision::run_script;
use crate::session;
use crate::session::{Call, Session};
use crate::transcript_end::{TRANSCRIPT_END, end_of, last_copilot_message, last_gemini_message};

/// Where the agent runs.
pub enum Caller {
    Host {
        /// The agent's process id.
        pid: u32,
        /// The name of the sandbox that the agent was launched in.
        launched_in: Option<String>,
    },
    Inside {
        sandbox: Sandbox,
        restored: Option<Restored>,
    },
}

/// A reporter that cancels the work at a deadline, and collects the notices to show to the agent's user.
struct DeadlineReporter {
    inner: Arc<dyn Reporter>,
    deadline: Instant,
    notices: Mutex<Vec<String>>,
}

impl Reporter for DeadlineReporter {
    fn notice(&self, text: &str) {
        self.notices.lock().push(text.to_owned());
    }

    fn progress(&self, _: Progress<'_>) {}

    fn is_cancelled(&self) -> bool {
        Instant::now() > self.deadline || self.inner.is_cancelled()
    }
}

/// Saves and records whatever the event requires. A checkpoint that is not taken by `deadline` counts as failed.
pub fn hook(engine: &Engine, event: &HookEvent, caller: &Caller, deadline: Instant) -> HookAnswer {
    if matches!(event.kind, Kind::Other) {
        return HookAnswer::Pass;
    }
    let patience = Arc::new(DeadlineReporter {
        inner: Arc::clone(&engine.reporter),
        deadline,
        notices: Mutex::default(),
    });
    let engine = engine.with_host(|host| event.agent.name().clone_into(&mut host.actor));
    let patient = engine.with_reporter(Arc::<DeadlineReporter>::clone(&patience));
    let handle = |mut session: Session| {
        session.subagent.clone_from(&event.subagent);
        // The deadline applies only to taking checkpoints. A step must still be recorded after it has passed.
        session.sandbox.engine = engine.clone();
        let hook = Hook { event, session, patience: Arc::clone(&patience) };
        hook.handle().map(|answer| hook.with_comments(answer))
    };
    let answer = match caller {
        Caller::Host { pid, launched_in } => {
            bind(&patient, event, *pid, launched_in.as_deref()).and_then(|bound| match bound {
                Bound::To(session) => handle(session),
                Bound::Lost(sandbox) => Ok(event.in_lost_folder(&sandbox)),
                Bound::Nowhere { is_news: false } => Ok(HookAnswer::Pass),
                Bound::Nowhere { is_news: true } => Ok(HookAnswer::Warn(format!(
                    "{} is in no sandbox, so nothing is saved here; `belay init` tracks a folder",
                    event.directories[0].display()
                ))),
            })
        }
        Caller::Inside { sandbox, restored } => {
            let session =
                Session::inside(&Sandbox { engine: engine.clone(), ..sandbox.clone() }, &event.session);
            match restored.as_ref().filter(|restored| restored.cause != RestoreCause::Start) {
                Some(restored) if event.is_before_tool() => {
                    let denial = session::denial(&restored.text);
                    // The call is denied even if the denial cannot be logged.
                    let _ = session.and_then(|session| {
                        session.forget_notices().and(session.deny(&event.line(&session.sandbox), &denial))
                    });
                    Ok(HookAnswer::Deny(denial))
                }
                // The restore replays this event, which was recorded when it first arrived.
                Some(_) => Ok(HookAnswer::Pass),
                None => session.and_then(handle),
            }
        }
    };
    let notices = patience.notices.lock().join("; ");
    match answer {
        Ok(HookAnswer::Pass) if !notices.is_empty() => HookAnswer::Warn(notices),
        Ok(HookAnswer::Tell { text, warning: None }) => {
            HookAnswer::Tell { text, warning: Some(notices).filter(|own| !own.is_empty()) }
        }
        Ok(answer) => answer,
        Err(error) => event.unsaved(explain(&error)),
    }
}

impl HookEvent {
    fn line(&self, sandbox: &Sandbox) -> String {
        match &self.kind {
            Kind::Before(tool) => {
                tool.judge(Place {
                    root: sandbox.host_root().unwrap_or(Path::new("/")),
                    directory: &self.directories[0],
                    home: None,
                })
                .0
            }
            _ => String::new(),
        }
    }
}

struct Hook<'a> {
    event: &'a HookEvent,
    session: Session,
    patience: Arc<DeadlineReporter>,
}

impl Hook<'_> {
    /// Adds the reviewer's new comments to `answer`, if it can carry them. If they cannot be read, they stay pending.
    fn with_comments(&self, answer: HookAnswer) -> HookAnswer {
        let strays =
            if matches!(self.event.kind, Kind::Prompt(_)) { Strays::Included } else { Strays::Excluded };
        let take = || self.session.take_comments(strays).ok().flatten();
        match answer {
            HookAnswer::Deny(reason) => HookAnswer::Deny(
                take().into_iter().fold(reason, |reason, text| format!("{reason}\n\n{text}")),
            ),
            HookAnswer::Pass if self.event.can_tell_model() => {
                take().map_or(HookAnswer::Pass, |text| HookAnswer::Tell { text, warning: None })
            }
            other => other,
        }
    }

    fn handle(&self) -> Result<HookAnswer> {
        let session = &self.session;
        match &self.event.kind {
            Kind::Before(tool) => return self.before(tool),
            Kind::After(tool, _)
                if tool.is_rewind()
                    && !(session.is_inside && session.sandbox.capabilities().saves_processes) =>
            {
                session.forget_notices()
            }
            Kind::After(Tool { action: Action::Harmless, .. }, _) | Kind::Other => Ok(()),
            Kind::Start => session.record_hooks_working(),
            Kind::After(tool, outcome) => self.after(tool, outcome),
            Kind::Unreadable { .. } => self.save(session).map(|_| {
                self.patience.notice("an event could not be read, so its step is saved and not named")
            }),
            Kind::Prompt(prompt) => {
                let others = |own: &Session| if own.id == session.id { Ok(()) } else { own.leave() };
                self.pause(StepState::Unknown, others).and(session.begin_run(
                    prompt,
                    &self.event.session,
                    self.event.transcript.as_deref(),
                ))
            }
            Kind::Message(text) => session.end_run(Some(text)),
            Kind::Stop(text) => {
                let text = self.last_words(text.as_deref());
                self.pause(StepState::Unknown, |own| {
                    if own.id == session.id || own.has_open_run()? {
                        own.end_run(text.as_deref())
                    } else {
                        Ok(())
                    }
                })
            }
            Kind::Interrupt => self.pause(StepState::Interrupted, Session::leave),
            Kind::End => self.pause(StepState::Unknown, Session::leave),
        }
        .map(|()| HookAnswer::Pass)
    }

    /// The agent's last message. Gemini CLI ends a turn by sending all the messages of that turn together, and Copilot CLI
    /// sends none. Their transcripts show which one came last.
    fn last_words(&self, said: Option<&str>) -> Option<String> {
        let transcript = || {
            let path = self.event.transcript.as_ref()?;
            match self.session.is_inside {
                true => run_script(
                    &self.session.sandbox,
                    &format!("tail -c {TRANSCRIPT_END} -- \"$1\""),
                    &[path.into()],
                )
                .ok(),
                false => end_of(Path::new(path)).ok(),
            }
        };
        match (self.event.agent, said) {
            (Agent::Gemini, Some(said)) if said.contains('\n') => {
                Some(transcript().and_then(|own| last_gemini_message(&own, said)).unwrap_or(said).to_owned())
            }
            (Agent::Copilot, None) => last_copilot_message(transcript),
            _ => said.map(str::to_owned),
        }
    }

    /// Closes the conversation's open calls in every sandbox that it has worked in, and calls `then` for each session.
    fn pause(&self, state: StepState, then: impl Fn(&Session) -> Result<()>) -> Result<()> {
        let close = |own: &Session| own.close_calls(state, || self.save(own)).and(then(own));
        self.session.with_siblings()?.iter().map(close).fold(Ok(()), Result::and)
    }

    /// Ends a call in the sandbox where it began. Another call may have moved the conversation elsewhere meanwhile.
    fn after(&self, tool: &Tool, outcome: &Outcome) -> Result<()> {
        for session in self.session.with_siblings()? {
            if let Some(command) = session.awaited(&tool.key)? {
                return session.end(&command, outcome, || self.save(&session));
            }
        }
        self.save(&self.session).map(drop)
    }

    fn before(&self, tool: &Tool) -> Result<HookAnswer> {
        let session = &self.session;
        let directory = &self.event.directories[0];
        let directory = if session.is_inside { directory.clone() } else { real(directory) };
        let roots = session.sandbox.host_paths();
        let root = roots.iter().find(|root| directory.starts_with(root)).or(roots.first());
        let root = root.filter(|_| !session.is_inside).map_or(Path::new("/"), PathBuf::as_path);
        let home = if session.is_inside {
            session.sandbox.home()
        } else {
            session.sandbox.engine.host.home.as_deref()
        };
        let (line, (mut risk, targets)) = tool.judge(Place { root, directory: &directory, home });
        // A machine saves its own system files, but this agent would change the host's, which are not saved.
        if risk.reach == Reach::System
            && !session.is_inside
            && session.sandbox.capabilities().isolates_programs
        {
            risk.reach = Reach::World;
        }
        let span = || {
            let span = session.span(&format!("execute_tool {}", tool.name), &line)?;
            span.record("gen_ai.operation.name", "execute_tool")
                .record("gen_ai.tool.name", &tool.name)
                .record("gen_ai.tool.call.id", &tool.key);
            Ok::<_, Error>(span)
        };
        if matches!(tool.action, Action::Harmless) {
            // Record a span only during a run. Outside a run, the span would start a trace with nothing else in it.
            let _span = session.run_trace()?.map(|_| span()).transpose()?;
            return Ok(session.pass(&line)?.map_or(HookAnswer::Pass, HookAnswer::Deny));
        }
        let span = span()?;
        // Saving waits for any rewind in progress, so check only afterwards whether a rewind must deny this call.
        let recheck = recheck_before(&session.sandbox, risk, &targets, !session.is_inside);
        if let Err(error) = uncover_host_edits(&session.sandbox) {
            self.patience.notice(&format!("the container may not see the host's latest changes: {error}"));
        }
        let saved = span.in_scope(|| self.save_with(session, recheck));
        if let Some(&number) = saved.as_ref().ok().filter(|_| !self.event.is_before_skill()) {
            session.close_silent_calls(number)?;
        }
        let has_left = !session.is_inside && roots.iter().all(|root| !directory.starts_with(root));
        if has_left
            && risk.effect != Effect::ReadOnly
            && targets.directories.iter().all(|own| !own.starts_with(root))
        {
            let (here, name) = (directory.display(), &session.sandbox.name);
            self.patience.notice(&format!(
                "{here} is outside {name}, so only the paths that a step names are saved there; `belay init` in it tracks it"
            ));
        }
        let answer =
            saved.as_ref().map_or_else(|error| self.event.unsaved(explain(error)), |_| HookAnswer::Pass);
        let denial = match &answer {
            HookAnswer::Unsaved { text, is_denied: true } => session.deny(&line, text).map(|()| None),
            _ if risk.is_belay(&line) => session.pass(&line),
            _ => session.begin(
                &Call { key: &tool.key, line: &line, judged: &(risk, targets) },
                saved.as_ref().ok().copied(),
                &span,
            ),
        };
        match denial {
            Ok(Some(denial)) => Ok(HookAnswer::Deny(denial)),
            Err(error) if saved.is_ok() => {
                Ok(HookAnswer::Warn(format!("this step is saved, and not recorded: {error}")))
            }
            _ => Ok(answer),
        }
    }

    fn save(&self, session: &Session) -> Result<CheckpointNumber> {
        self.save_with(session, Recheck::Nothing)
    }

    fn save_with(&self, session: &Session, recheck: Recheck) -> Result<CheckpointNumber> {
        Session::save(&session.sandbox.with_reporter(Arc::<DeadlineReporter>::clone(&self.patience)), recheck)
    }
}

fn explain(error: &Error) -> String {
    match (error.kind(), error.hint()) {
        (ErrorKind::Cancelled, _) => "the sandbox was busy or too slow to save in time".to_owned(),
        (_, Some(hint)) => format!("{error} ({hint})"),
        (_, None) => error.to_string(),
    }
}
