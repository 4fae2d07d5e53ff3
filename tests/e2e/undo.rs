//! Taking back one command, and recording the commands of real shells.

use belay_tests::{Terminal, World};

use crate::inventory::{Times, inventory};
use crate::{assert_has, fields};

const GIT: &str = "git -c user.name=belay -c user.email=belay@example.com";

#[test]
fn in_a_folder_it_puts_back_what_the_command_touched_and_keeps_other_edits() {
    let world = World::new();
    world.sh("mkdir data kept; echo 1 > data/a; echo 1 > kept/b; echo 1 > notes");
    let start = inventory(&world.project(), Times::Without);
    world.track();
    world.run("exec app -- sh -c 'echo 2 > kept/b; mkdir made; touch made/c'");
    world.run("exec app -- rm -rf data");
    world.run("exec app -- ls");
    world.sh("echo mine > notes; echo mine > made/mine");
    let all = || world.sh("grep -r '' . | sort | xargs; find . -empty | sort | xargs");

    assert_eq!(world.try_run("undo app").code, 1);
    let preview = world.run("undo app --dry-run");
    assert!(
        preview.contains("Take back rm -rf data")
            && !preview.contains("notes")
            && !preview.contains("outside"),
        "{preview}"
    );
    assert_eq!(world.json("undo app -y")["command"], "rm -rf data");
    assert_eq!(all(), "./data/a:1 ./kept/b:2 ./made/mine:mine ./notes:mine\n./made/c\n");
    assert_has(&world.run("undo -y"), "took back `sh -c 'echo 2");
    assert_eq!(all(), "./data/a:1 ./kept/b:1 ./made/mine:mine ./notes:mine\n\n");
    assert_has(&world.try_run("undo app -y").stderr, "no command to take back");

    world.run("redo app -y");
    world.run("redo app -y");
    assert_eq!(all(), "./kept/b:2 ./made/mine:mine ./notes:mine\n./made/c\n");
    world.sh("echo 1 > notes; rm made/mine");
    assert_eq!(
        [&world.json("undo app -y")["to"], &world.json("undo app -y")["to"]],
        ["app-ckpt-1", "app-ckpt-0"]
    );
    assert_eq!(inventory(&world.project(), Times::Without), start);
}

#[test]
fn a_later_edit_of_a_touched_file_is_named_first_and_comes_back_with_redo() {
    let world = World::new();
    world.sh("echo old > a");
    world.track();
    world.run("exec app -- sh -c 'echo new > a; echo > ../elsewhere'");
    world.sh("echo mine >> a");
    let preview = world.run("undo app --dry-run");
    assert_has(&preview, "also undoes outside edits");
    assert_has(&preview, "cannot undo what 1 command did elsewhere");

    let terminal = Terminal::open(&world, &[], (160, 48));
    terminal
        .see(&["echo new"])
        .press("u")
        .see(&["also undoes outside edits"])
        .press("too hasty\r")
        .see(&["took back"]);
    assert_eq!(world.sh("cat a"), "old\n");
    terminal.press("U").see(&["app is back at"]);
    assert_eq!(world.sh("cat a"), "new\nmine\n");
    assert_has(&world.run("log app"), "too hasty");
}

#[test]
fn edits_by_sed_a_here_document_and_a_background_job_are_in_the_diff_and_go_back() {
    let world = World::new();
    world.sh("echo old | tee by-sed by-document by-job");
    world.track();
    let job = "(until [ -e ../go ]; do sleep 0.05; done; echo new > by-job; touch ../done) >/dev/null 2>&1 &";
    world.work("edit", &["sed -i s/old/new/ by-sed", "cat > by-document <<END\nnew\nEND", job], "Done.");
    world.sh("touch ../go; until [ -e ../done ]; do sleep 0.05; done");
    assert_eq!(fields(&world.json("diff app 0")["files"], &["path"]), ["by-document", "by-job", "by-sed"]);
    world.run("rewind -y");
    assert_eq!(world.sh("cat *"), "old\n".repeat(3));
}

#[test]
fn what_stays_done_is_named_also_without_a_preview() {
    let world = World::new();
    world.track();
    world.run("exec -- sh -c 'touch a ../first'");
    world.run("exec -- touch ../second");
    let said = world.try_run("undo -y").stderr;
    assert_has(&said, "`touch ../second` changed no file here");
    assert_has(&said, "not undone: what `sh -c 'touch a ../first'` did elsewhere");
    world.run("redo -y");
    let moved = world.json("rewind --to 0 -y");
    assert_eq!(fields(&moved["irreversible"], &["line"]), ["sh -c 'touch a ../first'", "touch ../second"]);
}

#[test]
fn commands_that_overlap_move_head_themselves_or_went_unsaved_are_taken_back_rightly() {
    let world = World::new();
    world.sh("touch a b notes");
    world.track();
    let undo = || world.json("undo app -y")["command"].as_str().unwrap().to_owned();
    world.run("exec app -- rm a");
    world.run("exec app -- rm b");
    // This one's own change is to bring `b` back.
    world.run("exec app -- sh -c '\"$0\" undo -y' \"$BELAY\"");
    assert_eq!([undo(), world.sh("ls | xargs")], ["rm a", "a b notes\n"]);

    world.run("exec app -- sh -c 'rm a; \"$BELAY\" exec app -- rm b'");
    assert_eq!([undo(), world.sh("ls | xargs")], ["rm b", "b notes\n"]);
    assert_has(&undo(), "rm a; ");
    world.run("exec app --no-checkpoint -- rm a");
    assert_has(&world.run("undo app --dry-run"), "also undoes outside edits");
    assert_eq!([undo(), world.sh("ls | xargs")], ["rm a", "a b notes\n"]);

    world.run("exec app -- rm notes");
    world.sh("mkdir notes; touch notes/mine");
    assert_has(&world.run("undo app --dry-run"), "also undoes outside edits");
}

#[test]
fn an_undo_that_is_killed_is_completed_and_keeps_what_was_edited_meanwhile() {
    let world = World::new();
    world.sh("mkdir many; (cd many; seq 12000 | split -l 1 -a 4); echo first > notes");
    world.track();
    world.run("exec app -- rm -r many");
    let mut undo = world.belay(["undo", "app", "-y"]).spawn().unwrap();
    while std::fs::read_dir(world.project()).unwrap().count() == 1 {
        assert!(belay_tests::is_alive(undo.id()), "the undo was over before it could be killed");
    }
    undo.kill().unwrap();
    undo.wait().unwrap();
    world.sh("echo meanwhile > notes");
    assert_has(&world.try_run("log app").stderr, "was interrupted, and is now complete");
    assert_eq!(world.sh("ls -A; ls many | wc -l; cat notes"), "many\nnotes\n12000\nmeanwhile\n");
    assert_has(&world.try_run("undo app -y").stderr, "no command to take back");
}

#[test]
fn undoing_a_commit_keeps_the_objects_that_later_work_needs() {
    let world = World::new();
    world.sh(&format!("git init -q; {GIT} commit -q --allow-empty -m first"));
    world.track();
    world.run(&format!("exec app -- {GIT} commit -q --allow-empty -m second"));
    world.sh("git branch mine");
    world.run("undo app -y");
    assert_eq!(
        world.sh("git fsck --no-dangling; git log --format=%s; git log --format=%s mine"),
        "first\nsecond\nfirst\n"
    );
}

#[test]
fn in_a_machine_it_rewinds_to_before_the_last_command_that_may_have_changed_something() {
    let world = World::with_image().unprivileged();
    world.run("sandbox create web");
    world.run("exec web -- sh -c 'echo 1 > /dev/shm/n'");
    world.run("exec web -- sh -c 'echo 2 > /dev/shm/n'");
    let read = || world.try_run("exec web -- cat /dev/shm/n").stdout;
    assert_eq!(read(), "2\n");
    world.run("undo web -y");
    assert_eq!(read(), "1\n");
    world.run("undo web -y");
    assert_eq!(read(), "");
    assert_eq!(world.try_run("undo web -y").code, 1);
    world.run("redo web -y");
    world.run("redo web -y");
    assert_eq!(read(), "2\n");
}

/// The profile has a prompt hook of its own, which shows the last exit code.
fn record(world: &World, shell: &str, profile: &str) {
    let file = if shell == "bash" { ".bashrc" } else { ".zshrc" };
    let init = format!("PATH=${{BELAY%/*}}:$PATH; eval \"$(belay shell-init {shell})\"");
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
    record(&World::new(), "bash", "HISTTIMEFORMAT='%s '; PROMPT_COMMAND='echo code $?'");
}

#[test]
fn what_is_typed_in_zsh_is_saved_first_logged_and_undone() {
    record(&World::new(), "zsh", "own() { echo code $? }; precmd_functions+=(own)");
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
