//! The dashboard's terminal pane, on a folder. `agent_run` has it on a machine.

use belay_tests::{Terminal, World};

use crate::fields;

const LEAVE: &str = "\x11";
/// Shows its size and each key, on the other screen and with the modes of an editor.
const FULL_SCREEN: &str = r#"
import curses
def main(screen):
    print("\x1b[?2004h", end="", flush=True)
    screen.border()
    keys = []
    while keys[-1:] != ["q"]:
        screen.addstr(1, 1, "size %d by %d, keys %s" % (*screen.getmaxyx()[::-1], " ".join(keys)))
        keys.append(curses.keyname(screen.getch()).decode())
curses.wrapper(main)
"#;

fn open(world: &World, size: (u16, u16)) -> Terminal {
    let terminal = Terminal::open(world, &[], size);
    terminal.see(&["Timeline"]).press("t").see(&["f5 undo"]);
    terminal
}

fn world(shell: &str) -> World {
    let mut world = World::new();
    world.set("SHELL", shell);
    [".bashrc", ".zshrc"].into_iter().for_each(|file| world.write(file, "PS1='ready> '"));
    world.sh("mkdir data; echo kept > data/a");
    world.track();
    world
}

#[test]
fn a_shell_in_the_pane_is_recorded_undone_with_one_key_and_outlives_the_dashboard() {
    for shell in ["/bin/bash", "/bin/zsh"] {
        let world = world(shell);
        let mut terminal = open(&world, (140, 30));
        terminal.see(&["ready>"]).press("kept=$((6 * 7)); rm -rf data\r").see(&["@ #1 you kept=", "−1"]);
        terminal.press("\x1b[15;2~").see(&["undoes 1 step"]).press("\r").see(&["took back"]);
        assert_eq!(world.read("project/data/a"), "kept\n");
        terminal.press(LEAVE).see(&["Files"]).press("q");
        assert_eq!(terminal.finish(), Some(0));

        // Nor does a later belay that waits to upgrade the store end it.
        world.sh("flock ../store/locks/upgrade sleep 2.5");
        let terminal = open(&world, (80, 24));
        terminal.see(&["rm -rf data"]).press("echo still $kept\r").see(&["still 42"]);
        terminal.press("exit 5\r").see(&["it has ended with code 5"]).press("\r").see(&["Files"]);
        assert!(
            fields(&world.json("log"), &["actor", "command"]).contains(&"human echo still $kept".to_owned())
        );
    }
}

#[test]
fn colour_scrollback_full_screen_programs_keys_paste_and_resizing_work() {
    let world = world("/bin/bash");
    world.write("full.py", FULL_SCREEN);
    world.configure("theme = 'light'");
    let terminal = open(&world, (100, 24));
    terminal
        .see(&["ready>"])
        .press("printf '\\e]11;?\\a'; read -rsd '\\' answer; echo \"${answer:5:18}\"\r")
        .see(&["rgb:fbfb/fafa/f7f7"]);
    terminal
        .see(&["ready>"])
        .press("seq -f 'row %g.' 100; printf '\\e]52;c;eA==\\a\\e[1;38;5;208m%s\\e[m 日本|\\n' OR{,}ANGE\r");
    let (column, row) = terminal.locate(&["ORANGE 日"]);
    let cell = terminal.screen().cell(row as u16, column as u16).unwrap().clone();
    assert!(cell.bold() && cell.fgcolor() == vt100::Color::Idx(208));
    assert!(!String::from_utf8_lossy(&terminal.output()).contains("\x1b]52"));
    terminal.see_no("row 75.").press("\x1b[5;3~").see(&["row 75."]).see(&["10 rows back"]);
    terminal.press("\x1b[<64;9;9M").see(&["13 rows back"]);

    terminal.press("python3 ../full.py\r").see(&["size 98 by 20"]).see(&["┌───"]);
    terminal.press("\x1b[A\x1bOQ\x01\x1b[Z").see(&["keys KEY_UP KEY_F(2) ^A KEY_BTAB"]);
    terminal.press("\x1b[200~a\nb\x1b[201~").see(&["^[ [ 2 0 0 ~ a ^J b ^[ [ 2 0 1 ~"]);
    terminal.resize((108, 30));
    terminal.see(&["size 106 by 26"]).press("q").see(&["row 100."]);
    terminal.press("sleep 600\r").see(&["sleep 600"]).settle(std::time::Duration::from_millis(500));
    terminal.press("\x03exit\r").see(&["it has ended"]);
}

#[test]
fn a_program_that_cannot_start_is_named_in_the_pane() {
    let world = world("/bin/bash");
    let terminal =
        Terminal::open(&world, &["agent", "run", "--folder", ".", "--", "no-such-agent"], (120, 24));
    terminal.see(&["cannot start no-such-agent"]).press("\r").see(&["Files"]);
}

#[test]
fn a_read_only_dashboard_has_no_terminal() {
    let world = world("/bin/bash");
    Terminal::open(&world, &["--readonly"], (100, 24))
        .see(&["Timeline"])
        .press("t")
        .see(&["nothing can be changed"]);
}
