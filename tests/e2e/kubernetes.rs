//! `belay eval --kubernetes`, on a real node with a real S3 server.

use std::process::Stdio;

use belay_tests::{Background, Minio, Outcome, Terminal, World, servers, started};
use serde_json::Value;

use crate::{assert_has, assert_refused, fields};

/// Tells the test that it has begun, and waits for the test's answer, which it must work into its result.
const AGENT: &str = "#!/bin/sh\necho $(cat start) $(curl -s 192.0.2.1:8000) $SEASON ${#OWN_KEY} | tee result; test $OWN_KEY != sk-own-0123456789abcdefghij";
/// Answers once the file `open` exists, and notes each request in `requests`.
const GATE: &str = "import http.server as h, os, time
class Gate(h.BaseHTTPRequestHandler):
    def do_GET(self):
        print(file=open('../requests', 'a'), flush=True)
        while not os.path.exists('../open'): time.sleep(0.1)
        self.send_response(200); self.end_headers(); self.wfile.write(b'answered')
server = h.ThreadingHTTPServer(('', 8000), Gate); print('ready', flush=True); server.serve_forever()";

#[test]
fn trials_run_two_at_a_time_survive_a_killed_pod_and_equal_a_local_run() {
    let mut world = World::with_image();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tui/worker-image");
    Outcome::of(world.command(script).arg(world.program()).arg(world.path("worker.tar"))).succeeded(script);
    world = world.isolated();
    let _minio = Minio::start(&mut world);
    world.sh("mkdir ../node; touch ../requests");
    let mut node = world.command("unshare");
    node.args([
        "--mount",
        "--pid",
        "--uts",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "env",
        "-C",
        "../node",
        "bash",
        "-euc",
        include_str!("scripts/kubernetes.sh"),
        "node",
    ]);
    let _node = Background(started(node.arg(servers()).arg(world.path("worker.tar"))));
    world.set("KUBECONFIG", world.path("node/config").to_str().unwrap());
    world.sh(&format!("mkdir ../bin; ln -s {:?} ../bin", servers().join("bin/kubectl")));
    world.set("PATH", &format!("{}:/usr/bin:/usr/sbin", world.path("bin").display()));
    world.set("OWN_KEY", "sk-own-0123456789abcdefghij");
    let _gate = Background(started(world.command("python3").args(["-c", GATE]).stderr(Stdio::null())));

    world.write(
        "project/task/task.toml",
        "[environment]\nworkdir = '/app'\nnetwork_mode = 'allowlist'\nallowed_hosts = ['192.0.2.1']",
    );
    world.write("project/task/instruction.md", "Ask.");
    world.write("project/task/environment/setup.sh", "echo prepared > /app/start");
    world.write(
        "project/task/tests/test.sh",
        "cat result; grep -qx 'prepared answered winter 27' result && echo 1 > /logs/verifier/reward.txt",
    );
    world.write("project/agent.sh", AGENT);
    world.sh("chmod +x agent.sh; $BELAY remote add team s3://history/evals");
    let eval = "eval task --trials 4 --env SEASON=winter --secret OWN_KEY@example.test";
    let on_cluster = format!(
        "{eval} --kubernetes --parallel 2 --worker-image localhost/belay-worker:{}",
        env!("CARGO_PKG_VERSION")
    );
    assert_refused(&world, &format!("{on_cluster} --namespace absent -- ./agent.sh"), "\"absent\" not found");

    // A small request lets two pods run on any host.
    world.write("patch.yaml", "spec: {template: {spec: {containers: [{name: trial, resources: {requests: {cpu: 100m, memory: 100Mi}}}]}}}");
    let mut first = Background(
        world
            .belay(format!("{on_cluster} --job-patch ../patch.yaml -- ./agent.sh").split(' '))
            .spawn()
            .unwrap(),
    );
    while world.read("requests").len() < 2 {
        assert_eq!(first.0.try_wait().unwrap(), None);
        assert_eq!(world.sh("kubectl logs -l job-name --prefix 2> /dev/null | grep error: || true"), "");
        std::thread::sleep(std::time::Duration::from_secs(2));
    }
    let pods = world.sh("kubectl get pods -o name");
    assert_eq!(pods.lines().count(), 2);
    let described = world.sh("kubectl get jobs,pods -o json");
    assert!(
        ![Minio::PASSWORD, "sk-own", world.run("remote key").trim(), "\"privileged\""]
            .iter()
            .any(|text| described.contains(text))
    );
    drop(first);
    world.sh(&format!("kubectl delete --grace-period 1 {}; touch ../open", pods.lines().next().unwrap()));

    let gathered = world.json("eval --attach");
    let results = |evaluation: &Value| {
        fields(
            &evaluation["trials"],
            &["trial", "outcome", "reward", "agent_exit_code", "agent_output", "verifier_output"],
        )
    };
    assert_eq!((gathered["passed"].as_u64(), world.read("requests").len()), (Some(4), 5), "{gathered}");
    assert_eq!(world.sh("kubectl get jobs,pods,secrets -o name"), "");
    assert_refused(&world, "eval --attach", "no evaluation");
    assert_eq!(results(&gathered), results(&world.json(&format!("{eval} -- ./agent.sh"))));

    let name = gathered["trials"][2]["sandbox"].as_str().unwrap();
    world.run(&format!("pull {name}"));
    let mut dashboard = Terminal::open(&world, &[], (150, 30));
    dashboard.see(&["passed", "task, trial 3"]).see(&["agent.sh"]).press("q");
    assert_eq!(dashboard.finish(), Some(0));
    assert_has(&world.run(&format!("cat {name} /app/result")), "answered");
}
