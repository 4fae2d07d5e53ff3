//! Real folders with a history, for the dashboard to show.

use std::fs;
use std::fs::File;

use belay_agents::event::HookEvent;
use belay_agents::hook::Caller;
use belay_agents::known::Agent;
use belay_backends::folder::create_folder;
use belay_backends::program::{Exec, Streams};
use belay_base::path::TreePath;
use belay_base::progress::{Progress, Reporter};
use belay_engine::comments::Lines;
use belay_history::host::Host;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::tracked::FolderOptions;
use belay_history::view::Moment;
use belay_themes::{Depth, Theme};
use belay_undo::apply::apply;
use belay_undo::request::{Goal, Request};
use serde_json::json;

use super::session::Session;
use super::{ESCAPES, NOW, PROJECT};
use crate::state::{App, Event, Setup};
use crate::{Keymap, Start};

pub(super) struct Quiet;

impl Reporter for Quiet {
    fn notice(&self, _: &str) {}
    fn progress(&self, _: Progress<'_>) {}
    fn is_cancelled(&self) -> bool {
        false
    }
}

pub(super) struct Fixture {
    pub(super) directory: tempfile::TempDir,
    pub(super) engine: Engine,
}

impl Fixture {
    pub(super) fn empty() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("shop")).unwrap();
        Self {
            engine: belay_engine::wiring::open(
                Host::new(directory.path().join("store"), "true".into()),
                belay_agents::RULES,
            )
            .unwrap(),
            directory,
        }
    }

    pub(super) fn write(&self, name: &str, text: &str) {
        let path = self.directory.path().join("shop").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub(super) fn track(&self) -> Sandbox {
        create_folder(
            &self.engine,
            &"shop".parse().unwrap(),
            &self.directory.path().join("shop"),
            &FolderOptions::default(),
        )
        .unwrap()
    }

    /// Creates a history with a branch, an outside edit, packages, a database, a failure and a mistake.
    pub(super) fn shop() -> Self {
        let fixture = Self::empty();
        let numbered: String = (1..=30).map(|number| format!("LIMIT_{number} = {number}\n")).collect();
        fixture.write("app/config.py", &format!("DEBUG = False\n{numbered}retry(3)\n"));
        (1..=3).for_each(|number| fixture.write(&format!("data/order-{number}.txt"), "rope\n"));
        fixture.write("node_modules/left/package.json", r#"{"name": "left", "version": "1.9.0"}"#);
        let sql = |statements: &str| {
            rusqlite::Connection::open(fixture.directory.path().join("shop/shop.db"))
                .unwrap()
                .execute_batch(statements)
                .unwrap()
        };
        sql(
            "CREATE TABLE stock (id INTEGER PRIMARY KEY, name, count); INSERT INTO stock VALUES (1, 'rope', 4), (2, 'chalk', 9);",
        );
        let sandbox = fixture.track();
        let run = |title: &str, script: &str, meanwhile: &dyn Fn()| {
            let null = || File::options().read(true).write(true).open("/dev/null").unwrap().into();
            let mut exec = Exec::new(["sh", "-c", script]);
            exec.title = Some(title.to_owned());
            belay_engine::exec::exec(
                &sandbox,
                &exec,
                Streams { input: null(), output: null(), errors: null() },
            )
            .unwrap()
            .wait(meanwhile)
            .unwrap();
        };
        run("npm install left right", "expr 1", &|| {
            fixture.write("node_modules/left/package.json", r#"{"name": "left", "version": "1.10.0"}"#);
            fixture.write("node_modules/right/package.json", r#"{"name": "right", "version": "0.1.0"}"#);
        });
        let green = belay_engine::checkpoint::checkpoint(&sandbox, Some("tests green")).unwrap();
        run("touch wrong", "touch wrong", &|| ());
        apply(&sandbox, &Request::new(Goal::Rewind(green.id.number())), None).unwrap();
        fixture.write("notes.md", "by hand\n");
        run("sed -i -f fix.sed app/config.py", "sed -i 's/False/True/; /retry/d' app/config.py", &|| ());
        run("make check", "exit 2", &|| ());
        run("./migrate", "expr 1", &|| {
            sql(
                "UPDATE stock SET count = 0 WHERE id = 1; DELETE FROM stock WHERE id = 2; CREATE INDEX names ON stock (name);",
            )
        });
        run("rm -rf data", "rm -rf data", &|| ());
        fixture
    }

    pub(super) fn hook(&self, session: &str, name: &str, mut event: serde_json::Value) {
        (event["session_id"], event["hook_event_name"]) = (session.into(), name.into());
        let event = HookEvent::parse(
            Agent::Claude,
            event.to_string().as_bytes(),
            &self.directory.path().join("shop"),
        );
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(600);
        belay_agents::hook::hook(
            &self.engine,
            &event,
            &Caller::Host { pid: std::process::id(), launched_in: None },
            deadline,
        );
    }

    /// Records a shell call of `session` that writes `files`, and that prints `output` without giving an exit code.
    pub(super) fn call(&self, session: &str, line: &str, files: &[(&str, &str)], output: &str) {
        let event = json!({"tool_name": "Bash", "tool_input": {"command": line}, "tool_response": output});
        self.hook(session, "PreToolUse", event.clone());
        files.iter().for_each(|(name, text)| self.write(name, text));
        self.hook(session, "PostToolUse", event);
    }

    /// Creates the work of two sessions, with a moved block, a lock file, a failure, a conflict and a comment.
    pub(super) fn reviewed() -> Self {
        let (fixture, block) = (
            Self::empty(),
            "def subtotal(lines):\n    prices = [line.price for line in lines]\n    return sum(prices)\n",
        );
        let limits: String = (1..=12).map(|number| format!("LIMIT_{number} = {number}\n")).collect();
        let shop = |tax: &str, moved: &str, fee: &str| {
            format!(
                "TAX = {tax}\n{limits}{moved}CURRENCY = 'EUR'\n{limits}FEE = {fee}\nA = 1\nB = 2\nC = 3\n"
            )
        };
        fixture.write("shop.py", &shop("20", block, "4"));
        let sandbox = fixture.track();
        fixture.hook(
            "one",
            "UserPromptSubmit",
            json!({"prompt": format!("Add coupons to the shop {ESCAPES}")}),
        );
        fixture.call(
            "one",
            "Edit the prices",
            &[("shop.py", &shop(&format!("2 # {ESCAPES}"), block, "5"))],
            "",
        );
        fixture.hook("two", "UserPromptSubmit", json!({"prompt": "Lower the tax"}));
        fixture.call("two", "./lower-tax", &[("shop.py", &shop("10", block, "5"))], "done");
        let files = [
            ("shop.py", &*shop("10", "", "5")),
            (&format!("lib/sum{ESCAPES}.py"), block),
            ("uv.lock", "version = 1\n"),
        ];
        fixture.call("one", &format!("./refactor {ESCAPES}"), &files, "");
        let output = format!(
            "collected 2\n\x1b[31mFAILED\x1b[0m test_total {ESCAPES}\n{}1 failed, 1 passed\n",
            ".\n".repeat(60)
        );
        fixture.call("one", "pytest", &[], &output);
        let lines = Lines {
            path: TreePath::default().join("shop.py"),
            at: Moment::Now,
            shown: None,
            range: 26..27,
            encoding: Default::default(),
        };
        belay_engine::comments::add(&sandbox, &lines, &format!("The fee stays at 4 {ESCAPES}")).unwrap();
        fixture
    }

    pub(super) fn open(&self, columns: u16, rows: u16) -> Session<'_> {
        let setup = Setup {
            themes: vec![Theme::default()],
            keymap: Keymap::default(),
            depth: Depth::TrueColour,
            zone: jiff::tz::TimeZone::UTC,
            directory: Some(PROJECT.into()),
            home: None,
        };
        let mut session = Session {
            fixture: self,
            app: App::new(setup, Start::default(), NOW),
            is_machine: false,
            late: None,
        };
        session.send(Event::Resize(columns, rows));
        session
    }
}
