//! `belay blame`.

use belay_tests::World;

use crate::{assert_has, assert_refused, fields, rounds};

#[test]
fn on_random_histories_it_agrees_with_git_over_one_commit_for_each_step() {
    for round in 0..rounds(3) {
        let world = World::new();
        world.write("edit", include_str!("scripts/random_edit.py"));
        world.write(".gitconfig", "[user]\nname = belay\nemail = belay@example.com\n");
        let git = "git --git-dir ../peer --work-tree .";
        let commit = format!("{git} add -A; {git} commit -q --allow-empty -m");
        world.sh(&format!("seq -f 'def f%g():' 30 > app.py; git init -q --bare ../peer; {commit} null"));
        world.track();
        world.sh(&format!(
            "for step in $(seq 25); do $BELAY exec -- python3 -S ../edit {round}0$step; {commit} $step; done"
        ));
        let by_git = world.sh(&format!("{git} blame --line-porcelain *.py | sed -n 's/^summary //p'"));
        assert_eq!(
            fields(&world.json("blame *.py"), &["step"]),
            Vec::from_iter(by_git.lines()),
            "round {round}"
        );
    }
}

#[test]
fn it_names_the_prompt_tells_outside_edits_and_sees_through_an_undo() {
    let world = World::new();
    world.sh("mkdir src; echo old > src/a; printf 'a\\0' > binary");
    world.track();
    let agent = world.conversation("one");
    agent.run("printf 'first\\nsecond\\n' >> src/a");
    agent.prompt("tidy up");
    agent.run("sed -i /first/d src/a");
    agent.run("printf 'third\\nfourth\\n' >> src/a");
    agent.stop();
    world.run("undo --step 2 -y");
    world.sh("echo mine >> src/a");
    let lines = |line: &str| fields(&world.json(line), &["line", "text", "step", "run", "actor"]);
    assert_eq!(
        lines("blame src/a"),
        [
            "1 old null null null",
            "2 first 1 app-run-1 claude",
            "3 second 1 app-run-1 claude",
            "4 third 3 app-run-2 claude",
            "5 fourth 3 app-run-2 claude",
            "6 mine null null human",
        ]
    );
    assert_eq!(lines("blame app src/a --at 0"), ["1 old null null null"]);
    assert_has(&world.sh("cd src; $BELAY blame a"), "#3 claude tidy up 4 │ third");
    assert_refused(&world, "blame binary", "binary is not text");
    assert_refused(&world, "blame src", "src is not a file");
    assert_refused(&world, "blame none", "does not exist");
}

#[test]
fn a_file_is_blamed_alike_however_it_was_saved() {
    for convert in ["cat", "sed 's/$/\\r/'", "sed '1s/^/\\xef\\xbb\\xbf/'", "iconv -t UTF-16"] {
        let world = World::new();
        world.write("save", format!("printf '%s\\n' \"$@\" | {convert} > a"));
        world.track();
        world.run("exec -- sh ../save é two");
        world.run("exec -- sh ../save zero é two");
        assert_eq!(
            fields(&world.json("blame a"), &["text", "step"]),
            ["zero 2", "é 1", "two 1"],
            "{convert}"
        );
    }
}
