//! The command line: parses the [`args`], calls the engine, and prints through the [`console`].

use std::os::unix::process::CommandExt;

use belay_engine::helper::run_helper;
use belay_engine::lookup::sandbox_holding;
use belay_history::reference::parse_time;
use belay_history::view::Moment;
use belay_review::review::review_ended;
use belay_undo::recovery::{complete_rewind, recover};
mod agent;
mod apply;
mod archive;
mod args;
mod bisect;
mod browse;
mod check;
mod checkpoint;
mod comment;
mod console;
mod demo;
mod diff;
mod doctor;
mod eval;
mod exec;
mod explore;
mod help;
mod hook;
mod image;
mod inside;
mod install;
mod log;
mod operands;
mod past;
mod past_shell;
mod recorder;
#[cfg(test)]
mod reference;
mod remote;
mod retention;
mod review;
mod run;
mod sandbox;
mod secret;
mod setup;
mod status;
mod step;
mod trace;
mod undo;
mod watch;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::process::ExitCode;
use std::sync::Arc;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_dashboard as dashboard;
use belay_environment as environment;
use belay_history::sandbox::{Engine, Sandbox};
use belay_tracing::Recorder;
use clap::{CommandFactory, Parser};
use jiff::tz::TimeZone;

use self::args::{AgentCommand, Cli, Command, Hook, McpCommand, Serve};
use self::console::Console;
use crate::config::Config;
use crate::mcp;

const USAGE_ERROR: u8 = 2;
/// The exit code when belay itself fails in `exec` or `shell`. As with `env` and `timeout`, 125 is used so that it is
/// not mistaken for the command's own code.
const EXEC_ERROR: u8 = 125;

/// The engine, console and settings that commands use.
struct Session {
    engine: Engine,
    console: Arc<Console>,
    config: Config,
}

pub(crate) fn main() -> ExitCode {
    // Inside a container the store is hidden, so hooks and commands that name this program must ask the host.
    if environment::is_in_container() {
        let _ =
            std::process::Command::new(belay_wire::inside::PROGRAM).args(std::env::args_os().skip(1)).exec();
    }
    let cli = match Cli::try_parse() {
        Ok(Cli {
            command: Some(Command::Hook(Hook { command: None, agent: Some(agent), wait })), ..
        }) => return hook::run(agent, wait),
        Ok(cli) => cli,
        Err(error) => return hook::answer_unparsed_call(&error).unwrap_or_else(|| reject(&error)),
    };
    let console = Arc::new(Console::new(cli.json));
    let is_exec = matches!(cli.command, Some(Command::Exec(_) | Command::Shell { .. }));
    let code = run(cli, &console).unwrap_or_else(|error| {
        console.fail(&error);
        match error.kind() {
            _ if is_exec => EXEC_ERROR,
            ErrorKind::Usage => USAGE_ERROR,
            _ => 1,
        }
    });
    match console.finish() {
        Ok(()) => code.into(),
        Err(error) => {
            console.warn(&error.to_string());
            code.max(1).into()
        }
    }
}

fn reject(error: &clap::Error) -> ExitCode {
    if error.kind() == clap::error::ErrorKind::DisplayHelp {
        help::grouped().get_matches();
    }
    let wants_json =
        std::env::args_os().take_while(|argument| argument != "--").any(|argument| argument == "--json");
    if !error.use_stderr() || !wants_json {
        error.exit();
    }
    let text = error.to_string();
    let message = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    let console = Console::new(true);
    console.fail(
        &Error::new(ErrorKind::Usage, message.split_whitespace().collect::<Vec<_>>().join(" "))
            .with_hint("see `belay --help`"),
    );
    // Ignore a write error: the exit code still reports the failure.
    let _ = console.finish();
    USAGE_ERROR.into()
}

fn run(cli: Cli, console: &Arc<Console>) -> Result<u8> {
    match &cli.command {
        Some(_) if cli.readonly => Err(Error::new(ErrorKind::Usage, "--readonly is for the dashboard")
            .with_hint("run `belay --readonly` by itself")),
        Some(Command::Helper) => run_helper(belay_agents::RULES, review_ended, inside::answer).map(|()| 0),
        Some(Command::Hook(Hook { command: Some(command), .. })) => {
            install::hooks(console, command).map(|()| 0)
        }
        Some(Command::Manual { directory }) => {
            clap_mangen::generate_to(Cli::command(), directory).doing("write the manual").map(|()| 0)
        }
        Some(Command::Doctor) => Ok(doctor::run(console)),
        Some(Command::ShellInit { shell }) => {
            recorder::print_script(console, *shell);
            Ok(0)
        }
        // The shell recorder calls this before every command, which must not create a store.
        Some(Command::Record(_)) if !environment::store()?.exists() => Ok(0),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut completed_command(), "belay", &mut script);
            console.result(&serde_json::json!({ "script": String::from_utf8_lossy(&script) }), || {
                console.write(&script)
            });
            Ok(0)
        }
        _ => {
            let config = Config::load()?;
            let engine = open_engine(&config)?.with_reporter(Arc::<Console>::clone(console));
            let recorder = Recorder::install(engine.host().span_database());
            if let Err(problem) = trace::export_live(&engine, &recorder) {
                console.warn(&format!("spans are not exported: {problem}"));
            }
            let outcome = Session { engine, console: Arc::clone(console), config }.dispatch(cli);
            if let (Err(problem), Ok(_)) = (recorder.flush(), &outcome) {
                console.warn(&format!("spans were not recorded: {problem}"));
            }
            outcome
        }
    }
}

/// Builds the clap command without its hidden subcommands, which the completion generators would otherwise offer.
fn completed_command() -> clap::Command {
    let whole = Cli::command();
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    clap::Command::new("belay")
        .version(env!("CARGO_PKG_VERSION"))
        .args(whole.get_arguments())
        .subcommands(shown)
}

impl Serve {
    fn settings(self) -> mcp::Settings {
        mcp::Settings { readonly: self.readonly, allow_host_exec: self.allow_host_exec, actor: self.actor }
    }
}

fn time(text: Option<&str>) -> Result<Option<jiff::Timestamp>> {
    let parse = |text| {
        parse_time(text, jiff::Timestamp::now(), &TimeZone::system()).ok_or_else(|| {
            Error::new(ErrorKind::Usage, format!("{text:?} is not a time"))
                .with_hint("write `2h ago`, `14:03` or `2026-12-25 14:03`")
        })
    };
    text.map(parse).transpose()
}

impl Session {
    fn dispatch(&self, cli: Cli) -> Result<u8> {
        let Some(command) = cli.command else {
            return self
                .dashboard(dashboard::Start { readonly: cli.readonly, ..Default::default() })
                .map(|()| 0);
        };
        if !matches!(command, Command::Exec(_) | Command::Shell { .. } | Command::Agent(_) | Command::Mcp(_))
        {
            self.console.cancel_on_signals()?;
        }
        match command {
            Command::Exec(exec) => return exec::exec(self, exec),
            Command::Shell { sandbox, at: None, start } => {
                return exec::shell(self, &sandbox.name, start);
            }
            Command::Shell { sandbox, at: Some(at), .. } => {
                return past_shell::open(self, &sandbox.name, &at);
            }
            Command::Secret(command) => secret::run(self, command),
            Command::Ps(named) => step::list_processes(self, &named.name),
            Command::Blame(blame) => past::blame(self, &blame),
            Command::Comment(comment) => comment::run(self, comment),
            Command::Agent(AgentCommand::Run(run)) => return agent::run(self, &run),
            Command::Init(consent) => install::init(self, consent),
            Command::Run(command) => return run::run(self, command),
            Command::Status(named) => status::run(self, &named.name),
            Command::Step(command) => step::run(self, command),
            Command::Review(review) => review::run(self, &review),
            Command::Bisect(bisect) => bisect::run(self, &bisect),
            Command::Eval(eval) => return eval::run(self, &eval),
            Command::Explore(explore) => explore::run(self, &explore),
            Command::Trial => eval::work(self),
            Command::Mcp(McpCommand::Serve(serve)) => {
                let only = serve.sandbox.as_deref().map(|name| self.find(name)).transpose()?;
                mcp::serve(&self.engine, only, serve.settings())
            }
            Command::Demo(demo) => demo::run(self, &demo),
            Command::Setup { apparmor: true, consent, .. } => setup::install_apparmor_profile(self, consent),
            Command::Setup { packages, image, kernel, consent, .. } => {
                setup::run(self, packages, image, kernel.as_deref(), consent)
            }
            Command::Image(command) => image::run(self, command),
            Command::Fork(fork) => sandbox::fork(self, &fork),
            Command::Sandbox(command) => sandbox::run(self, command),
            Command::Cp { src, dst, at } => browse::copy(self, &src, &dst, at.as_deref()),
            Command::Checkpoint { command: None, sandbox, label } => {
                checkpoint::take(self, &sandbox.name, label.as_deref())
            }
            Command::Checkpoint { command: Some(command), .. } => checkpoint::run(self, command),
            Command::Rewind { sandbox, to, how } => {
                return undo::rewind(self, &sandbox.name, to.as_deref(), &how);
            }
            Command::Apply(apply) => return apply::run(self, &apply),
            Command::Undo(undo) => return undo::undo(self, &undo),
            Command::Log { command: None, sandbox, last } => log::list(self, &sandbox.name, last),
            Command::Log { command: Some(command), .. } => return log::run(self, command),
            Command::Record(record) => recorder::record(self, &record),
            Command::Redo { sandbox, conflicts, how } => {
                return undo::redo(self, &sandbox.name, &conflicts, &how);
            }
            Command::Diff(diff) => diff::run(self, &diff),
            Command::Ls { operands, at, deleted } => browse::list(self, &operands, &at, deleted),
            Command::History { operands } => past::history(self, &operands),
            Command::Search(search) => past::search(self, &search),
            Command::Restore(restore) => return undo::restore(self, &restore),
            Command::Watch(watch) => watch::run(self, &watch),
            Command::Prune(prune) => retention::prune(self, &prune),
            Command::Check { repair } => return check::run(self, repair),
            Command::Forget { what, consent } => retention::forget(self, &what, consent),
            Command::Export(export) => archive::export(self, &export),
            Command::Import(import) => archive::import(self, &import),
            Command::Remote(command) => remote::run(self, command),
            Command::Push(push) => remote::push(self, &push),
            Command::Pull(pull) => remote::pull(self, &pull),
            Command::Cat { operands, at } => browse::cat(self, &operands, &at),
            Command::Trace(command) => trace::run(self, command),
            Command::Doctor
            | Command::Completions { .. }
            | Command::ShellInit { .. }
            | Command::Hook(_)
            | Command::Manual { .. }
            | Command::Helper => {
                unreachable!("these need no store")
            }
        }
        .map(|()| 0)
    }

    fn dashboard(&self, start: dashboard::Start) -> Result<()> {
        if self.console.is_json() || !console::is_interactive() {
            return Err(Error::new(ErrorKind::Usage, "the dashboard needs a terminal")
                .with_hint("`belay --help` lists the commands for scripts"));
        }
        self.console.clear_progress();
        let Config { keymap, mouse, .. } = &self.config;
        let settings = dashboard::Settings {
            themes: self.config.themes()?,
            keymap: keymap.clone(),
            mouse: *mouse,
            drivers: self.config.drivers.clone(),
        };
        dashboard::run(&self.engine, settings, start)
    }

    /// Finds a sandbox by name, or by the current directory for `.`. Changes nothing.
    fn find(&self, name: &str) -> Result<Sandbox> {
        match name {
            "." => sandbox_holding(&self.engine, &environment::current_directory()?),
            name => self.engine.sandbox(name),
        }
    }

    /// Finds a sandbox, and completes its interrupted rewind, if there is one.
    fn open(&self, name: &str) -> Result<Sandbox> {
        let sandbox = self.find(name)?;
        // Only warn on failure: checkpoints can still be read, and a new rewind replaces the failing one.
        if let Err(error) = complete_rewind(&sandbox) {
            self.console.warn(&format!("{error}; {}", error.hint().unwrap_or_default()));
        }
        Ok(sandbox)
    }

    /// Writes `bytes` to a file that only the user can read, or to standard output.
    fn deliver(&self, bytes: &[u8], file: Option<&std::path::Path>) -> Result<()> {
        let Some(path) = file else {
            self.console.write(bytes);
            return Ok(());
        };
        let opened = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        opened.and_then(|mut file| file.write_all(bytes)).doing(format_args!("write {}", path.display()))
    }

    /// Runs `work`, and also returns how many bytes the store shrank meanwhile.
    fn freeing<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
        let (before, value) = (self.engine.store_bytes()?, work()?);
        Ok((value, before.saturating_sub(self.engine.store_bytes()?)))
    }

    /// Resolves a REF for reading. If it names the live state of a crashed machine, the machine is recovered first.
    fn moment(&self, sandbox: &Sandbox, reference: &str) -> Result<Moment> {
        let moment = sandbox.resolve_moment(reference, &TimeZone::system())?;
        if moment == Moment::Now && sandbox.capabilities().has_supervisor {
            recover(sandbox)?;
        }
        Ok(moment)
    }
}

fn open_engine(config: &Config) -> Result<Engine> {
    belay_engine::wiring::open(environment::host(config.limits)?, belay_agents::RULES)
}
