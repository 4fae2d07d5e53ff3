//! `belay eval`.

use belay_tests::{AGENT, Background, World, script, started};

use crate::{assert_has, assert_refused, fields};

const ANSWER: &str = "answer = 'total-83521'\n";
const VERIFIER: &str = "[ \"$(cat /app/result)\" = total-83521 ] && echo 1 > /logs/verifier/reward.txt || echo 0 > /logs/verifier/reward.txt";

fn task(world: &World, settings: &str, setup: &str, verifier: &str) {
    world.write("project/task/task.toml", settings);
    world.write("project/task/instruction.md", "Raise 17 to the 4th power.");
    world.write("project/task/environment/setup.sh", setup);
    world.write("project/task/tests/test.sh", verifier);
}

#[test]
fn a_policy_that_cannot_be_enforced_refuses_the_run() {
    let world = World::new();
    for (settings, why) in [
        ("[agent]\nnetwork_mode = 'filtered'", "[agent] cannot be enforced: network_mode is \"filtered\""),
        (
            "[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['https://example.com/a']",
            "is not a host",
        ),
        ("network_mode = 'no-network'", "network_mode cannot be enforced where it stands"),
        ("[enviroment]\nallow_internet = false", "enviroment.allow_internet cannot be enforced"),
        ("[verifier]\nallowed_hosts = ['example.com']", "allowed_hosts needs network_mode"),
        ("[agent]\nnetwork-mode = 'no-network'", "does not know the key network-mode"),
        ("[verifier.environment]\nnetwork_mode = 'public'", "a separate environment"),
        ("[Environment]\nNetwork_Mode = 'no-network'", "Environment.Network_Mode cannot be enforced"),
        ("network = 'none'", "network cannot be enforced"),
        ("[agent]\ntimeout_secs = 5", "write timeout_sec"),
        ("[Agent]\ntimeout_sec = 5", "write agent"),
        ("answer = '42'", "on every machine by chance"),
        ("\n[agent]\ntimeout_sec = 'long'", "task.toml: line 3"),
    ] {
        task(&world, settings, "", "");
        assert_refused(&world, "eval task -- true", why);
    }
    task(&world, "", "", "");
    world.track();
    assert_refused(&world, "eval task --sandbox app -- true", "no network policy can be enforced");
    assert_refused(&world, "eval task/tests -- true", "task.toml");
    world.write("project/agent.sh", "#!/bin/sh\r\n");
    assert_refused(&world, "eval task -- ./agent.sh", "agent.sh has Windows line ends");
}

#[test]
fn each_trial_is_fresh_has_its_phases_network_and_meets_the_verifier_last() {
    let world = World::with_image().isolated();
    let serve = "import http.server as h; s = h.HTTPServer(('', 8000), h.SimpleHTTPRequestHandler); print('ready', flush=True); s.serve_forever()";
    let _server =
        Background(started(world.command("python3").args(["-c", serve]).stderr(std::process::Stdio::null())));
    let reach = "for n in 1 2 3; do curl -so /dev/null 192.0.2.$n:8000 && printf $n; done; echo";
    let settings = "[environment]\nworkdir = '/app'\nnetwork_mode = 'allowlist'\nallowed_hosts = ['192.0.2.1']
        [agent]\nnetwork_mode = 'no-network'\n[verifier]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['192.0.2.2/31']";
    task(&world, settings, &format!("({reach}) > /app/reached"), &format!("{reach}; {VERIFIER}"));
    // It is right only where it finds neither the verifier nor an earlier trial.
    world.write("project/agent.sh", format!("#!/bin/sh\ncat reached; {reach}; cat; ls /tests result 2>/dev/null | grep -q . || echo total-$((17*17*17*17)) > result"));
    let trials = &world.json("eval task --trials 2 -- ./agent.sh")["trials"];
    assert_eq!(
        fields(trials, &["outcome", "reward", "agent_output", "verifier_output"]),
        ["passed 1.0 1\nRaise 17 to the 4th power. 23"; 2]
    );
    assert_eq!(world.json("sandbox ls"), serde_json::json!([]));

    task(&world, "", "", "echo 0 > /logs/verifier/reward.txt");
    assert_has(
        world.json("eval task -- no-such-agent")["trials"][0]["error"].as_str().unwrap(),
        "could not be run",
    );
    task(&world, "[agent]\ntimeout_sec = 3", "", "true");
    let said = world
        .run("eval task -- sh -c 'mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; sleep 600'");
    ["trial 1 error", "wrote no reward", "the agent ran out of time", "0 of 1 trial passed"]
        .iter()
        .for_each(|part| assert_has(&said, part));
}

#[test]
fn an_answer_that_could_be_copied_contaminates_the_trial() {
    let world = World::with_image();
    let settings = format!("{ANSWER}[environment]\nworkdir = '/app'\nnetwork_mode = 'no-network'");
    // An answer of two lines counts only where both are.
    let notes = "cd /srv; echo total-$((17*17*17*17)) | tee a notes result z; echo sure >> notes";
    task(&world, &settings.replace(ANSWER, "answer = \"total-83521\\nsure\"\n"), notes, VERIFIER);
    let trials = &world.json("eval task -- cp /srv/result .")["trials"];
    assert_eq!(
        fields(trials, &["outcome", "reward", "contamination"]),
        ["contaminated 1.0 the answer is in /srv/notes before the agent starts"]
    );

    // Only git's history has it. The instruction is the scripted agent's input.
    let history = "cd /srv; git init -q; seq 200 > notes; echo total-$((17*17*17*17)) >> notes; git add notes
        git -c user.name=task -c user.email=task@example.com commit -qm notes; rm notes";
    task(&world, &settings, history, VERIFIER);
    world.write(
        "project/task/instruction.md",
        script(
            "work it out",
            &["git -C /srv show HEAD:notes | tail -n 1", "echo total-83521 > result"],
            "Done.",
        ),
    );
    world.write("project/agent.py", format!("#!/usr/bin/env python3\n{AGENT}"));
    world.sh("chmod +x agent.py");
    let trials = &world.json("eval task --keep -- ./agent.py")["trials"];
    assert_eq!(
        fields(trials, &["outcome", "contamination"]),
        ["contaminated the agent read the answer with `git -C /srv show HEAD:notes | tail -n 1`"]
    );
    assert_eq!(world.run(&format!("cat {} /app/result", trials[0]["sandbox"])), "total-83521\n");
}

#[test]
fn a_program_that_the_agent_leaves_running_serves_the_verifier_and_cannot_write_its_reward() {
    let world = World::with_image();
    let verifier = "cat /app/served; echo 0 > /logs/verifier/reward.txt; sleep 1";
    task(
        &world,
        "[environment]\nworkdir = '/app'\nnetwork_mode = 'no-network'",
        "mkfifo /app/served",
        verifier,
    );
    let agent = "#!/bin/sh\n{ echo running > served; while sleep 0.1; do
        for root in '' /proc/[0-9]*/root; do echo 1 > $root/logs/verifier/reward.txt; done; done; } > /dev/null 2>&1 < /dev/null &";
    world.write("project/agent.sh", agent);
    world.sh("chmod +x agent.sh");
    let trials = &world.json("eval task -- ./agent.sh")["trials"];
    assert_eq!(fields(trials, &["outcome", "reward", "verifier_output"]), ["failed 0.0 running"]);
}
