//! Run reports and decisions.

use belay_tests::{Outcome, World};
use serde_json::json;

use crate::{assert_has, assert_refused, fields};

const MARKUP: &str =
    r#"<img src=x onerror="document.title='run'"></pre><script>document.title='run'</script>"#;

fn tracked() -> World {
    let world = World::new();
    world.sh("echo one > own; echo one > shared; echo one > other; mkdir old; echo one > old/file");
    world.track();
    world
}

fn tree(world: &World) -> String {
    world.sh("find . -mindepth 1 -type d -printf '%P/ ' -o -printf '%P=' -exec cat {} \\; | tr ' ' '\\n' | sort | xargs")
}

#[test]
fn a_report_has_the_whole_run_and_no_secret() {
    let world = tracked();
    let secrets = r"printf 'PLAIN=hunter2\n' > .env; printf -- '-----BEGIN RSA PRIVATE KEY-----\nhunter2\n' > key; echo 'password: hunter2' | tee a.yml";
    world.write("secrets.sh", secrets);
    let steps = [
        "echo draft > own",
        "!$BELAY undo -y --note 'not so'",
        "echo final > own",
        "sh ../secrets.sh",
        "false",
    ];
    world.work("write it, with API_KEY=hunter2", &steps, "All tests pass. ``` is a fence.");
    world.run("run accept app-run-1 --note fine");

    let report = world.json("run report app-run-1");
    assert_eq!(
        fields(&report["steps"], &["step", "exit_code", "rewound"]),
        ["1 0 true", "2 0 false", "3 0 false", "4 1 false"]
    );
    assert_eq!(report["steps"][1]["files"][0]["diff"], "@@ -1,1 +1,1 @@\n-one\n+final");
    assert_eq!(fields(&report["rewinds"], &["after_step", "to", "note"]), ["1 app-ckpt-0 not so"]);
    assert_eq!(
        (&report["decision"], &report["findings"][0]["kind"]),
        (&json!("accepted"), &json!("unchecked_claim"))
    );
    let head = world.json("log verify")["head"].as_str().unwrap().to_owned();
    for format in ["md", "html", "json"] {
        let text = world.run(&format!("run report app-run-1 --format {format}"));
        [&head, "write it", "+draft", "not so", "PLAIN=***", "is a fence", "accepted", "fine"]
            .iter()
            .for_each(|part| assert_has(&text, part));
        assert!(!text.contains("hunter2"), "{text}");
    }
    assert_has(&world.run("run report app-run-1"), "````text\nAll tests pass. ``` is a fence.\n````");
    assert_eq!(
        [world.json("run ls --since '1h ago'"), world.json("run ls --since 2999-01-01")].map(|runs| fields(
            &runs,
            &["decision"]
        )
        .concat()),
        ["accepted", ""]
    );
    assert_refused(&world, "run report app-run-2", "there is no run");
}

#[test]
fn a_browser_shows_markup_as_text() {
    let world = tracked();
    world.write("markup", MARKUP);
    let step = format!("cat ../markup | tee \"test_$(tr -d / < ../markup).py\"; echo '\x1b[2J' # {MARKUP}");
    world.work(
        MARKUP,
        &[&step, "!$BELAY undo -y --note \"$(cat ../markup)\""],
        &format!("The tests pass {}", MARKUP.replace('.', "")),
    );
    world.run("run report app-run-1 -o ../report.html");
    // Without its policy, so that the escaping alone is tested.
    let page = world.read("report.html");
    assert_has(&page, "default-src 'none'");
    let probe = "<script>document.body.textContent = JSON.stringify([document.title, [...new Set([...document.querySelectorAll('*')].map(e => e.localName))].sort().join(' '), \
                 document.body.textContent.split('<img' + ' src=x').length - 1])</script>";
    world.write(
        "probed.html",
        page.replace("Content-Security-Policy", "none").replace("</body>", &format!("{probe}</body>")),
    );

    let world = world.isolated();
    let mut browser = world.command("chromium");
    browser.args(
        "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --dump-dom"
            .split(' '),
    );
    let dom = Outcome::of(browser.arg(world.path("probed.html"))).succeeded("chromium");
    let elements = "a body code dd details dl dt h1 h2 head header html li meta p pre script section span strong style summary title ul";
    assert_has(&dom, &json!(["app-run-1 · belay", elements, 8]).to_string());
    assert!(!page.contains('\x1b') && !page.contains("<script"));
}

#[test]
fn rejecting_the_last_work_rewinds_to_its_start() {
    let world = tracked();
    world.sh("echo before > mine");
    let before = tree(&world);
    world.work("change it", &["echo two > own; mkdir new; echo two > new/file", "rm -r old", "ls"], "Done.");
    let after = tree(&world);
    assert_refused(&world, "run reject app-run-1", "whether to reject app-run-1");
    assert_eq!((&world.json("run ls")[0]["decision"], tree(&world)), (&json!(null), after.clone()));

    let rejected = world.json("run reject app-run-1 -y --note wrong");
    assert_eq!(
        (&rejected["to"], &rejected["trace_id"], tree(&world)),
        (&json!("app-ckpt-1"), &world.json("run ls")[0]["trace_id"], before)
    );
    assert_eq!(
        world.json("log --last 1")[0]["details"],
        json!({"run": "app-run-1", "decision": "rejected", "note": "wrong"})
    );
    assert_eq!(world.json("run reject app-run-1")["to"], json!(null));
    world.run("redo -y");
    assert_eq!(tree(&world), after);
}

#[test]
fn rejecting_earlier_work_stops_where_later_work_is_in_the_way() {
    let world = tracked();
    let change = "echo two | tee own shared; mkdir -p new/deep used; echo two | tee new/deep/file used/file";
    world.work("change it", &[change, "!echo between > other", "rm -r old"], "Done.");
    world.run("exec -- sh -c 'echo three > shared; echo three > used/later'");
    let after = tree(&world);
    assert_refused(&world, "run reject app-run-1 -y", "shared: the same lines were edited since (step 3)");
    assert_eq!(tree(&world), after);

    assert_eq!(world.json("run reject app-run-1 -y --keep shared")["left"], json!(["shared"]));
    assert_eq!(tree(&world), "old/ old/file=one other=between own=one shared=three used/ used/later=three\n");
    world.run("redo -y");
    assert_eq!(tree(&world), after);
}

#[test]
fn only_an_undecided_run_keeps_its_steps_from_thinning() {
    let world = tracked();
    world.work("count", &["touch 1", "touch 2", "touch 3"], "Done.");
    world.run("sandbox retain --all-hours 0 --hourly-days 0 --daily-days 0 --last 1");
    let left = || (world.run("prune -y"), crate::numbers(&world, "app")).1;
    assert_eq!(left(), [0, 1, 2, 3]);
    world.run("run accept app-run-1");
    assert_eq!(left(), [0, 3]);
    assert_has(&world.run("run report app-run-1"), "accepted");
}

#[test]
fn rejecting_spares_edits_between_steps_and_another_agents_work_during_one() {
    let world = tracked();
    world.write("agent.py", belay_tests::AGENT);
    world.write("other.jsonl", belay_tests::script("also", &["echo theirs > shared"], "Done."));
    world.work("change it", &["python3 ../agent.py < ../other.jsonl; echo two > own"], "Done.");
    assert_eq!(world.json("run reject app-run-1 -y")["left"], json!(["shared"]));
    assert_eq!(world.sh("cat own shared"), "one\ntheirs\n");

    world.work("again", &["echo 1 >> own", "!echo human > other", "echo 2 >> own"], "Done.");
    world.run("run reject app-run-3 -y");
    assert_eq!(world.sh("cat own other"), "one\nhuman\n");
}

#[test]
fn rejecting_spares_what_a_command_that_still_runs_wrote_during_a_step() {
    let world = tracked();
    let wait = |name: &str| format!("timeout 60 sh -c 'until [ -e ../{name} ]; do sleep 0.05; done'");
    let server =
        format!("touch ../up; {}; echo theirs > shared; touch ../wrote; {}", wait("go"), wait("end"));
    world.write("server.sh", server);
    let start = format!("!$BELAY exec -- sh ../server.sh </dev/null >/dev/null 2>&1 & {}", wait("up"));
    world.work("change it", &["echo two > own", &start, &format!("touch ../go; {}", wait("wrote"))], "Done.");
    assert_eq!(world.json("run reject app-run-1 -y")["left"], json!(["shared"]));
    assert_eq!(world.sh("cat own shared; touch ../end"), "one\ntheirs\n");
    assert_has(&world.run("run report app-run-1"), "exit 0, cannot be undone");
}

#[test]
fn rejecting_an_interrupted_run_leaves_what_may_be_anyones() {
    let world = tracked();
    world.write("agent.py", belay_tests::AGENT);
    world.write("cut.jsonl", belay_tests::script("change it", &["echo two > own", "kill $PPID"], "Done."));
    world.sh("python3 ../agent.py < ../cut.jsonl || echo human > other");
    assert_eq!(world.json("run reject app-run-1 -y")["left"], json!(["other"]));
    assert_eq!(world.sh("cat own other"), "one\nhuman\n");
}

#[test]
fn a_run_that_has_lost_a_checkpoint_says_so_and_is_not_half_rejected() {
    let world = tracked();
    world.work("count", &["touch 1", "touch 2", "touch 3"], "Done.");
    world.run("checkpoint rm app 1 -y");
    assert_has(&world.run("run report app-run-1"), "2 of its steps");
    assert_refused(&world, "run reject app-run-1 -y", "some of its checkpoints were removed");
}

#[test]
fn a_finding_is_open_again_after_a_redo_and_quotes_no_forgotten_file() {
    let world = tracked();
    world.write("f.py", "zebra = 1\n");
    world.work("add it", &["cp ../f.py ."], "Done, everything works.");
    assert_has(&world.try_run("review --check 'mkae test'").stderr, "cannot be run at either end");
    assert_has(&world.run("review --check '! test -e f.py'"), "zebra");
    let statuses = || fields(&world.json("review")["findings"], &["kind", "status"]);
    world.run("run reject app-run-1 -y --note 'not wanted'");
    assert_eq!(statuses(), ["regression resolved"]);
    world.run("redo -y");
    assert_eq!(statuses(), ["regression new"]);
    world.sh("$BELAY exec -- touch later; $BELAY run reject app-run-1 -y");
    assert_eq!(statuses(), ["regression resolved"]);
    world.run("redo -y");
    world.sh("rm f.py; $BELAY forget app f.py -y; ! grep -r zebra ../store/catalog.db*");
    assert!(!world.run("review").contains("zebra"));
}

#[test]
fn a_file_for_credentials_is_masked_under_its_new_name() {
    let world = tracked();
    world.sh("seq 9 | sed s/.*/V\\&=hunter2/ > .env");
    world.work("move it", &["mv .env settings; echo X=1 >> settings"], "Done.");
    let report = world.run("run report app-run-1");
    assert!(report.contains("V9=***") && !report.contains("hunter2"), "{report}");
}

#[test]
fn rejecting_a_run_in_a_machine_does_not_bring_back_an_agent_that_has_exited() {
    let world = crate::machine::machine();
    world.write("agent.py", belay_tests::AGENT);
    world.run("cp ../agent.py web:/opt/agent.py");
    let work = belay_tests::script("write it", &["echo bad > /root/file"], "Done.");
    world.feed("exec web -- python3 /opt/agent.py", work).succeeded("the agent");
    assert_eq!(world.json("run reject web-run-1 -y")["resumed"], true);
    assert_eq!(
        world.inside("web", "while pgrep -f '^python3 /opt' >/dev/null; do sleep 0.1; done; ls /root"),
        ""
    );
}
