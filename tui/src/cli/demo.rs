//! `belay demo`: runs real commands that set up a small shop, improve it and then wreck it.

use std::fs::{self, File};
use std::path::Path;

use belay_engine::{
    Context, Engine, Error, ErrorKind, Exec, FolderOptions, Goal, MachineOptions, Request, Result, Sandbox,
    Streams,
};
use belay_themes::Role;
use jiff::tz::TimeZone;

use super::console::is_interactive;
use super::{Session, args, setup};
use crate::dashboard;
use crate::view::Row;

const NAME: &str = "demo";
const FOLDER_PREFIX: &str = "belay-demo-";
const MACHINE_ROOT: &str = "/srv/shop";
const FIRST_LABEL: &str = "shop is up";
const GOOD_LABEL: &str = "discounts work";

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../demo/", $name)))),*] };
}
const FILES: [(&str, &str); 8] = files![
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
    Rewind {
        to: &'static str,
        note: &'static str,
    },
}

const ADD_DISCOUNTS: Step = Step::Run(&["sed", "-i", "-f", "discounts.sed", "shop.py", "config.py"], true);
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
    Step::Run(&["sh", "install.sh", "deb", "prices=2.0.1", "receipts=0.8.0", "coupons=1.0.3"], true),
    ADD_DISCOUNTS,
    Step::Run(&["python3", "shop.py"], true),
    Step::Run(PROBE, true),
    Step::Label(GOOD_LABEL),
    Step::Run(&["python3", "migrate.py"], true),
    WIPE,
    Step::Run(&["redis-cli", "flushall"], true),
    Step::Run(&["pkill", "-9", "-f", "redis-server|server.py"], true),
    Step::Run(PROBE, false),
];

/// The demo's steps in a folder. They use only programs that every Linux system has.
const IN_FOLDER: &[Step] = &[
    Step::Run(&["sh", "install.sh", "venv", "prices=1.2.0", "receipts=0.9.4"], true),
    Step::Run(&["sh", "-c", "mkdir data && seq -f 'order %g' 40 > data/orders.txt"], true),
    Step::Label(FIRST_LABEL),
    WRONG_EDIT,
    TAKE_IT_BACK,
    Step::Run(&["sh", "install.sh", "venv", "prices=2.0.1", "receipts=0.8.0", "coupons=1.0.3"], true),
    ADD_DISCOUNTS,
    Step::Label(GOOD_LABEL),
    WIPE,
    Step::Run(&["cat", "data/orders.txt"], false),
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
    let (sandbox, steps) = match (!args.folder).then(|| create_machine(session, &engine, args)) {
        Some(Ok(machine)) => {
            machine.copy_in(&shop, &machine.path(Path::new(MACHINE_ROOT))?, false)?;
            (machine, IN_MACHINE)
        }
        Some(Err(error)) if error.kind() == ErrorKind::Cancelled => return Err(error),
        failure => {
            if let Some(Err(error)) = failure {
                console.warn(&format!("the demo uses a folder, since there is no machine: {error}"));
                error.hint().into_iter().for_each(|hint| console.warn(hint));
            }
            (
                engine.create_folder(
                    &NAME.parse()?,
                    &folder.keep().join("shop"),
                    &FolderOptions::default(),
                )?,
                IN_FOLDER,
            )
        }
    };
    for step in steps {
        console.should_continue()?;
        take(session, &sandbox, step)?;
    }

    if args.no_dashboard || console.is_json() || !is_interactive() {
        console.result(&sandbox.info()?, || {
            console.say(format!("{NAME} is wrecked; open the dashboard with `belay`"));
            console.aside(format!(
                "see the damage with `belay diff {NAME}`, and undo it with `belay rewind {NAME}`"
            ));
        });
        return Ok(());
    }
    let greeting = format!("The shop has just been wrecked. Select \"{GOOD_LABEL}\" and rewind to it.");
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
    if earlier.checkpoint_at(0)?.actor != NAME {
        return Err(Error::new(ErrorKind::NameTaken, format!("you have a sandbox of your own named {NAME}"))
            .with_hint(format!(
                "remove it with `belay sandbox rm {NAME}`, or run the demo with another BELAY_HOME"
            )));
    }
    earlier.remove()?;
    let is_ours = |folder: &&Path| {
        folder.parent() == std::env::temp_dir().canonicalize().ok().as_deref()
            && folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(FOLDER_PREFIX))
    };
    match earlier.folder().and_then(Path::parent).filter(is_ours).filter(|folder| folder.exists()) {
        Some(folder) => fs::remove_dir_all(folder).doing("remove the earlier demo's folder"),
        None => Ok(()),
    }
}

fn create_machine(session: &Session, engine: &Engine, args: &args::Demo) -> Result<Sandbox> {
    let mut options = MachineOptions::default();
    options.packages.push("redis-server".to_owned());
    setup::prepare(session, &options, args.consent)?;
    engine.create_machine(&NAME.parse()?, &options)
}

fn take(session: &Session, sandbox: &Sandbox, step: &Step) -> Result<()> {
    let announce = |sign: &str, role: Role, text: &str| {
        session.console.tell(Row::of(sign, session.console.palette[role]).text(text))
    };
    match *step {
        Step::Label(label) => {
            announce("● ", Role::Accent, label);
            sandbox.checkpoint(Some(label)).map(drop)
        }
        Step::Rewind { to, note } => {
            announce("↩ ", Role::Changed, &format!("{note}: back to \"{to}\""));
            let mut request = Request::new(Goal::Rewind(sandbox.resolve(to, &TimeZone::UTC)?.id.number()));
            request.options.note = Some(note.to_owned());
            sandbox.apply(&request, None).map(drop)
        }
        Step::Run(argv, should_succeed) => {
            let line =
                argv.iter().map(|word| belay_engine::quote(word.as_bytes())).collect::<Vec<_>>().join(" ");
            announce("$ ", Role::Dim, &line);
            let mut exec = Exec::new(argv);
            exec.workdir = sandbox.folder().is_none().then(|| MACHINE_ROOT.into());
            let null = || {
                File::options()
                    .read(true)
                    .write(true)
                    .open("/dev/null")
                    .map(Into::into)
                    .doing("open /dev/null")
            };
            let finished = sandbox
                .exec(&exec, Streams { input: null()?, output: null()?, errors: null()? })?
                .wait(|| ())?;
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
