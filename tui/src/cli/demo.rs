//! `belay demo`: sets up a small shop with real commands. A scripted agent then improves it, and wrecks it.

use std::fs;
use std::path::Path;

use belay_agents::scripted::ScriptedAgent;
use belay_backends::container::create::{ContainerOptions, create_container};
use belay_backends::folder::create_folder;
use belay_backends::info::info;
use belay_backends::machine::mount::Mount;
use belay_backends::machine::options::MachineOptions;
use belay_backends::program::{Exec, Streams};
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_base::quoting::quote;
use belay_dashboard as dashboard;
use belay_engine::checkpoint::checkpoint;
use belay_history::removal::remove_sandbox;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::tracked::FolderOptions;
use belay_themes::Role;
use belay_undo::apply::apply;
use belay_undo::request::{Goal, Request};
use belay_view::Row;
use jiff::tz::TimeZone;

use super::console::is_interactive;
use super::{Session, args, setup};

const NAME: &str = "demo";
const AGENT: &str = "agent";
const FOLDER_PREFIX: &str = "belay-demo-";
const MACHINE_ROOT: &str = "/srv/shop";
const FIRST_LABEL: &str = "shop is up";
const GOOD_LABEL: &str = "discounts work";

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../demo/", $name)))),*] };
}
const FILES: [(&str, &str); 9] = files![
    "check.sh",
    "config.py",
    "discounts.sed",
    "install.sh",
    "migrate.py",
    "seed.py",
    "server.py",
    "shop.py",
    "start.sh"
];

enum Step {
    /// A program and its arguments, and whether it should succeed.
    Run(&'static [&'static str], bool),
    Label(&'static str),
    /// The steps from here to the next [`Step::Answer`] are the agent's run.
    Prompt(&'static str),
    Answer(&'static str),
    Rewind {
        to: &'static str,
        note: &'static str,
    },
}

const ADD_DISCOUNTS: Step = Step::Run(&["sed", "-i", "-f", "discounts.sed", "shop.py", "config.py"], true);
const ASK_FOR_DISCOUNTS: Step = Step::Prompt("Add discount coupons");
const DISCOUNTS_DONE: Step = Step::Answer("Coupons work, and the checks pass.");
const ASK_TO_TIDY: Step = Step::Prompt("Tidy up before the release");
const TIDY_DONE: Step = Step::Answer("Everything is tidy, and all checks pass.");
const WRONG_TAX: Step = Step::Run(&["sed", "-i", "s/0.20/0.02/", "config.py"], true);
const ADD_VERSION: Step = Step::Run(&["sed", "-i", "$a VERSION = \"1.0\"", "config.py"], true);
const CHECK: &[&str] = &["sh", "check.sh"];
const WRONG_EDIT: Step = Step::Run(&["sed", "-i", "s/0.20/20/", "config.py"], true);
const TAKE_IT_BACK: Step = Step::Rewind { to: FIRST_LABEL, note: "wrong tax rate" };
const WIPE: Step = Step::Run(&["rm", "-rf", "data", ".env"], true);
const PROBE: &[&str] = &["curl", "-fsS", "localhost:8000"];

const IN_MACHINE: &[Step] = &[
    Step::Run(&["sh", "install.sh", "deb", "prices=1.2.0", "receipts=0.9.4"], true),
    Step::Run(&["redis-server", "--daemonize", "yes", "--save", ""], true),
    Step::Run(&["python3", "seed.py"], true),
    Step::Run(&["sh", "start.sh"], true),
    Step::Label(FIRST_LABEL),
    WRONG_EDIT,
    Step::Run(&["python3", "shop.py"], false),
    TAKE_IT_BACK,
    ASK_FOR_DISCOUNTS,
    Step::Run(&["sh", "install.sh", "deb", "prices=2.0.1", "receipts=0.8.0", "coupons=1.0.3"], true),
    ADD_DISCOUNTS,
    Step::Run(CHECK, true),
    Step::Run(PROBE, true),
    DISCOUNTS_DONE,
    Step::Label(GOOD_LABEL),
    ASK_TO_TIDY,
    WRONG_TAX,
    ADD_VERSION,
    Step::Run(&["python3", "migrate.py"], true),
    WIPE,
    Step::Run(&["redis-cli", "flushall"], true),
    Step::Run(&["pkill", "-9", "-f", "redis-server|server.py"], true),
    Step::Run(CHECK, false),
    TIDY_DONE,
];

/// The demo's steps in a container or a folder. They use only programs that every Linux system has.
const IN_FOLDER: &[Step] = &[
    Step::Run(&["sh", "install.sh", "venv", "prices=1.2.0", "receipts=0.9.4"], true),
    Step::Run(&["sh", "-c", "mkdir data && seq -f 'order %g' 40 > data/orders.txt"], true),
    Step::Label(FIRST_LABEL),
    WRONG_EDIT,
    TAKE_IT_BACK,
    ASK_FOR_DISCOUNTS,
    Step::Run(&["sh", "install.sh", "venv", "prices=2.0.1", "receipts=0.8.0", "coupons=1.0.3"], true),
    ADD_DISCOUNTS,
    Step::Run(CHECK, true),
    DISCOUNTS_DONE,
    Step::Label(GOOD_LABEL),
    ASK_TO_TIDY,
    WRONG_TAX,
    ADD_VERSION,
    WIPE,
    Step::Run(CHECK, false),
    TIDY_DONE,
];

pub(super) fn run(session: &Session, args: &args::Demo) -> Result<()> {
    let console = &session.console;
    let engine = session.engine.with_host(|host| NAME.clone_into(&mut host.actor));
    remove_earlier(&engine)?;

    let folder =
        tempfile::Builder::new().prefix(FOLDER_PREFIX).tempdir().doing("create the demo's folder")?;
    let shop = folder.path().join("shop");
    fs::create_dir(&shop).doing("create the demo's folder")?;
    for (name, text) in FILES.into_iter().chain([(".env", "SHOP_SECRET=only-copy-of-this\n")]) {
        fs::write(shop.join(name), text).doing("write the demo's files")?;
    }
    let (sandbox, steps) = match (!args.folder).then(|| create_machine(session, &engine, args, &shop)) {
        Some(Ok(machine)) => (machine, IN_MACHINE),
        Some(Err(error)) if error.kind() == ErrorKind::Cancelled => return Err(error),
        Some(Err(error)) => (create_fallback(session, &engine, &shop, &error)?, IN_FOLDER),
        None => (create_folder(&engine, &NAME.parse()?, &shop, &FolderOptions::default())?, IN_FOLDER),
    };
    let _ = folder.keep();
    let (as_agent, mut is_in_run) = (sandbox.acting_as(AGENT), false);
    let agent = ScriptedAgent::new(&as_agent)?;
    for step in steps {
        console.should_continue()?;
        is_in_run = matches!(step, Step::Prompt(_)) || (is_in_run && !matches!(step, Step::Answer(_)));
        take(session, if is_in_run { &as_agent } else { &sandbox }, (&agent, is_in_run), step)?;
    }

    if args.no_dashboard || console.is_json() || !is_interactive() {
        console.result(&info(&sandbox)?, || {
            console.say(format!("{NAME} is wrecked; open the dashboard with `belay`"));
            console.aside(format!(
                "see the damage with `belay diff {NAME}`, and undo it with `belay rewind {NAME}`"
            ));
        });
        return Ok(());
    }
    let greeting = format!(
        "The shop has just been wrecked. Read each step and take back the bad ones, or rewind to \"{GOOD_LABEL}\"."
    );
    session.dashboard(dashboard::Start {
        sandbox: Some(sandbox.name().clone()),
        greeting: Some(greeting),
        ..Default::default()
    })
}

/// Removes the sandbox and folder of an earlier demo. Fails if the user made the sandbox with that name.
fn remove_earlier(engine: &Engine) -> Result<()> {
    let earlier = match engine.sandbox(NAME) {
        Err(error) if error.kind() == ErrorKind::UnknownSandbox => return Ok(()),
        found => found?,
    };
    if earlier.checkpoint_at(CheckpointNumber::FIRST)?.actor != NAME {
        return Err(Error::new(ErrorKind::NameTaken, format!("you have a sandbox of your own named {NAME}"))
            .with_hint(format!(
                "remove it with `belay sandbox rm {NAME}`, or run the demo with another BELAY_HOME"
            )));
    }
    remove_sandbox(&earlier)?;
    let is_ours = |folder: &&Path| {
        folder.parent() == std::env::temp_dir().canonicalize().ok().as_deref()
            && folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(FOLDER_PREFIX))
    };
    match earlier
        .host_paths()
        .first()
        .and_then(|shop| shop.parent())
        .filter(is_ours)
        .filter(|folder| folder.exists())
    {
        Some(folder) => fs::remove_dir_all(folder).doing("remove the earlier demo's folder"),
        None => Ok(()),
    }
}

fn create_machine(session: &Session, engine: &Engine, args: &args::Demo, shop: &Path) -> Result<Sandbox> {
    let mut options = MachineOptions::default();
    options.packages.push("redis-server".to_owned());
    options.mounts.push(Mount {
        host: shop.to_owned(),
        guest: MACHINE_ROOT.split('/').skip(1).fold(TreePath::machine_root(), |path, name| path.join(name)),
        read_only: false,
    });
    setup::prepare(session, &options, args.consent)?;
    belay_backends::machine::create::create_machine(engine, &NAME.parse()?, &options)
}

/// Creates a container, since there is `no_machine`, or else a folder. The demo's steps harm nothing outside it.
fn create_fallback(session: &Session, engine: &Engine, shop: &Path, no_machine: &Error) -> Result<Sandbox> {
    let sandbox = create_container(engine, &NAME.parse()?, &ContainerOptions::new(shop))
        .or_else(|_| create_folder(engine, &NAME.parse()?, shop, &FolderOptions::default()))?;
    session
        .console
        .warn(&format!("the demo uses a {}, since there is no machine: {no_machine}", sandbox.kind()));
    no_machine
        .hint()
        .filter(|_| no_machine.kind() != ErrorKind::Unsupported)
        .into_iter()
        .for_each(|hint| session.console.warn(&hint));
    Ok(sandbox)
}

fn take(
    session: &Session,
    sandbox: &Sandbox,
    (agent, is_in_run): (&ScriptedAgent, bool),
    step: &Step,
) -> Result<()> {
    let announce = |sign: &str, role: Role, text: &str| {
        session.console.tell(Row::of(sign, session.console.palette[role]).text(text))
    };
    match *step {
        Step::Prompt(prompt) => {
            announce("▾ ", Role::Renamed, prompt);
            agent.begin_run(prompt)
        }
        Step::Answer(message) => agent.end_run(message),
        Step::Label(label) => {
            announce("● ", Role::Accent, label);
            checkpoint(sandbox, Some(label)).map(drop)
        }
        Step::Rewind { to, note } => {
            announce("↩ ", Role::Changed, &format!("{note}: back to \"{to}\""));
            let mut request = Request::new(Goal::Rewind(sandbox.resolve(to, &TimeZone::UTC)?.id.number()));
            request.options.note = Some(note.to_owned());
            apply(sandbox, &request, None).map(drop)
        }
        Step::Run(argv, should_succeed) => {
            let line = argv.iter().map(|word| quote(word.as_bytes())).collect::<Vec<_>>().join(" ");
            announce("$ ", Role::Dim, &line);
            let mut exec = Exec::new(argv);
            exec.workdir = sandbox.capabilities().saves_system_files.then(|| MACHINE_ROOT.into());
            let running = belay_engine::exec::exec(sandbox, &exec, Streams::null()?)?;
            let (id, finished) = (running.step(), running.wait(|| ())?);
            if is_in_run {
                agent.claim(id)?;
            }
            if (finished.exit_code == Some(0)) == should_succeed {
                return Ok(());
            }
            Err(Error::new(
                ErrorKind::Io,
                format!(
                    "the demo went wrong: `{line}` exited with {}",
                    finished.exit_code.unwrap_or_default()
                ),
            )
            .with_hint(format!("look around with `belay shell {NAME}`")))
        }
    }
}
