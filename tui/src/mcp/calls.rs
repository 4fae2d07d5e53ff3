//! Carries out each MCP tool. Results have the same fields as `--json`, shortened so that a model can read them.

use std::io;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use base64::Engine as _;
use belay_agents::session::mark_told;
use belay_backends::info::{info, infos};
use belay_backends::program::Exec;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::StepNumber;
use belay_catalog::moves::Only;
use belay_engine::checkpoint::checkpoint;
use belay_engine::collect_output::exec_unattended;
use belay_engine::lookup::sandboxes_holding;
use belay_environment as environment;
use belay_history::run_trace::join_trace;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::view::Moment;
use belay_tree::diff::{Diff, PatchOptions};
use belay_tree::files::FileKind;
use belay_undo::apply::apply;
use belay_undo::recovery::complete_rewind;
use belay_undo::request::{Goal, Request};
use belay_undo::steps::list_steps;
use belay_wire::inside::{RestoreCause, Restored};
use jiff::tz::TimeZone;
use rmcp::model::JsonObject;
use serde_json::{Value, json};

use super::tools::{Arguments, Job, Tool};
use super::{Reach, Settings};

const LISTED: u64 = 50;
/// The default time limit for a command. Codex and Gemini CLI give up on a tool after 600 seconds, and the checkpoints
/// around the command take time too.
const TIMEOUT_SECONDS: u64 = 540;
const MAX_CHANGES: usize = 300;
const MAX_TEXT: usize = 48 << 10;
const MASKED: &str = "The values in credential files are masked as ***. Never write this text back to them.";

pub(super) struct Call<'a> {
    /// An engine that records the client as the actor, and sends its notices to the client.
    pub(super) engine: Engine,
    pub(super) reach: &'a Reach,
    pub(super) settings: &'a Settings,
    /// `id` is the JSON-RPC request's id, and `version` is the MCP protocol version.
    pub(super) id: String,
    pub(super) version: Option<String>,
}

impl Call<'_> {
    pub(super) fn run(&self, tool: &Tool, arguments: JsonObject) -> Result<Value> {
        let given = tool.check(arguments)?;
        // Spans are stored, listed and removed with their sandbox, so a call without a sandbox gets no span.
        let Ok(sandbox) = self.sandbox(given.text("sandbox")) else { return self.carry_out(tool, &given) };
        let span = join_trace(
            &sandbox,
            tracing::info_span!(
                "mcp",
                otel.name = format!("tools/call {}", tool.name),
                otel.kind = "server",
                belay.sandbox = %sandbox.name(),
                mcp.method.name = "tools/call",
                mcp.protocol.version = self.version,
                gen_ai.operation.name = "execute_tool",
                gen_ai.tool.name = tool.name,
                jsonrpc.request.id = self.id,
                network.transport = "pipe",
                "error.type" = tracing::field::Empty,
            ),
        );
        span.in_scope(|| self.carry_out(tool, &given)).inspect_err(|error| {
            span.record("error.type", "tool_error");
            belay_tracing::mark_failed(&span, error);
        })
    }

    fn carry_out(&self, tool: &Tool, given: &Arguments) -> Result<Value> {
        let sandbox = || self.sandbox(given.text("sandbox"));
        if let Reach::Inside { restored: Some(restored), .. } = self.reach
            && !tool.is_read_only()
        {
            return completed(&sandbox()?, tool.job, restored);
        }
        match tool.job {
            Job::List => Ok(json!({"sandboxes": infos(&self.reachable()?)?})),
            Job::Checkpoint => {
                Ok(with(json!(checkpoint(&sandbox()?, given.text("label"))?), json!({"rewound": false})))
            }
            Job::CheckpointList => {
                let all = sandbox()?.checkpoints()?;
                Ok(json!({"checkpoints": newest(&all, given), "total": all.len()}))
            }
            Job::StepList => {
                let all = sandbox().and_then(|sandbox| list_steps(&sandbox, &sandbox.timeline()?))?;
                Ok(json!({"steps": newest(&all, given), "total": all.len()}))
            }
            Job::CommentList => {
                let all = belay_engine::comments::list(&sandbox()?)?;
                Ok(json!({"comments": newest(&all, given), "total": all.len()}))
            }
            Job::Rewind => rewind(&sandbox()?, given),
            Job::Undo => undo(&sandbox()?, given),
            Job::Diff => diff(&sandbox()?, given),
            Job::ReadFile => read_file(&sandbox()?, given),
            Job::Fork => {
                let (sandbox, name) = (sandbox()?, given.text("name").unwrap_or_default().parse()?);
                let fork =
                    belay_engine::fork::fork(&sandbox, &name, moment(&sandbox, given.text("from"))?, None)?;
                if let Reach::From { forks, .. } = self.reach {
                    forks.lock().push(fork.clone());
                }
                Ok(json!(info(&fork)?))
            }
            Job::Exec => match sandbox()? {
                sandbox if !sandbox.capabilities().isolates_programs && !self.settings.allow_host_exec => {
                    Err(Error::new(
                        ErrorKind::Usage,
                        format!("{} is a folder, so the command would run on the host", sandbox.name()),
                    )
                    .with_hint(
                        "use your own shell tool; the user can start this server with --allow-host-exec",
                    ))
                }
                sandbox if let Reach::Inside { directory, .. } = self.reach => {
                    exec(&sandbox, given, directory)
                }
                sandbox => exec(&sandbox, given, Path::new("")),
            },
        }
    }

    /// The folder sandbox that holds the server's directory.
    fn own_folder(&self) -> Result<Option<Sandbox>> {
        let Reach::From { directory: Some(directory), .. } = self.reach else { return Ok(None) };
        Ok(sandboxes_holding(&self.engine, directory)?
            .into_iter()
            .find(|sandbox| !sandbox.capabilities().isolates_programs))
    }

    fn reachable(&self) -> Result<Vec<Sandbox>> {
        let (own, mut all) = (self.own_folder()?, self.engine.sandboxes()?);
        match self.reach {
            Reach::Only(only) | Reach::Inside { sandbox: only, .. } => all.retain(|sandbox| sandbox.is(only)),
            Reach::From { forks, .. } => {
                all.retain(|sandbox| {
                    sandbox
                        .host_root()
                        .is_none_or(|root| Some(root) == own.as_ref().and_then(Sandbox::host_root))
                        || forks.lock().iter().any(|fork| fork.is(sandbox))
                });
            }
        }
        Ok(all)
    }

    fn sandbox(&self, name: Option<&str>) -> Result<Sandbox> {
        let all = self.reachable()?;
        let found = match (name.filter(|name| *name != "."), self.reach) {
            (Some(name), _) => all.into_iter().find(|sandbox| sandbox.name().as_str() == name),
            (None, Reach::From { .. }) => self.own_folder()?,
            (None, _) => all.into_iter().next(),
        };
        let sandbox = found.ok_or_else(|| {
            let message = name.map_or("no sandbox is named".to_owned(), |name| {
                format!("this server reaches no sandbox named {name:?}")
            });
            Error::new(ErrorKind::UnknownSandbox, message)
                .with_hint("sandbox_list lists those that it reaches")
        })?;
        // Ignore a failure here, so that the client can still replace a failing rewind with a new one.
        let _ = complete_rewind(&sandbox);
        Ok(sandbox)
    }
}

/// Answers a call that was pending when its machine was saved, after the machine has been restored to that moment.
fn completed(sandbox: &Sandbox, job: Job, restored: &Restored) -> Result<Value> {
    mark_told(sandbox)?;
    if job != Job::Checkpoint {
        return Err(Error::new(
            ErrorKind::Cancelled,
            format!("This call was not repeated. {}", restored.text),
        ));
    }
    let head = sandbox.checkpoint_at(info(sandbox)?.head.number())?;
    Ok(with(
        json!(head),
        json!({"rewound": restored.cause != RestoreCause::Start, "restored_by": restored.cause, "message": restored.text}),
    ))
}

fn with(mut object: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(key, value)| object[key] = value.clone());
    object
}

fn moment(sandbox: &Sandbox, reference: Option<&str>) -> Result<Moment> {
    sandbox.resolve_moment(reference.unwrap_or("now"), &TimeZone::system())
}

/// Runs the client's command. `directory` is the default working directory, and the base of a relative `workdir`.
fn exec(sandbox: &Sandbox, given: &Arguments, directory: &Path) -> Result<Value> {
    let line = given.text("command").unwrap_or_default();
    let mut exec = Exec::new(["sh", "-c", line]);
    exec.title = Some(line.to_owned());
    exec.workdir =
        Some(directory.join(given.text("workdir").unwrap_or_default())).filter(|path| path != Path::new(""));
    let limit = Duration::from_secs(given.number("timeout_seconds").unwrap_or(TIMEOUT_SECONDS));
    exec_unattended(sandbox, &exec, &[], limit)
        .map(|(finished, printed)| with(json!(finished), json!(printed)))
}

fn rewind(sandbox: &Sandbox, given: &Arguments) -> Result<Value> {
    let target = given
        .text("to")
        .map_or_else(|| sandbox.default_target(), |to| sandbox.resolve(to, &TimeZone::system()))?;
    plan_or_apply(sandbox, Request::new(Goal::Rewind(target.id.number())), given)
}

fn undo(sandbox: &Sandbox, given: &Arguments) -> Result<Value> {
    let worktree =
        || sandbox.worktree_of(&environment::current_directory().ok()?).filter(|root| !root.is_root());
    let mut request = Request::new(
        given
            .number("step")
            .map_or_else(|| Goal::UndoLast(worktree()), |step| Goal::Undo(vec![StepNumber(step)])),
    );
    let path = |text: &str| sandbox.path_or_outside(Path::new(text));
    let only = |text: &str| {
        let split = text.rsplit_once(':').and_then(|(path, line)| Some((path, Some(line.parse().ok()?))));
        let (text, line) = split.unwrap_or((text, None));
        Ok(Only { path: path(text)?, line })
    };
    let choice = &mut request.choice;
    choice.only = given.texts("only").map(only).collect::<Result<_>>()?;
    choice.keep = given.texts("keep").map(path).collect::<Result<_>>()?;
    (choice.overwrite, choice.files_only) = (given.flag("overwrite"), given.flag("files_only"));
    plan_or_apply(sandbox, request, given).map_err(|error| match error.kind() {
        ErrorKind::Conflict => error.with_hint(
            "name those paths in `keep`, or set `overwrite` to take back the later work there too",
        ),
        _ => error,
    })
}

fn plan_or_apply(sandbox: &Sandbox, mut request: Request, given: &Arguments) -> Result<Value> {
    request.options.note = given.text("note").map(str::to_owned);
    if !given.flag("dry_run") {
        return Ok(json!(apply(sandbox, &request, None)?));
    }
    let mut plan = belay_undo::plan::plan(sandbox, &request)?;
    let changes = shortened(&mut plan.preview.as_mut().map_err(|error| error.clone())?.changes);
    let mut value = json!(plan);
    value["preview"]["changes"] = changes;
    Ok(value)
}

fn newest<'a, T>(all: &'a [T], given: &Arguments) -> &'a [T] {
    &all[all.len().saturating_sub(given.number("limit").unwrap_or(LISTED) as usize)..]
}

fn diff(sandbox: &Sandbox, given: &Arguments) -> Result<Value> {
    let from = match given.text("from") {
        None => Moment::Checkpoint(sandbox.default_target()?.id.number()),
        from => moment(sandbox, from)?,
    };
    let mut diff = sandbox.diff(from, moment(sandbox, given.text("to"))?)?;
    let result = shortened(&mut diff);
    if !given.flag("patch") {
        return Ok(result);
    }
    let (mut patch, mut omitted, mut masked, mut options) =
        (Vec::new(), Vec::new(), Vec::new(), PatchOptions::default());
    options.mask = true;
    for file in diff.files.iter().filter(|file| file.noise.is_none()) {
        let is_small =
            [&file.old, &file.new].into_iter().flatten().all(|node| node.size < 64 * MAX_TEXT as u64);
        let own = is_small.then(|| diff.patch(file, options)).transpose()?;
        match own.filter(|own| patch.len() + own.bytes.len() <= MAX_TEXT) {
            Some(own) => {
                patch.extend(own.bytes);
                masked.extend(own.is_masked.then(|| file.path.to_string()));
            }
            None => omitted.push(file.path.to_string()),
        }
    }
    let mut result = with(result, json!({"patch": String::from_utf8_lossy(&patch), "not_in_patch": omitted}));
    if !masked.is_empty() {
        result["note"] = json!(MASKED);
    }
    Ok(with(result, json!({"masked": masked})))
}

/// Returns the diff as JSON, with at most `MAX_CHANGES` files and as many packages. Noise files are dropped first.
fn shortened(diff: &mut Diff) -> Value {
    let counts = [diff.files.len(), diff.packages.len()];
    if diff.files.len() > MAX_CHANGES {
        diff.files.retain(|file| file.noise.is_none());
    }
    diff.files.truncate(MAX_CHANGES);
    diff.packages.truncate(MAX_CHANGES);
    with(
        json!(diff),
        json!({"more_files": counts[0] - diff.files.len(), "more_packages": counts[1] - diff.packages.len()}),
    )
}

fn read_file(sandbox: &Sandbox, given: &Arguments) -> Result<Value> {
    let path = sandbox.path(Path::new(given.text("path").unwrap_or_default()))?;
    let files = sandbox.files(moment(sandbox, given.text("at"))?)?;
    let node = files.get(&path, true)?;
    if node.kind != FileKind::File {
        return Err(Error::new(ErrorKind::UnknownPath, format!("{path} is not a file")));
    }
    let masked = files.read_masked(&path)?;
    let (size, mut file): (_, Box<dyn Read>) = match &masked {
        Some(text) => (text.len() as u64, Box::new(text.as_bytes())),
        None => (node.size, Box::new(files.open(&node)?)),
    };
    let (offset, mut bytes) = (given.number("offset").unwrap_or(0), Vec::new());
    io::copy(&mut file.by_ref().take(offset), &mut io::sink())
        .and_then(|_| file.take(MAX_TEXT as u64).read_to_end(&mut bytes))
        .doing(format_args!("read {path}"))?;
    // The size limit may have cut a UTF-8 character in two. Leave that character for the next read.
    if let Some(cut) = std::str::from_utf8(&bytes)
        .err()
        .filter(|error| error.error_len().is_none() && bytes.len() == MAX_TEXT)
    {
        bytes.truncate(cut.valid_up_to());
    }
    let next = Some(offset + bytes.len() as u64).filter(|&next| next < size);
    let content = match String::from_utf8(bytes) {
        Ok(text) if masked.is_some() => json!({"content": text, "note": MASKED}),
        Ok(text) => json!({"content": text}),
        Err(error) => json!({"content_base64": base64::prelude::BASE64_STANDARD.encode(error.as_bytes())}),
    };
    Ok(with(
        content,
        json!({"path": path.to_string(), "size": size, "next_offset": next, "masked": masked.is_some()}),
    ))
}
