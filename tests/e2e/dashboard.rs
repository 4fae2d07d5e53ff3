//! The dashboard at work, on a real pty.

use belay_tests::{Terminal, World};

use crate::fields;
use crate::machine::{BUILD_DEB, machine};

pub(crate) const WIDE: (u16, u16) = (180, 48);

#[test]
fn keys_alone_checkpoint_compare_and_rewind_a_machine() {
    let world = machine();
    world.inside(
        "web",
        &format!(
            "{BUILD_DEB}; printf 'host = db\\nretries = 3\\n' > /etc/app.conf; redis-server --daemonize yes"
        ),
    );
    let mut terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["0 created"]).press("Cgood\r").see(&["checkpoint web-ckpt-1 (good) saved"]);

    world.run("exec web -- sh -c 'sed -i s/3/30/ /etc/app.conf; dpkg -i /tmp/greeting.deb; pkill -9 redis'");
    terminal.see(&["sh -c", "1pkg"]).press("k").see(&["− retries = 3 ", "│", "+ retries = 30"]);
    terminal.press("]").see(&["+ added", "greeting", "1.2-3"]);
    terminal.press("]").see(&["− exited", ":6379", "redis-server"]);
    terminal.press("]").see(&["exec sh", "▆"]).see(&["freeze"]);

    terminal
        .press("/good\r")
        .press("r")
        .see(&["to web-ckpt-1 (good"])
        .see(&["undoes 1 step: 1 file, 1 package, 1 process"]);
    terminal
        .press("too eager\r")
        .see(&["web is back at web-ckpt-1"])
        .see(&["rewound: too eager"])
        .see(&["├─╯"]);
    assert_eq!(world.inside("web", "grep retries /etc/app.conf; redis-cli ping"), "retries = 3\nPONG");
    terminal.press("U").see(&["web is back at web-ckpt-4"]).press("q");
    assert_eq!(terminal.finish(), Some(0));
    assert_eq!(world.inside("web", "cat /opt/greeting"), "hello");
}

#[test]
fn a_new_user_tracks_a_folder_from_the_first_screen() {
    let world = World::new();
    let terminal = Terminal::open(&world, &[], (80, 24));
    terminal
        .see(&["Track this folder"])
        .see(&["Create a machine"])
        .see(&["Run the demo"])
        .press("\r")
        .see(&["name › project"])
        .press("\r");
    terminal.see(&["project is ready"]);
    world.sh("echo hello > new");
    let is_saved = || (world.try_run("cat project new --at @").stdout == "hello\n").then_some(());
    belay_tests::eventually(|| "a checkpoint by the watcher".to_owned(), is_saved);
    terminal.see(&["0 created"]).see(&["watched"]);
}

#[test]
fn work_that_arrives_before_the_confirmation_is_shown_first_and_does_not_shift_the_target() {
    let world = World::new();
    world.sh("echo wanted > a");
    world.track();
    let terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["0 created"]).press("r").see(&["no files differ"]);
    world.sh("echo later > a");
    world.run("checkpoint app --label late");
    terminal.see(&["1 late"]).press("\r").see(&["the sandbox has moved on"]).see(&["reverts  a"]);
    assert_eq!(world.sh("cat a"), "later\n");
    terminal.press("\r").see(&["app is back at app-ckpt-0"]);
    assert_eq!(world.sh("cat a"), "wanted\n");
}

#[test]
fn rewinding_at_once_stops_for_outside_edits() {
    let world = World::new();
    world.track();
    world.run("exec app -- touch made");
    let terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["touch made"]).press("R").see(&["app is back at app-ckpt-0"]);
    world.sh("test ! -e made; touch mine");
    terminal.press("R").see(&["also undoes outside edits"]).press("\x1b").see_no("Rewind app");
    assert_eq!(world.sh("ls"), "mine\n");
}

#[test]
fn readonly_refuses_every_change() {
    let world = World::new();
    world.track();
    world.sh("touch mine");
    let terminal = Terminal::open(&world, &["--readonly"], WIDE);
    terminal.see(&["read-only"]).see(&["0 created"]);
    for key in ["c", "C", "r", "R", "u", "U", "f", "a", "L", "S"] {
        terminal.press(key).see(&["nothing can be changed"]).press("@").see_no("nothing can be changed");
    }
    assert!(!terminal.press(":").see(&["Actions"]).text().contains("Take a checkpoint"));
    assert_eq!(fields(&world.json("checkpoint ls app"), &["id"]), ["app-ckpt-0"]);
}

#[test]
fn mouse_palette_own_keys_and_copy_work() {
    let world = World::new();
    world.configure("[keys]\ncheckpoint = \"F2\"");
    world.track();
    world.run("exec app -- sh -c 'echo first > a; echo second > b'");
    let terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["f2 checkpoint"]).see(&["+ first"]).click(terminal.locate(&["A b"])).see(&["+ second"]);
    terminal
        .click(terminal.locate(&["Trace"]))
        .see(&["exec sh", "▆"])
        .click(terminal.locate(&["0 created"]))
        .press("y")
        .see(&["copied app-ckpt-0"]);
    assert!(String::from_utf8_lossy(&terminal.output()).contains("\x1b]52;c;YXBwLWNrcHQtMA==\x07"));
    terminal.press("\x1bOQ").see(&["checkpoint app-ckpt-2 saved"]);
    terminal
        .press(":redo\r")
        .see(&["app has no rewind to take back"])
        .press("\r")
        .see_no("That did not work")
        .see(&["Timeline"]);
}

#[test]
fn a_huge_file_gives_a_summary_and_a_slow_diff_does_not_hold_up_the_next() {
    let world = World::new();
    world.sh("seq 600000 | shuf > b-slow; echo old > c-small");
    world.track();
    world.run("exec app -- sh -c 'seq 3000 > a-huge; truncate -s 700M a-huge; seq 600000 | shuf > b-slow; echo new > c-small'");
    let terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["M b-slow"]).press("3g").see(&["too large: 700.0 MiB"]);
    terminal.press("j").see(&["▌M b-slow"]).press("j").see(&["− old", "+ new"]);
}
