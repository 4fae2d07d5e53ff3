//! Describes a step that is about to start.

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, SessionId, StepId};
use belay_base::risk::{Risk, Targets};
use belay_catalog::Rows;
use belay_catalog::evidence::{Footprint, Outside};
use belay_catalog::steps::StepRow;
use belay_history::sandbox::Sandbox;
use belay_store::lock::Lock;
use belay_tracing::TraceContext;

#[derive(Clone, Copy)]
pub struct Beginning<'a> {
    /// The name of the step's span.
    pub name: &'a str,
    pub line: &'a str,
    pub risk: Risk,
    pub targets: &'a Targets,
    /// Whether the command runs on the host, so that its targets are host paths.
    pub is_on_host: bool,
    /// Whether to take a checkpoint before and after the command.
    pub checkpoint: bool,
    /// The id of the process that will end the step.
    pub waiter: u32,
    pub session: Option<SessionId>,
    /// The paths outside the sandbox that the step is about to change, if the caller has saved them already.
    pub outside: Option<&'a Outside>,
}

impl<'a> Beginning<'a> {
    /// Describes a step that runs in `sandbox`, takes checkpoints, and is ended by this process.
    pub fn new(
        sandbox: &Sandbox,
        name: &'a str,
        line: &'a str,
        (risk, targets): &'a (Risk, Targets),
    ) -> Self {
        let (is_on_host, waiter) = (!sandbox.capabilities().isolates_programs, std::process::id());
        Self {
            name,
            line,
            risk: *risk,
            targets,
            is_on_host,
            checkpoint: true,
            waiter,
            session: None,
            outside: None,
        }
    }

    /// Records the start of the step. `before` is the checkpoint that was taken for it, if there is one.
    pub fn record(
        &self,
        rows: Rows,
        actor: &str,
        start: &Start,
        before: Option<CheckpointNumber>,
        span: &tracing::Span,
    ) -> Result<StepId> {
        let (Self { line, risk, waiter, session, .. }, trace) = (*self, TraceContext::of(span));
        let (footprint, outside) = (&start.footprint, start.outside.as_ref());
        rows.begin_step(&StepRow { actor, line, risk, before, waiter, session, trace, footprint, outside })
    }
}

/// The evidence that is gathered when a step starts.
pub struct Start {
    pub footprint: Footprint,
    pub outside: Option<Outside>,
    /// Protects the data saved for `outside` from garbage collection until the step's row refers to it.
    pub lease: Option<Lock>,
}
