//! Sends scripted keys to a dashboard of a real folder, and checks the screen. Jobs run inline, and time is fixed.

use std::collections::VecDeque;
use std::fs;
use std::fs::File;
use std::sync::Arc;

use belay_agents::event::HookEvent;
use belay_agents::hook::Caller;
use belay_agents::known::Agent;
use belay_backends::folder::create_folder;
use belay_backends::program::{Exec, Streams};
use belay_base::path::TreePath;
use belay_base::progress::{Progress, Reporter};
use belay_engine::comments::Lines;
use belay_history::host::Host;
use belay_history::sandbox::{Engine, Sandbox, SandboxKind, SandboxState};
use belay_history::tracked::FolderOptions;
use belay_history::view::Moment;
use belay_themes::{Depth, Theme};
use belay_tracing::Span;
use belay_undo::apply::apply;
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_view::waterfall::Trace;
use crossterm::event::KeyCode;
use jiff::{SignedDuration, Timestamp};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use serde_json::json;

use super::keys::Key;
use super::state::{App, Effect, Event, History, Query, Setup};
use super::{Keymap, Start, draw};

const NOW: Timestamp = Timestamp::constant(3600, 0);
const PROJECT: &str = "/home/user/shop";

/// Each view and dialog, and the keys that lead to it. Words in quotes are typed.
const SCENES: [(&str, &str); 20] = [
    ("timeline", ""),
    ("diff", "/ 'sed' enter esc 3 enter"),
    ("diff_zoomed", "/ 'sed' enter esc 3 enter + w"),
    ("database", "/ 'migrate' enter esc"),
    ("compare", "G space g 3 G"),
    ("packages", "/ 'install' enter esc ]"),
    ("processes", "] ]"),
    ("trace", "x e p"),
    ("rewind", "/ 'green' enter esc r 'too much'"),
    ("undo", "u 'not the data'"),
    ("restore", "/ 'sed' enter esc o"),
    ("history", "/ 'sed' enter esc H"),
    ("fork", "f"),
    ("log", "2 [ [ [ 3 j"),
    ("label", "C 'ready'"),
    ("search", "/ 'rm'"),
    ("palette", ": 'theme'"),
    ("help", "?"),
    ("error", ": 'create a machine' enter 'no good' enter"),
    ("first_screen", ""),
];

/// The views for reviewing, on an agent's work. Every text of that work has `ESCAPES` in it.
const REVIEW_SCENES: [(&str, &str); 13] = [
    ("sessions", "g"),
    ("output", "/ 'pytest' enter esc e"),
    ("prompt", "/ 'coupons' enter esc ["),
    ("stream", "/ 'coupons' enter esc enter n"),
    ("selection", "/ 'Edit' enter esc enter v j"),
    ("comment", "/ 'Edit' enter esc enter # 'why'"),
    ("blame", "/ 'coupons' enter esc enter ctrl-p 'shop' enter b"),
    ("drop_hunk", "/ 'Edit' enter esc enter G k k k u"),
    ("conflict", "/ 'Edit' enter esc u"),
    ("jump", "/ 'coupons' enter esc ctrl-p 'py'"),
    ("filter", "F 'claude-2' enter F"),
    ("whats_new", "i"),
    ("bisect", "B 'make test'"),
];
const ESCAPES: &str = "\x1b[2J\x1b]0;x\x07";

struct Quiet;

impl Reporter for Quiet {
    fn notice(&self, _: &str) {}
    fn progress(&self, _: Progress<'_>) {}
    fn is_cancelled(&self) -> bool {
        false
    }
}

struct Fixture {
    directory: tempfile::TempDir,
    engine: Engine,
}

impl Fixture {
    fn empty() -> Self {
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

    fn write(&self, name: &str, text: &str) {
        let path = self.directory.path().join("shop").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn track(&self) -> Sandbox {
        create_folder(
            &self.engine,
            &"shop".parse().unwrap(),
            &self.directory.path().join("shop"),
            &FolderOptions::default(),
        )
        .unwrap()
    }

    /// Creates a history with a branch, an outside edit, packages, a database, a failure and a mistake.
    fn shop() -> Self {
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

    fn hook(&self, session: &str, name: &str, mut event: serde_json::Value) {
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
    fn call(&self, session: &str, line: &str, files: &[(&str, &str)], output: &str) {
        let event = json!({"tool_name": "Bash", "tool_input": {"command": line}, "tool_response": output});
        self.hook(session, "PreToolUse", event.clone());
        files.iter().for_each(|(name, text)| self.write(name, text));
        self.hook(session, "PostToolUse", event);
    }

    /// Creates the work of two sessions, with a moved block, a lock file, a failure, a conflict and a comment.
    fn reviewed() -> Self {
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

    fn open(&self, columns: u16, rows: u16) -> Session<'_> {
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

struct Session<'a> {
    fixture: &'a Fixture,
    app: App,
    /// Makes the folder look like a machine, by changing its kind and adding processes to its diffs.
    is_machine: bool,
    /// If set, the answers to queries wait here, as if they were slow.
    late: Option<Vec<Event>>,
}

impl Session<'_> {
    fn send(&mut self, event: Event) {
        let events = std::cell::RefCell::new(VecDeque::from([event]));
        while let Some(event) = { events.borrow_mut().pop_front() } {
            let event = self.pinned(event);
            if let Some(late) = self.late.as_mut().filter(|_| !matches!(event, Event::Key(_))) {
                late.push(event);
                continue;
            }
            for effect in self.app.update(event) {
                let (engine, reporter) = (&self.fixture.engine, &(Arc::new(Quiet) as _));
                let send = |event| events.borrow_mut().push_back(event);
                match effect {
                    // Use the real timeline here, because a step's changes are worked out from the real times.
                    Effect::Query(Query::Diff(sandbox, _, key)) => Query::Diff(
                        sandbox.clone(),
                        sandbox.timeline().unwrap().into(),
                        key,
                    )
                    .run(engine, &Default::default(), reporter, &send),
                    Effect::Query(Query::Tallies(sandbox, _, pairs)) => Query::Tallies(
                        sandbox.clone(),
                        sandbox.timeline().unwrap().into(),
                        pairs,
                    )
                    .run(engine, &Default::default(), reporter, &send),
                    Effect::Query(query) => query.run(engine, &Default::default(), reporter, &send),
                    Effect::Errand(sandbox, errand) => send(Event::Stored(errand.run(&sandbox))),
                    _ => {}
                }
            }
        }
    }

    /// Replaces what differs from run to run: times, sizes, paths and ids.
    fn pinned(&self, event: Event) -> Event {
        let in_project = |mut plan: Box<Plan>| {
            plan.preview.iter_mut().for_each(|preview| preview.only_under = Some(PROJECT.to_owned()));
            plan
        };
        match event {
            Event::Sandboxes(Ok((mut listed, _))) => {
                for info in listed.iter_mut().map(|listed| &mut listed.info) {
                    (info.last_saved_at, info.path) =
                        (NOW - SignedDuration::from_secs(4), Some(PROJECT.to_owned()));
                    if self.is_machine {
                        (info.kind, info.capabilities.saves_processes) = (SandboxKind::Machine, true);
                        info.state = SandboxState::Running;
                    }
                }
                Event::Sandboxes(Ok((listed, 412 << 20)))
            }
            Event::Log(sandbox, Ok(mut log)) => {
                log.entries
                    .iter_mut()
                    .for_each(|entry| entry.time = NOW + SignedDuration::from_secs(entry.seq as i64));
                Event::Log(sandbox, Ok(log))
            }
            Event::History(sandbox, Ok(history)) => {
                let mut timeline = Arc::unwrap_or_clone(history.timeline);
                timeline.steps.iter_mut().for_each(|command| {
                    command.footprint.saved_at = None;
                    (command.trace_id, command.span_id) = (Some("0".to_owned()), Some("exec".to_owned()))
                });
                let mut times: Vec<&mut Timestamp> =
                    timeline.checkpoints.iter_mut().map(|checkpoint| &mut checkpoint.created_at).collect();
                times.extend(
                    timeline.steps.iter_mut().flat_map(|command| {
                        [&mut command.started_at].into_iter().chain(&mut command.ended_at)
                    }),
                );
                times.extend(timeline.runs.iter_mut().map(|run| &mut run.started_at));
                times.extend(timeline.rewinds.iter_mut().map(|rewind| &mut rewind.time));
                times.sort_by(|a, b| b.cmp(a));
                (1..).zip(times).for_each(|(step, time)| *time = NOW - SignedDuration::from_secs(4 * step));
                Event::History(sandbox, Ok(Box::new(History::new(timeline, false))))
            }
            Event::Diff(key, Ok(mut tree), _) => {
                let processes = r#"[{"change": "exited", "pid": 168, "command": "redis-server *:6379", "ports": [6379], "ports_only": false},
                                    {"change": "started", "pid": 201, "command": "python3 worker.py", "ports": [], "ports_only": false}]"#;
                if self.is_machine {
                    Arc::make_mut(&mut tree.tree.diff).processes = serde_json::from_str(processes).unwrap();
                }
                Event::Diff(key, Ok(tree), Default::default())
            }
            Event::Trace(id, _) => {
                let spans = [
                    ("exec", "", 0, 900),
                    ("checkpoint", "exec", 0, 80),
                    ("scan", "checkpoint", 5, 60),
                    ("make", "exec", 80, 800),
                    ("log", "exec", 90, 300),
                ];
                let mut spans = spans.map(|(name, parent, start, end)| Span {
                    trace_id: "4bf92f3577b34da6a3ce929d0e0e4736".to_owned(),
                    span_id: name.to_owned(),
                    parent_span_id: Some(parent.to_owned()),
                    name: name.to_owned(),
                    start: Timestamp::from_millisecond(start).unwrap(),
                    end: Timestamp::from_millisecond(end).ok(),
                    ..Span::default()
                });
                (spans[3].status, spans[3].status_message) =
                    (belay_tracing::Status::Error, Some("exit code 2".to_owned()));
                spans[3].attributes = [("process.exit.code".to_owned(), 2.into())].into_iter().collect();
                Event::Trace(id, Ok(Trace::new(spans.into())))
            }
            Event::Plan(request, Ok(plan)) => Event::Plan(request, Ok(in_project(plan))),

            Event::Versions(path, Ok(mut versions)) => {
                versions.iter_mut().for_each(|one| {
                    one.time = NOW + SignedDuration::from_secs(one.checkpoint.number().0 as i64)
                });
                Event::Versions(path, Ok(versions))
            }
            other => other,
        }
    }

    fn press(&mut self, script: &str) -> &mut Self {
        for (index, part) in script.split('\'').enumerate() {
            match index % 2 {
                0 => {
                    part.split_whitespace().for_each(|name| self.send(Event::Key(Key::parse(name).unwrap())))
                }
                _ => part.chars().for_each(|c| self.send(Event::Key(KeyCode::Char(c).into()))),
            }
        }
        self
    }

    fn screen(&mut self, columns: u16, rows: u16) -> String {
        self.send(Event::Resize(columns, rows));
        let mut terminal = Terminal::new(TestBackend::new(columns, rows)).unwrap();
        terminal.draw(|frame| draw::draw(frame, &self.app)).unwrap();
        let cells = &terminal.backend().buffer().content;
        cells
            .chunks(columns.max(1).into())
            .map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned() + "\n")
            .collect()
    }
}

fn each_scene(size: (u16, u16), mut look: impl FnMut(&str, &mut Session)) {
    let (shop, empty) = (Fixture::shop(), Fixture::empty());
    for (name, keys) in SCENES {
        let mut session = if name == "first_screen" { &empty } else { &shop }.open(size.0, size.1);
        if name == "processes" {
            session.is_machine = true;
            session.send(Event::StoreChanged { timeline: true, spans: false });
            session.press("j k");
        }
        look(name, session.press(keys));
    }
    let reviewed = Fixture::reviewed();
    REVIEW_SCENES.iter().for_each(|(name, keys)| look(name, reviewed.open(size.0, size.1).press(keys)));
}

#[test]
fn every_view_and_dialog_looks_as_recorded() {
    for (columns, rows) in [(80, 24), (120, 35), (200, 50)] {
        each_scene((columns, rows), |name, session| {
            assert!(!session.screen(columns, rows).contains(|c: char| c.is_control() && c != '\n'), "{name}");
            insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
                insta::assert_snapshot!(format!("{name}_{columns}x{rows}"), session.screen(columns, rows));
            });
        });
    }
}

#[test]
fn every_view_and_dialog_is_drawn_at_every_small_size() {
    each_scene((80, 24), |_, session| {
        for (columns, rows) in (0..=44)
            .step_by(2)
            .chain([1, 3, 5, 79, 100, 120, 160])
            .flat_map(|columns| (0..=14).map(move |rows| (columns, rows)))
        {
            assert_eq!(
                session.screen(columns, rows).lines().count(),
                usize::from(if columns == 0 { 0 } else { rows })
            );
        }
    });
}

#[test]
fn no_sequence_of_keys_clicks_and_sizes_panics() {
    [Fixture::shop(), Fixture::reviewed()].iter().for_each(use_at_random);
}

fn use_at_random(fixture: &Fixture) {
    let keys: Vec<String> =
        super::keys::ACTIONS.iter().flat_map(|entry| Keymap::default().keys(entry.action)).collect();
    let (mut session, mut state) = (fixture.open(80, 24), 1_u64);
    let mut next = |bound: u16| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as u16 % bound
    };
    for _ in 0..std::env::var("BELAY_ROUNDS").map_or(4000, |rounds| rounds.parse().unwrap()) {
        let kind = crossterm::event::MouseEventKind::Down(crossterm::event::MouseButton::Left);
        match next(12) {
            0 => session.send(Event::Mouse(crossterm::event::MouseEvent {
                kind,
                column: next(130),
                row: next(30),
                modifiers: crossterm::event::KeyModifiers::NONE,
            })),
            1 => _ = session.press("esc"),
            _ => _ = session.press(&keys[usize::from(next(keys.len() as u16))]),
        }
        let (columns, rows) = (1 + next(170), next(40));
        assert_eq!(session.screen(columns, rows).lines().count(), usize::from(rows));
    }
}

#[test]
fn rows_beyond_65535_are_reached_without_wrapping_round() {
    let fixture = Fixture::empty();
    let sandbox = fixture.track();
    fixture.write("long.log", &(1..=70_000).map(|number| format!("line {number}\n")).collect::<String>());
    belay_engine::checkpoint::checkpoint(&sandbox, None).unwrap();
    let mut session = fixture.open(100, 30);
    assert!(session.press("3 enter G").screen(100, 30).contains("70000 + line 70000"));
    assert!(session.press("/ 'line 65537' enter").screen(100, 30).contains("65537 + line 65537"));
}

#[test]
fn search_opens_the_fold_that_hides_a_match_and_the_diff_keys_reshape_the_view() {
    let fixture = Fixture::shop();
    let mut session = fixture.open(180, 48);
    let mut shows = |keys: &str, text: &str| session.press(keys).screen(180, 48).contains(text);
    assert!(shows("/ 'sed' enter esc 3 enter", "24 unchanged lines"));
    assert!(shows("}", "18 unchanged lines") && shows("{ {", "28 unchanged lines"));
    assert!(shows("s", " 1    − DEBUG = False") && shows("s", "1 − DEBUG = False"));
    assert!(shows("/ 'limit_15' enter", "LIMIT_15 = 15"));
}

#[test]
fn a_run_shows_all_that_it_changed_and_stays_folded_under_its_prompt() {
    let fixture = Fixture::empty();
    let sandbox = fixture.track();
    let hook = |name: &str, text: &str| {
        fixture.hook("s", name, json!({"prompt": text, "last_assistant_message": text, "tool_name": "Write", "tool_input": {"file_path": text}}))
    };
    let write = |name: &str| {
        hook("PreToolUse", name);
        fixture.write(name, "text\n");
        hook("PostToolUse", name);
    };
    hook("UserPromptSubmit", "add\nfiles");
    ["one", "two", "wrong"].into_iter().for_each(write);
    apply(&sandbox, &Request::new(Goal::UndoLast(None)), None).unwrap();
    hook("PreToolUse", "denied");
    write("three");
    hook("Stop", "There are three.");

    let mut session = fixture.open(140, 20);
    let open = session.press("g j").screen(140, 20);
    assert!(open.contains("shop-run-1 add files  → There are three.") && open.contains("Files 3"), "{open}");
    session.press("h").send(Event::StoreChanged { timeline: true, spans: false });
    let folded = session.screen(140, 20);
    assert!(folded.contains("▸   claude add files") && !folded.contains("Write t"), "{folded}");
    assert_eq!(session.press("l").screen(140, 20), open);
    assert!(session.press("r").screen(140, 20).contains("to shop-ckpt-0"));
}

#[test]
fn a_late_answer_never_replaces_a_newer_selection() {
    let fixture = Fixture::shop();
    for (start, slow, next) in [("", "j", "j"), ("G space g 3", "W", "W")] {
        let mut session = fixture.open(180, 48);
        session.press(start).late = Some(Vec::new());
        let late = session.press(slow).late.take().unwrap();
        let shown = session.press(next).screen(180, 48);
        assert!(!late.is_empty(), "{start} {slow} asked for nothing");
        late.into_iter().for_each(|event| session.send(event));
        assert_eq!(session.screen(180, 48), shown);
    }
}

#[test]
fn a_run_that_only_read_stays_on_the_way_to_head_when_another_is_rejected() {
    for order in [["read", "write"], ["write", "read"]] {
        let fixture = Fixture::empty();
        let sandbox = fixture.track();
        for prompt in order {
            fixture.hook("s", "UserPromptSubmit", json!({"prompt": prompt}));
            fixture.call(
                "s",
                if prompt == "read" { "ls" } else { "touch a" },
                &[("a", "")][..usize::from(prompt == "write")],
                "",
            );
            fixture.hook("s", "Stop", json!({}));
        }
        let rejected = belay_base::ids::RunNumber(if order[0] == "write" { 1 } else { 2 });
        apply(&sandbox, &Request::new(Goal::Reject(rejected)), None).unwrap();
        let screen = fixture.open(100, 40).screen(100, 40);
        let row = |text: &str| {
            screen.lines().find(|line| line.contains(text)).unwrap().chars().skip(2).collect::<String>()
        };
        assert!(row("claude read").starts_with('▾') && row("claude write").starts_with("│ ▾"), "{screen}");
        assert!(row("claude write").contains("rejected"), "{screen}");
    }
}

#[test]
fn the_stream_is_searched_and_scrolled_across_files_that_are_not_loaded() {
    let fixture = Fixture::empty();
    let sandbox = fixture.track();
    (0..300).for_each(|number| {
        fixture.write(&format!("d{}/f{number:03}", number / 100), &format!("first {number}\nlast {number}\n"))
    });
    belay_engine::checkpoint::checkpoint(&sandbox, None).unwrap();
    let mut session = fixture.open(100, 24);
    for (keys, expected) in [
        ("enter / 'last 250' enter", "▌ 2 + last 250"),
        ("esc / 'last 17' enter", "▌ 2 + last 17 "),
        ("N", "▌ 2 + last 179"),
        ("esc G", "▌ 2 + last 299"),
        ("k k k", "▌ 2 + last 298"),
        ("g n n", "▌ 1 + first 1 "),
        ("ctrl-p 'f123' enter", "▌ 1 + first 123"),
    ] {
        let screen = session.press(keys).screen(100, 24);
        assert!(screen.contains(expected), "{keys}\n{screen}");
    }
}
