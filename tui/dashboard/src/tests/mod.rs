//! Sends scripted keys to a dashboard of a real folder, and checks the screen. Jobs run inline, and time is fixed.

mod fixture;
mod session;

use belay_undo::apply::apply;
use belay_undo::request::{Goal, Request};
use jiff::Timestamp;
use serde_json::json;

use self::fixture::Fixture;
use self::session::Session;
use crate::Keymap;
use crate::state::Event;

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
fn a_new_file_at_the_top_comes_into_view_unless_the_user_is_reading() {
    for (keys, comes_into_view) in [("g", true), ("g enter", false)] {
        let fixture = Fixture::empty();
        fixture.track();
        fixture.write("b", "written first\n");
        let mut session = fixture.open(140, 30);
        session.press(keys);
        fixture.write("a", "written later\n");
        session.send(Event::Returned(Ok(())));
        let screen = session.screen(140, 30);
        assert!(screen.contains("Files 2") && screen.contains("written first"), "{screen}");
        assert_eq!(screen.contains("written later"), comes_into_view, "{screen}");
    }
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
