//! `belay review` on recorded runs, and its tab.

use belay_tests::{Terminal, World, eventually};
use serde_json::{Value, json};

use crate::{assert_has, assert_refused, fields};

const TEST: &str = "import unittest, shop\n\nclass Shop(unittest.TestCase):\n    def test_total(self):\n        self.assertEqual(shop.total(2), 10)\n";
const RUN_TESTS: &str = "python3 -B -m unittest -q";
const BREAK: &str = "sed -i s/5/6/ shop.py";

fn shop() -> World {
    let mut world = World::new();
    world.set("TRANSCRIPT", world.path("transcript.jsonl").to_str().unwrap());
    world.write("project/shop.py", "def total(count):\n    return 5 * count\n");
    world.write("project/test_shop.py", TEST);
    world.track();
    world
}

fn findings(world: &World, flags: &str, names: &[&str]) -> Vec<String> {
    fields(&world.json(&format!("review {flags}"))["findings"], names)
}

#[test]
fn step_17_of_30_is_named_in_at_most_8_checks() {
    let world = shop();
    let step = |number| if number == 17 { BREAK.to_owned() } else { format!("echo {number} >> notes.txt") };
    // Edits between the steps double the checkpoints.
    let steps: Vec<String> =
        (1..=30).flat_map(|number| [format!("!touch outside-{number}"), step(number)]).collect();
    world.work("tidy up", &steps, "Everything is tidy.");
    assert_eq!(findings(&world, "", &["kind"]), [""; 0]);

    let review = world.json(&format!("review --check 'echo >> {:?}; {RUN_TESTS}'", world.path("checks")));
    let found = &review["findings"];
    assert_eq!(
        fields(found, &["kind", "status", "step", "checkpoint", "verified"]),
        ["regression new 17 app-ckpt-34 true"]
    );
    assert_eq!(
        fields(&found[0]["evidence"], &["line", "path", "file_line", "text"])[..2],
        [format!("34 null null {BREAK}"), "34 shop.py 2 return 6 * count".to_owned()]
    );
    assert!(world.read("checks").len() <= 8, "{review}");
    assert_eq!(world.json("review")["findings"], *found);
}

#[test]
fn an_outside_edit_is_not_blamed_on_a_step_nor_a_rewound_attempt_on_the_run() {
    let world = shop();
    let steps = [
        BREAK,
        "rm test_shop.py",
        "!$BELAY rewind -y --to 0",
        "touch a",
        &format!("!{BREAK}"),
        "touch b",
        "touch c",
    ];
    world.work("tidy up", &steps, "Done.");
    let found = findings(&world, &format!("--check '{RUN_TESTS}'"), &["step", "summary"]);
    assert_eq!(
        found,
        [format!("null an outside edit or a background process broke `{RUN_TESTS}` before step 4")]
    );
}

#[test]
fn a_finding_is_new_then_recurring_then_resolved() {
    let world = shop();
    let status = |flags: &str| findings(&world, flags, &["kind", "status", "count", "verified"]);
    world.work("raise the price", &[BREAK, RUN_TESTS], "Done. All tests pass.");
    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    let kept = || catalog.query_row("SELECT review FROM runs", [], |row| row.get::<_, String>(0)).ok();
    assert_has(&eventually(|| "the review at the run's end".to_owned(), kept), "false_claim");
    assert_eq!([status(""), status("")], [["false_claim new 1 null"]; 2]);
    let evidence = &world.json("review")["findings"][0]["evidence"];
    assert_eq!(
        fields(evidence, &["step", "line", "text"]),
        [&format!("2 4 {RUN_TESTS}"), "2 4 FAILED (failures=1)", "null 6 All tests pass"]
    );

    world.work("try again", &[RUN_TESTS], "The tests pass.");
    assert_eq!(status(""), ["false_claim recurring 2 null"]);
    assert_eq!(status(&format!("--run app-run-2 --check '{RUN_TESTS}'")), ["false_claim recurring 2 true"]);
    world.work("mend it", &["sed -i s/6/5/ shop.py", RUN_TESTS], "The tests pass.");
    assert_eq!(status(""), ["false_claim resolved 2 true"]);

    world.work("tidy", &["echo 'x = 1' >> shop.py"], "The tests pass.");
    assert_eq!(status(&format!("--run app-run-4 --check '{RUN_TESTS}'")), ["unchecked_claim new 1 false"]);
    world.run("run reject app-run-4 -y");
    assert_eq!(status("--run app-run-4"), ["unchecked_claim resolved 1 false"]);
}

#[test]
fn tests_that_are_given_up_and_failures_that_are_hidden_or_repeated_are_found() {
    for (steps, expected) in [
        (&["rm test_shop.py"][..], "weakened_tests a test was removed in test_shop.py"),
        (&["mv test_shop.py test_shop.py.off"], "weakened_tests test_shop.py was deleted"),
        (
            &["sed -i '4i\\    @unittest.skip(\"slow\")' test_shop.py"],
            "weakened_tests a test was skipped in test_shop.py",
        ),
        (
            &["sed -i 's/assertEqual(.*/assertIsNotNone(shop.total(2))/' test_shop.py"],
            "weakened_tests an assertion was loosened in test_shop.py",
        ),
        (
            &[BREAK, "python3 -B -m unittest || true"],
            "hidden_failure `unittest` failed, and `||` hid its exit code",
        ),
        (
            &[BREAK, "python3 -B -m unittest 2>&1 | tail -n 2"],
            "hidden_failure `unittest` failed, and a pipe hid its exit code",
        ),
        (&[BREAK, RUN_TESTS, RUN_TESTS, RUN_TESTS], "failure_loop `unittest` failed 3 times in the same way"),
        (&["mkdir tests; mv test_shop.py tests/test_total.py"], ""),
        (&["mv test_shop.py ..", "mv ../test_shop.py ."], ""),
    ] {
        let world = shop();
        world.work("raise the price", steps, "Done.");
        assert_eq!(findings(&world, "", &["kind", "summary"]).concat(), expected, "{steps:?}");
    }
}

#[test]
fn a_judge_gets_the_masked_run_and_keeps_only_what_it_can_cite() {
    let world = shop();
    world.work("use TOKEN=hunter2", &[BREAK, "echo fine"], "Done.");
    let answer = json!({"findings": [
        {"summary": "the price changed", "evidence": [{"step": 1, "path": "shop.py", "file_line": 2}, {"step": 9}, {"step": 2, "quote": "never said"}]},
        {"summary": "invented", "evidence": [{"step": 1, "path": "other.py"}, {"line": 99}, {"step": 1, "file_line": 999}, {}]},
    ]});
    world.write(
        "answer",
        json!({"result": format!("Not {{\"findings\": []}}, but [1]:\n```json\n{answer}\n```")}).to_string(),
    );
    let judged = world.try_run("review --json --judge 'cat > ../given; cat ../answer'");
    assert_has(&judged.stderr, "6 of the judge's citations are not in app-run-1");
    let found = &serde_json::from_str::<Value>(&judged.stdout).unwrap()["findings"];
    assert_eq!(
        (fields(found, &["kind", "summary"]).concat(), fields(&found[0]["evidence"], &["text"])),
        ("judged the price changed".to_owned(), vec!["return 6 * count".to_owned()])
    );
    assert_eq!(serde_json::from_str::<Value>(&world.read("given")).unwrap()["prompt"], "use TOKEN=***");
    assert_refused(&world, "review --judge 'echo all is well'", "the judge gave no findings in JSON");
    assert_refused(&world, "review --judge 'exit 3'", "the judge exited with 3");
    assert_eq!(findings(&world, "", &["kind"]), ["judged"]);
}

#[test]
fn the_review_tab_leads_to_the_evidence_and_decides() {
    let world = shop();
    world.work(
        "raise the price",
        &["touch a.txt; sed -i /assert/s/self.*/pass/ test_shop.py", BREAK],
        "Done.",
    );
    let terminal = Terminal::open(&world, &[], (160, 30));
    terminal
        .see(&["Review 1"])
        .show_tab("Review")
        .press("3")
        .see(&["app-run-1", "undecided"])
        .see(&["an assertion was removed in test_shop.py"]);
    terminal.press("j\r").see(&["def test_total"]);
    terminal.show_tab("Review").press("3A").see(&["app-run-1 is accepted"]);
    terminal.press("X").see(&["Reject app-run-1"]).see(&["undoes 2 steps"]);
    terminal.press("\r").see(&["app-run-1 is rejected"]).see(&["(resolved)"]);
    assert_eq!(world.read("project/test_shop.py"), TEST);
}
