//! Any step, part of one, conflicts, and rejecting a run.

use belay_tests::{Terminal, World};
use serde_json::{Value, json};

use super::{assert_conflict, contents, step_with, undo_step};
use crate::{assert_has, assert_refused, fields};

fn numbered_lines() -> World {
    let world = World::new();
    world.sh("seq 9 > a; echo 1 > b");
    world.track();
    world
}

fn lines(world: &World) -> String {
    world.sh("xargs < a").trim().to_owned()
}

#[test]
fn a_step_in_the_middle_goes_back_and_later_edits_of_its_files_stay() {
    let world = numbered_lines();
    let agent = world.conversation("one");
    agent.run("sed -i s/2/bad/ a; chmod +x a; rm b; echo 1 > made");
    agent.run("sed -i s/8/later/ a");
    world.sh("sed -i 1i0 a; echo 1 > mine");
    assert_has(&undo_step(&world, "bad", ""), "a: merged with later edits");
    assert_eq!(
        [lines(&world), world.sh("stat -c %a a; ls | xargs")],
        ["0 1 2 3 4 5 6 7 later 9", "644\na b mine\n"]
    );
    assert_eq!(fields(&world.json("step ls"), &["step", "undone"]), ["1 true", "2 false"]);
    assert_refused(&world, "undo --step 1 -y", "step 1 is undone already");
    assert_refused(&world, "undo --step 7 -y", "app has no step 7");

    world.sh("sed -i s/5/since/ a");
    world.run("redo -y");
    assert_eq!([lines(&world), world.sh("ls | xargs")], ["0 1 bad 3 4 since 6 7 later 9", "a made mine\n"]);
    assert_eq!(world.json("undo --step 2 --step 1 -y")["steps"], json!([1, 2]));
    assert_eq!(lines(&world), "0 1 2 3 4 since 6 7 8 9");
    agent.run("rm b");
    assert_eq!(step_with(&world, "rm b"), 3);
}

#[test]
fn a_merge_keeps_the_bytes_of_files_as_people_save_them() {
    let forms: [(&[u8], &[u8], &[u8]); 4] = [
        (b"", b"\r\n", b"\r\n"),
        (b"\xef\xbb\xbf", b"\n", b""),
        (b"caf\xe9 ", b"\n", b"\n\n"),
        (b"\t", b" \r\n", b""),
    ];
    for (start, newline, end) in forms {
        let text = |lines: [&str; 5]| [start, &lines.map(str::as_bytes).join(newline), end].concat();
        let world = World::new();
        world.write("project/a", text(["1", "2", "3", "4", "5"]));
        world.track();
        world.run("exec -- sed -i s/1/bad/ a");
        world.write("project/a", text(["bad", "2", "3", "4", "later"]));
        world.run("undo -y");
        assert_eq!(std::fs::read(world.path("project/a")).unwrap(), text(["1", "2", "3", "4", "later"]));
    }
}

#[test]
fn each_kind_of_later_change_is_a_conflict_that_changes_nothing() {
    for (step, later, why) in [
        ("sed -i s/2/bad/ a", "sed -i s/bad/worse/ a", "a: the same lines were edited since (step 2)"),
        ("sed -i s/2/bad/ a", "rm a", "a: it was deleted since"),
        ("rm a", "echo new > a", "a: it was created again since"),
        ("echo 1 > made", "echo 2 >> made", "made: it has changed since"),
        ("printf '1\\0' > a", "printf '1\\0\\n2' > a", "a: it has changed since, and is not text"),
        ("ln -sf b a", "ln -sf c a", "a: it has changed since"),
        ("chmod 600 a", "chmod 700 a", "a: its mode or owner has changed again"),
    ] {
        let world = numbered_lines();
        let agent = world.conversation("one");
        agent.run(&format!("{step}; echo first > b"));
        agent.run(later);
        assert_conflict(&world, "first", why);
        assert_has(&undo_step(&world, "first", "--overwrite"), "overwrote later work");
        assert_eq!(
            [lines(&world), world.sh("stat -c %a a; cat b; ls")],
            ["1 2 3 4 5 6 7 8 9", "644\n1\na\nb\n"]
        );
    }
}

#[test]
fn a_conflict_is_in_the_json_and_can_be_kept_or_overwritten_line_by_line() {
    let world = numbered_lines();
    let agent = world.conversation("one");
    agent.run("sed -i s/2/bad/ a; echo 2 > b");
    agent.run("sed -i 's/bad/worse/; s/8/later/' a");
    let outcome = world.try_run("undo --step 1 -y --json");
    let refusal: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(
        (outcome.code, &refusal["error"]["kind"], &refusal["complete"]),
        (1, &json!("conflict"), &json!(false))
    );
    assert_eq!(fields(&refusal["conflicts"], &["path", "steps"]), ["a [2]"]);
    assert_eq!(world.json("undo --step 1 --dry-run")["conflicts"], refusal["conflicts"]);

    assert_refused(&world, "undo --step 1 --keep typo -y", "typo is not among the paths");
    let kept = world.json("undo --step 1 --keep a -y");
    assert_eq!((&kept["complete"], fields(&kept["kept"], &["path"])), (&json!(true), vec!["a".to_owned()]));
    assert_eq!([lines(&world), world.read("project/b")], ["1 worse 3 4 5 6 7 later 9", "1\n"]);
    assert_eq!(world.json("step ls")[0]["kept"], json!([{"path": "a"}]));
    assert_has(&world.run("step ls"), "undone, except a");
    Terminal::open(&world, &[], (150, 36)).see(&["#1", "partly undone"]);
    world.run("undo --step 1 --overwrite -y");
    assert_eq!(lines(&world), "1 2 3 4 5 6 7 later 9");
    assert_eq!(world.json("step ls")[0]["kept"], json!([]));
}

#[test]
fn only_takes_back_a_path_or_the_hunk_at_a_line_of_the_live_file() {
    let world = numbered_lines();
    let agent = world.conversation("one");
    agent.run("sed -i 's/2/two/; s/8/eight/' a; echo 2 > b; mkdir d; echo 1 > d/c");
    world.sh("sed -i '1i-1\\n0' a");
    assert_refused(&world, "undo --only a:7 -y", "step 1 has no change at line 7 of a");
    assert_refused(&world, "undo --only nowhere -y", "step 1 has no change at nowhere");
    world.run("undo --only a:10 --only d -y");
    assert_eq!([lines(&world), world.sh("ls; cat b")], ["-1 0 1 two 3 4 5 6 7 8 9", "a\nb\n2\n"]);
    assert_eq!(fields(&world.json("step ls"), &["undone"]), ["false"]);
    world.run("undo -y");
    assert_eq!([lines(&world), world.read("project/b")], ["-1 0 1 2 3 4 5 6 7 8 9", "1\n"]);
}

#[test]
fn a_reject_means_the_last_run_and_a_redo_leaves_it_undecided() {
    let world = numbered_lines();
    world.work("first", &["sed -i s/2/first/ a"], "Done.");
    world.work("second", &["sed -i s/5/second/ a", "rm b"], "Done.");
    world.sh("sed -i s/8/mine/ a");
    let decisions = || fields(&world.json("run ls"), &["decision"]);
    let undecided = decisions();
    assert_has(&world.run("run reject --dry-run"), "Reject app-run-2");
    assert_eq!(decisions(), undecided);
    assert_eq!(world.json("run reject -y")["run"], "app-run-2");
    assert_eq!([lines(&world), world.read("project/b")], ["1 first 3 4 5 6 7 mine 9", "1\n"]);
    assert_ne!(decisions(), undecided);
    world.run("redo -y");
    assert_eq!((lines(&world), decisions()), ("1 first 3 4 second 6 7 mine 9".to_owned(), undecided));
    world.run("run reject app-run-1 -y");
    assert_eq!(lines(&world), "1 2 3 4 second 6 7 mine 9");
}

#[test]
fn an_answer_that_comes_late_takes_back_only_what_the_question_named() {
    let world = World::new();
    world.sh("echo 0 > a");
    world.track();
    let agent = world.conversation("one");
    let slow = agent.begin("sh -c 'echo 1 > $0' a").perform();
    let mut terminal = Terminal::run(&mut world.belay(["undo"]), (120, 30), true);
    terminal.see(&["y/N"]);
    world.sh("echo 1 > also");
    slow.end();
    agent.write("b", "2\n");
    world.sh("echo mine > mine");
    terminal.press("y\r").see(&["the plan is another now"]).see(&["removes  also"]);
    assert_eq!(contents(&world), "a:1 also:1 b:2 mine:mine");
    terminal.press("y\r");
    assert_eq!(terminal.finish(), Some(0));
    assert_eq!(contents(&world), "a:0 b:2 mine:mine");
}

#[test]
fn in_the_dashboard_a_conflict_is_shown_and_its_path_can_be_kept() {
    let world = numbered_lines();
    world.conversation("one").run("sed -i s/2/bad/ a; echo 2 > b");
    world.sh("sed -i s/bad/mine/ a");
    let terminal = Terminal::open(&world, &[], (140, 40));
    terminal.see(&["sed -i"]).press("u").see(&["conflict in a: the same lines"]);
    terminal.press("\t").see(&["keeps a"]).press("\r").see(&["took back"]);
    assert_eq!([lines(&world), world.read("project/b")], ["1 mine 3 4 5 6 7 8 9", "1\n"]);
}
