//! What only a real terminal shows: modes, signals, colours and cells.

use std::time::Duration;

use belay_tests::{Terminal, World, eventually};
use rustix::process::Signal;

use crate::dashboard::WIDE;

fn with_edit(before: &str, after: &str) -> World {
    let world = World::new();
    std::fs::write(world.project().join("a.py"), before).unwrap();
    world.track();
    std::fs::write(world.project().join("a.py"), after).unwrap();
    world.run("checkpoint app --label edited");
    world
}

fn cell(terminal: &Terminal, parts: &[&str]) -> vt100::Cell {
    let (column, row) = terminal.locate(parts);
    terminal.screen().cell(row as u16, column as u16).unwrap().clone()
}

#[test]
fn the_terminal_is_restored_after_quit_and_signals() {
    let world = with_edit("a\n", "b\n");
    for signal in [None, Some(Signal::TERM), Some(Signal::HUP), Some(Signal::INT)] {
        let mut terminal = Terminal::open(&world, &[], WIDE);
        assert!(!terminal.see(&["Timeline"]).is_restored());
        match signal {
            Some(signal) => terminal.signal(signal),
            None => _ = terminal.press("?").see(&["Keys"]).press("\x1b").see_no("Keys").press("q"),
        }
        assert_eq!(terminal.finish(), Some(0));
        assert!(terminal.is_restored(), "{signal:?}");
    }
}

#[test]
fn ctrl_z_hands_the_terminal_back_until_it_is_resumed() {
    let world = with_edit("a\n", "b\n");
    let terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["Timeline"]).press("\x1a");
    let is_stopped =
        || std::fs::read_to_string(format!("/proc/{}/stat", terminal.pid())).unwrap().contains(") T ");
    eventually(
        || "the dashboard to stop".to_owned(),
        || (is_stopped() && terminal.is_restored()).then_some(()),
    );
    terminal.signal(Signal::CONT);
    terminal.see(&["Timeline"]).press("?").see(&["Save and go back"]);
}

#[test]
fn the_dashboard_ends_when_its_terminal_closes_without_a_signal() {
    let world = with_edit("a\n", "b\n");
    let mut terminal = Terminal::run(&mut world.belay([""; 0]), WIDE, false);
    terminal.see(&["Timeline"]);
    terminal.close();
    assert_eq!(terminal.finish(), Some(0));
}

#[test]
fn wide_characters_and_tabs_keep_the_divider_in_its_column_and_leave_no_stale_cells() {
    let lines = [
        "日本語のテキスト".repeat(9),
        "❤\u{fe0f} 👩\u{200d}💻 👍🏽 🇯🇵 e\u{301}".to_owned(),
        "\ta\tb".to_owned(),
        format!("x{}", "😀".repeat(60)),
    ];
    let world = with_edit(&(lines.join(" old\n") + "\n"), &(lines.join(" new\n") + "\n"));
    let terminal = Terminal::open(&world, &[], WIDE);
    let (left, first) = terminal.locate(&["− 日本語"]);
    for keys in ["", "w", "w3\rl"] {
        let screen = terminal.press(keys).settle(Duration::from_millis(200)).screen();
        let dividers = |row: usize| {
            (left as u16..WIDE.0)
                .filter(|&column| screen.cell(row as u16, column).unwrap().contents() == "│")
                .collect::<Vec<_>>()
        };
        assert_eq!(dividers(first).len(), 2, "the one between the halves, and the pane's border");
        (first..first + 4).for_each(|row| assert_eq!(dividers(row), dividers(first), "{}", terminal.text()));
    }
    let text = terminal.press("]").see(&["No package changed"]).settle(Duration::from_millis(100)).text();
    assert!(text.chars().all(|c| c < '\u{2700}'), "{text}");
}

#[test]
fn escape_sequences_from_a_sandbox_are_shown_and_never_obeyed() {
    let world = World::new();
    world.track();
    world.sh(r#"name=$'\e]0;owned\a'; printf '#!/bin/sh\n# \e[2J\e]0;owned\a\n' > "$name"; chmod +x "$name"
                "$BELAY" checkpoint --label "$name"; "$BELAY" exec -- "./$name""#);
    let trace = world.json("trace ls app")[2]["trace_id"].as_str().unwrap().to_owned();
    let is_obeyed =
        |terminal: &Terminal| String::from_utf8_lossy(&terminal.output()).contains("\x1b]0;owned");
    let terminal = Terminal::open(&world, &[], WIDE);
    terminal
        .see(&["1 ␛]0;owned␇"])
        .see(&["A ␛]0;owned␇"])
        .see(&["# ␛[2J␛]0;owned␇"])
        .press("kx")
        .see(&["exec ␛]0;owned␇"]);
    assert!(!is_obeyed(&terminal));

    let lines: [&[&str]; 7] = [
        &["diff", "app", "0"],
        &["diff", "app", "0", "--patch"],
        &["diff", "app", "0", "--side-by-side"],
        &["ls"],
        &["checkpoint", "ls"],
        &["cat", "app", "\x1b]0;owned\x07"],
        &["trace", "show", &trace],
    ];
    for line in lines {
        let mut terminal = Terminal::open(&world, line, WIDE);
        assert_eq!(terminal.finish(), Some(0));
        assert!(terminal.text().contains("␛]0;owned␇") && !is_obeyed(&terminal), "{line:?}");
    }
}

#[test]
fn the_last_word_of_a_huge_line_is_reached_and_emphasised() {
    let start = "word ".repeat(400_000);
    let world = with_edit(&format!("{start}before\n"), &format!("{start}finally\n"));
    let terminal = Terminal::open(&world, &[], WIDE);
    assert!(cell(&terminal, &["finally"]).inverse() && !cell(&terminal, &["word finally"]).inverse());
    terminal.press("3\rwg").see_no("finally").press("G").see(&["finally"]);
}

#[test]
fn the_selection_shows_without_colour_and_on_a_light_background() {
    let world = with_edit("a = 1\n", "a = 2\n");
    let plain = Terminal::run(world.belay([""; 0]).env("NO_COLOR", "1"), WIDE, true);
    assert!(cell(&plain, &["edited", "▌"]).inverse() && !cell(&plain, &["created"]).inverse());
    let screen = plain.see(&["+ a = 2"]).screen();
    let mut cells = (0..WIDE.1)
        .flat_map(|row| (0..WIDE.0).map(move |column| (row, column)))
        .map(|(row, column)| screen.cell(row, column).unwrap());
    assert!(cells.all(|cell| [cell.fgcolor(), cell.bgcolor()] == [vt100::Color::Default; 2]));

    // The terminal's answer holds the letters r, b and c. None may be taken for a key.
    let light = Terminal::open(&world, &[], WIDE);
    light.see(&["+ a = 2"]).press("\x1b]11;rgb:fcfc/fcfc/fcfc\x1b\\");
    let tint = || {
        if let vt100::Color::Rgb(red, green, blue) = cell(&light, &["1 edited", "▌"]).bgcolor() {
            Some([red, green, blue])
        } else {
            None
        }
    };
    assert!(eventually(|| light.text(), tint).iter().all(|&channel| channel > 200));
    assert!(!light.text().contains("Rewind"));
    assert_eq!(world.json("sandbox show app")["checkpoints"], 2);
}

#[test]
fn a_terminal_gets_no_colour_that_it_lacks() {
    let world = with_edit("a = 1\n", "a = 2\n");
    world.configure("theme = \"dark\"");
    for (name, highest) in [("xterm", 15), ("xterm-256color", 255)] {
        let terminal = Terminal::run(world.belay([""; 0]).env("TERM", name), WIDE, true);
        let screen = terminal.see(&["+ a = 2"]).see(&["q quit"]).settle(Duration::from_millis(100)).screen();
        for cell in (0..WIDE.1)
            .flat_map(|row| (0..WIDE.0).map(move |column| (row, column)))
            .map(|(row, column)| screen.cell(row, column).unwrap())
        {
            assert!(
                [cell.fgcolor(), cell.bgcolor()]
                    .iter()
                    .all(|colour| matches!(colour, vt100::Color::Idx(index) if *index <= highest)),
                "{cell:?}"
            );
            assert_ne!(cell.fgcolor(), cell.bgcolor());
        }
    }
}
