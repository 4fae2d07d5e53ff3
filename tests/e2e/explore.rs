//! `belay explore`.

use std::path::Path;

use belay_tests::{Terminal, World};

use crate::{assert_has, assert_refused, fields};

/// Each attempt waits for the others, so they end only if they run side by side. Only the second gets the sum right.
const AGENT: &str = r#"curl -s 192.0.2.1:8000/meet > /dev/null
sed -i "s/a ? b/a $(echo '- + *' | cut -d ' ' -f {attempt}) b/" sum.sh; echo "notes $BELAY_ATTEMPT" > notes"#;
const MEETING: &str = "import http.server as h, threading
everyone = threading.Barrier(3)
class Meet(h.BaseHTTPRequestHandler):
    def do_GET(self): everyone.wait(); self.send_error(404)
server = h.ThreadingHTTPServer(('', 8000), Meet); print('ready', flush=True); server.serve_forever()";
const CHECK: &str = "touch checked; echo got $(sh sum.sh); test $(sh sum.sh) = 5";

fn project(world: &World) -> belay_tests::Background {
    world.sh(r"printf '# Adds.\n\na=2 b=3\n\necho $((a ? b))\n' > sum.sh");
    belay_tests::Background(belay_tests::started(
        world.command("python3").args(["-c", MEETING]).stderr(std::process::Stdio::null()),
    ))
}

fn the_passing_attempt_is_applied_and_undone(world: &World, creation: &str, project_inside: &Path) {
    let _server = project(world);
    world.run(&format!("sandbox create app {creation} --allow 192.0.2.1"));
    let explored = belay_tests::Outcome::of(&mut world.belay([
        "--json",
        "explore",
        "--attempts",
        "3",
        "--check",
        CHECK,
        "--",
        "sh",
        "-c",
        AGENT,
    ]));
    let explored: serde_json::Value = explored.succeeded("explore").parse().unwrap();
    assert_eq!(
        fields(&explored["attempts"], &["sandbox", "passed"]),
        ["app-try-1 false", "app-try-2 true", "app-try-3 false"],
        "{explored}"
    );
    assert_eq!(
        (explored["best"].as_str(), explored["attempts"][1]["files"].as_array().unwrap().len()),
        (Some("app-try-2"), 2)
    );
    assert_has(explored["attempts"][2]["remark"].as_str().unwrap(), "got 6");

    world.sh("sed -i 's/Adds/Adds two numbers/' sum.sh; echo mine > mine");
    let look = || world.inside("app", &format!("cd {project_inside:?}; ls; cat sum.sh"));
    let before = look();
    world.run("apply app-try-2 -y");
    assert_eq!(look(), "mine\nnotes\nsum.sh\n# Adds two numbers.\n\na=2 b=3\n\necho $((a + b))");
    world.sh("echo later >> mine");
    assert_eq!(world.json("undo app -y")["command"], "belay apply app-try-2");
    assert_eq!((look(), world.read("project/mine")), (before, "mine\nlater\n".to_owned()));
}

#[test]
fn in_a_container() {
    let world = World::for_containers("");
    the_passing_attempt_is_applied_and_undone(&world, "--container .", &world.project());
}

#[test]
fn in_a_machine() {
    the_passing_attempt_is_applied_and_undone(
        &World::with_image().isolated(),
        "--mount .:/work",
        Path::new("/work"),
    );
}

#[test]
fn the_dashboard_shows_the_attempts_and_one_key_applies_one() {
    let world = World::for_containers("");
    let _server = project(&world);
    world.track();
    assert_refused(&world, "explore --check true -- true", "--container");
    world.run("sandbox create box --container . --allow 192.0.2.1");
    let mut dashboard =
        Terminal::open(&world, &["explore", "--check", CHECK, "--", "sh", "-c", AGENT], (150, 36));
    dashboard
        .see(&["box-try-1", "failed"])
        .see(&["box-try-2", "passed"])
        .see(&["box-try-3", "failed"])
        .see(&["got -1"])
        .see(&["notes 1"]);
    dashboard
        .press("j")
        .see(&["notes 2"])
        .press("P")
        .see(&["Apply to box"])
        .see(&["adds", "notes"])
        .press("\r")
        .see(&["applied box-try-2 to box"]);
    dashboard.press("q").see(&["belay apply box-try-2"]);
    assert_eq!(dashboard.finish(), Some(0));
    assert_eq!(world.sh("sh sum.sh"), "5\n");
}

#[test]
fn an_agent_that_failed_or_did_nothing_is_not_the_best() {
    let world = World::for_containers("");
    world.run("sandbox create app --container .");
    let explored = world
        .json("explore --check true -- sh -c 'case {attempt} in 2) touch a; exit 1;; 3) touch a b;; esac'");
    assert_eq!(explored["best"], "app-try-3");
}
