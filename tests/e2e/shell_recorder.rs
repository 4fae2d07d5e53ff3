//! Recording the commands of real shells.

use belay_tests::{Terminal, World, eventually};

use crate::{assert_has, fields};

/// The profile has a prompt hook of its own, which shows the last exit code. The recorder passes through `filter`.
fn record(world: &World, shell: &str, profile: &str, filter: &str) {
    let file = if shell == "bash" { ".bashrc" } else { ".zshrc" };
    let init = format!("PATH=${{BELAY%/*}}:$PATH; eval \"$(belay shell-init {shell} | {filter})\"");
    std::fs::write(world.path(file), format!("{profile}\n{init}\n{init}\n")).unwrap();
    world.sh("mkdir data; echo kept > data/a");
    world.track();

    let mut command = world.command(shell);
    let mut terminal =
        Terminal::run(command.arg("-i").current_dir(world.path("")).env("TERM", "xterm"), (120, 50), true);
    let run = |line: &str, seen: &str| _ = terminal.press(&format!("{line}\r")).see(&[seen]);
    run("cd project; echo in $((1))", "in 1");
    run("(rm -rf data); sh -c 'exit 7'", "code 7");
    run("", "code 7");
    run("echo it was $?", "it was 7");
    run("belay log --last 1 >/dev/null", "log --last");
    run("belay undo -y", "took back `(rm -rf data)");
    run("cat data/a", "kept");
    terminal.press("cd ..\rexit\r");
    assert_eq!(terminal.finish(), Some(0));

    let entries = fields(&world.json("log app"), &["kind", "actor", "exit_code", "command"]);
    assert_eq!(
        entries.iter().filter_map(|entry| entry.strip_prefix("command ")).collect::<Vec<_>>(),
        [
            "human 7 (rm -rf data); sh -c 'exit 7'",
            "human 0 echo it was $?",
            "human 0 cat data/a",
            "human 0 cd .."
        ]
    );
}

#[test]
fn what_is_typed_in_bash_is_saved_first_logged_and_undone() {
    record(&World::new(), "bash", "HISTTIMEFORMAT='%s '; PROMPT_COMMAND='echo code $?'", "cat");
}

#[test]
fn a_line_that_ends_the_shell_ends_its_step_and_the_profiles_own_trap_still_runs() {
    for (shell, file) in [("bash", "~/.bashrc"), ("zsh", "~/.zshrc")] {
        let world = World::new();
        world.sh(&format!(
            r#"touch a; echo 'trap "echo left with \$?" EXIT; eval "$("$BELAY" shell-init {shell})"' > {file}"#
        ));
        world.track();
        let mut terminal = Terminal::run(world.command(shell).arg("-i"), (120, 24), true);
        terminal.press("rm a; exit 7\r").see(&["left with 7"]);
        assert_eq!(terminal.finish(), Some(7));
        assert_eq!(fields(&world.json("step ls"), &["state", "exit_code", "after"]), ["ended 7 1"]);
    }
}

/// Starts `shell` with the recorder, in the directory above the project.
fn recording(world: &World, shell: &str) -> Terminal {
    world.sh(&format!(r#"echo 'eval "$("$BELAY" shell-init {shell})"; PS1="ready> "' > ~/.{shell}rc"#));
    let terminal = Terminal::run(world.command(shell).arg("-i").current_dir(world.path("")), (120, 24), true);
    terminal.see(&["ready>"]);
    terminal
}

#[test]
fn a_line_from_outside_is_saved_in_each_folder_that_it_acts_on() {
    let world = World::new();
    world.track();
    world.sh(
        "mkdir data ../other; $BELAY sandbox create other --folder ../other; echo 1 | tee data/a ../other/b",
    );
    let terminal = recording(&world, "bash");
    terminal.press("touch stray\rcd project && rm -rf data ../other/*\recho $((6 * 7))\r").see(&["42"]);
    world.sh("$BELAY undo app -y; $BELAY undo other -y");
    assert_eq!(world.sh("cat data/a ../other/b"), "1\n1\n");
    assert_eq!(fields(&world.json("step ls other"), &["exit_code"]), ["0"]);
}

#[test]
fn a_step_ends_with_its_shell_and_later_edits_are_not_its_own() {
    let lines = ["exec sh -c 'touch made'", "sh -c 'touch made'; kill -9 $$", "sh -c 'touch made'; exec $0"];
    for (shell, line) in ["bash", "zsh"].into_iter().flat_map(|shell| lines.map(|line| (shell, line))) {
        let world = World::new();
        world.track();
        let terminal = recording(&world, shell);
        terminal.press(&format!("cd project; {line}\r"));
        eventually(
            || format!("the end of `{line}` in {shell}"),
            || (world.json("step ls app")[0]["after"] == 1).then_some(()),
        );
        world.sh("touch later; $BELAY undo -y");
        assert_eq!(world.sh("ls"), "later\n");
    }
}

#[test]
fn a_closed_terminal_is_not_recorded_as_a_success() {
    for shell in ["bash", "zsh"] {
        let world = World::new();
        world.track();
        let terminal = recording(&world, shell);
        terminal.press("cd project; sh -c 'touch made; echo $((6 * 7)); sleep 100'\r").see(&["42"]);
        drop(terminal);
        let step = eventually(
            || format!("the end of the step in {shell}"),
            || Some(world.json("step ls app")[0].take()).filter(|step| !step["after"].is_null()),
        );
        assert!(step["exit_code"] == 129 || step["state"] == "unknown", "{step}");
    }
}

/// This bash does as 3.2 does, which macOS has. `BELAY_TEST_PATH` can lead to the real one.
#[test]
fn an_old_bash_records_through_the_debug_trap_and_keeps_the_one_that_it_had() {
    let world = World::new();
    let profile = "PS1='$(echo prompt) '; PROMPT_COMMAND='echo code $?'; trap 'echo \"$BASH_COMMAND\" >> ~/trapped' DEBUG";
    record(&world, "bash", profile, r"sed 's/BASH_VERSINFO\[0]/3/'");
    assert_has(&world.read("trapped"), "cat data/a");
}

#[test]
fn what_is_typed_in_zsh_is_saved_first_logged_and_undone() {
    record(&World::new(), "zsh", "own() { echo code $? }; precmd_functions+=(own)", "cat");
}

#[test]
fn lines_that_bash_keeps_out_of_its_history_or_gets_in_one_paste_are_saved_each() {
    let world = World::new();
    world.sh(
        "echo 'set -eu; HISTCONTROL=ignoreboth; eval \"$(\"$BELAY\" shell-init bash)\"' > ~/.bashrc; touch a",
    );
    world.sh("\"$BELAY\" __record 1 </dev/null; test ! -e ../store");
    world.track();
    let mut terminal = Terminal::run(world.command("bash").arg("-i").env("TERM", "xterm"), (120, 24), true);
    terminal.press("false && true\recho $((6 * 7))\r").see(&["42"]);
    terminal.press("\x1b[200~ls\n rm a\ntrue\x1b[201~\rexit\r");
    assert_eq!(terminal.finish(), Some(0));
    assert_eq!(
        world.json("undo app -y")["command"],
        "ls  # or a line that the shell keeps out of its history"
    );
    assert_eq!(world.sh("ls"), "a\n");
}

#[test]
fn a_line_that_cannot_be_saved_runs_with_a_warning_and_is_logged_as_unsaved() {
    let world = World::new();
    world.track();
    world.sh(
        "echo 'eval \"$(\"$BELAY\" shell-init bash)\"' > ~/.bashrc; head -c 3000000 /dev/urandom > large",
    );
    world.configure("[store]\nmax_size = \"1M\"");
    let terminal = Terminal::run(world.command("bash").arg("-i"), (200, 24), true);
    terminal.press("echo $((6 * 7))\r").see(&["this command runs unsaved"]).see(&["42"]);
    assert_has(&world.run("log app"), "$ echo $((6 * 7))  unsaved");
}
