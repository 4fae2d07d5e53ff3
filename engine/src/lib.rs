//! Checkpoints, diffs and rewinds of machines and folders.
//!
//! An [`Engine`] opens the store and finds [`Sandbox`]es. Everything else is a method of a sandbox. The engine does not
//! look at the terminal, environment variables or the home directory: a [`Host`] supplies the settings, and a
//! [`Reporter`] receives messages and progress.

mod agents;
mod archive;
mod collect_output;
mod engine;
mod eval;
mod exec;
mod file_history;
mod folder;
mod fork;
mod fork_folders;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod garbage;
mod helper;
mod integrity;
mod log;
mod lookup;
mod machine;
mod output;
mod review;
mod sandbox;
mod shell_recording;
mod socket;
mod step;
mod telemetry;
mod terminal;
mod test_command;
mod timeline;
mod transfer;
mod undo;
mod unfinished_folder;
mod view;
mod watch;

pub use agents::{
    Agent, Caller, HookAnswer, HookEvent, HookState, Installed, PROJECT_MOUNT, Profile, Run, RunStep,
    SANDBOX_VARIABLE,
};
pub use archive::Exported;
pub use belay_base::error::{Context, Error, ErrorKind, Result};
pub use belay_base::names::{CheckpointId, SandboxName};
pub use belay_base::path::TreePath;
pub use belay_base::progress::{Progress, Reporter};
pub use belay_base::quoting::quote;
pub use belay_base::text::Encoding;
pub use belay_base::words::{count, first_few};
pub use belay_store::{FORMAT as STORE_FORMAT, Limits};
pub use belay_tree::changes::{Change, FileChange, Noise};
pub use belay_tree::diff::{
    ContentDiff, Detail, Diff, DiffOptions, LinePair, Patch, PatchOptions, ProcessChange, ProcessEvent,
    RowChange, SchemaChange, Side, TableDiff, TextDiff,
};
pub use belay_tree::files::{Census, FileKind, Files, LeftOut, Node};
pub use belay_tree::left_out::LeftOutReason;
pub use belay_tree::packages::{Ecosystem, PackageChange, PackageEvent, Unread};
pub use belay_wire::TerminalSize;
pub use belay_wire::inside::{
    Answer, BASHRC as MACHINE_BASHRC, PROGRAM as MACHINE_PROGRAM, RestoreCause, Restored,
};
pub use collect_output::Printed;
pub use engine::{Engine, Host};
pub use eval::{Contestant, Evaluation, Task, Trial, TrialOutcome};
pub use exec::{Exec, Finished, Remote, Running, Streams};
pub use file_history::{Deleted, Hit, Query, Scope, Version};
pub use folder::{FolderOptions, Forgotten};
#[cfg(fuzzing)]
pub use fuzz::fuzz_target;
pub use helper::{HELPER_COMMAND, run_helper};
pub use integrity::{Audit, Loss, Problem, ProblemKind, Repair};
pub use log::{LogEntry, LogKind, Verdict};
pub use machine::{
    Contact, DriverKind, Hardware, Image, Inside, MachineOptions, Mount, PackageManager, Proxies, Publish,
    Readiness, Requirement, Rule,
};
pub use review::{
    Decision, Evidence, FileReport, Finding, FindingKind, FindingStatus, Report, Review, ReviewOptions,
    RewindReport, StepReport, Verification,
};
pub use sandbox::{Sandbox, SandboxInfo, SandboxKind, SandboxState};
pub use shell_recording::Typed;
pub use telemetry::LiveExport;
pub use terminal::{Shown, TerminalInput, TerminalView};
pub use test_command::{
    Bisection, Check, Health, Probe, apparmor_profile, needs_apparmor_profile, probe_isolation,
};
pub use timeline::{
    Cause, Checkpoint, Command, Moment, Moved, Preview, Pruning, Retention, Rewind, RewindOptions, StepState,
    Timeline, parse_time,
};
pub use undo::{
    Applied, Choice, Conflict, Goal, Kept, Only, Plan, Request, SessionInfo, StepInfo, UnitChange,
};
pub use watch::{Watched, Watching};
