//! Checkpoints, diffs and rewinds of machines and folders.
//!
//! An [`Engine`] opens the store and finds [`Sandbox`]es. Everything else is a method of a sandbox. The
//! engine knows no terminal, environment variable or home folder: a [`Host`] brings what it needs, and a
//! [`Reporter`] takes what it has to say.

mod agents;
mod archive;
mod audit;
mod capture;
mod check;
mod claim;
mod copies;
mod copy;
mod diff;
mod engine;
mod error;
mod eval;
mod exec;
mod fault;
mod folder;
mod foreign_sqlite;
mod fork;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod garbage;
mod git;
mod helper;
mod lock;
mod log;
mod lookup;
mod machine;
mod names;
mod output;
mod packages;
mod past;
mod path;
mod processes;
mod recorded;
mod report;
mod review;
mod risk;
mod sandbox;
mod socket;
mod sqlite;
mod step;
mod store;
mod telemetry;
mod terminal;
mod text;
mod timeline;
mod tree;
mod undo;
mod units;
mod watch;
mod words;

pub use agents::{
    Agent, Caller, HookAnswer, HookEvent, HookState, Installed, PROJECT_MOUNT, Profile, Run, RunStep,
    SANDBOX_VARIABLE,
};
pub use archive::Exported;
pub use audit::{Audit, Loss, Problem, ProblemKind, Repair};
pub use belay_wire::TerminalSize;
pub use belay_wire::inside::{
    Answer, BASHRC as MACHINE_BASHRC, PROGRAM as MACHINE_PROGRAM, RestoreCause, Restored,
};
pub use capture::Printed;
pub use check::{Bisection, Check, Health, Probe, apparmor_profile, needs_apparmor_profile, probe_isolation};
pub use diff::{
    Change, ContentDiff, Detail, Diff, DiffOptions, FileChange, LinePair, Noise, Patch, PatchOptions,
    ProcessChange, ProcessEvent, RowChange, SchemaChange, Side, TableDiff, TextDiff, Unread,
};
pub use engine::{Engine, Host};
pub use error::{Context, Error, ErrorKind, Result};
pub use eval::{Contestant, Evaluation, Task, Trial, TrialOutcome};
pub use exec::{Exec, Finished, Remote, Running, Streams, quote};
pub use folder::{FolderOptions, Forgotten};
#[cfg(fuzzing)]
pub use fuzz::fuzz_target;
pub use helper::{HELPER_COMMAND, run_helper};
pub use log::{LogEntry, LogKind, Verdict};
pub use machine::{
    Contact, DriverKind, Hardware, Image, Inside, MachineOptions, Mount, PackageManager, Proxies, Publish,
    Readiness, Requirement, Rule,
};
pub use names::{CheckpointId, SandboxName};
pub use packages::{Ecosystem, PackageChange, PackageEvent};
pub use past::{Deleted, Hit, Query, Scope, Version};
pub use path::TreePath;
pub use recorded::Typed;
pub use report::{Progress, Reporter};
pub use review::{
    Decision, Evidence, FileReport, Finding, FindingKind, FindingStatus, Report, Review, ReviewOptions,
    RewindReport, StepReport, Verification,
};
pub use sandbox::{Sandbox, SandboxInfo, SandboxKind, SandboxState};
pub use store::{FORMAT as STORE_FORMAT, Limits};
pub use telemetry::LiveExport;
pub use terminal::{Shown, TerminalInput, TerminalView};
pub use text::Encoding;
pub use timeline::{
    Cause, Checkpoint, Command, Moment, Moved, Preview, Pruning, Retention, Rewind, RewindOptions, StepState,
    Timeline, parse_time,
};
pub use tree::{Census, FileKind, Files, LeftOut, LeftOutReason, Node};
pub use undo::{
    Applied, Choice, Conflict, Goal, Kept, Only, Plan, Request, SessionInfo, StepInfo, UnitChange,
};
pub use watch::{Watched, Watching};
pub use words::{count, first_few};
