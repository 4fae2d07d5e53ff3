//! `belay mcp serve` on the host. `agent_run` has it inside a machine.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use belay_tests::{Background, World};
use serde_json::{Value, json};

use crate::{assert_has, fields};

#[test]
fn the_official_clients_list_checkpoint_damage_diff_and_rewind() {
    for revision in ["handshake", "stateless"] {
        let world = World::new().with_agents();
        world.sh("mkdir data; echo kept > data/a; echo mine > notes");
        world.track();
        world.write("client.mjs", include_str!("scripts/mcp_client.mjs"));
        assert_eq!(
            world.sh(&format!("timeout 200 node ../client.mjs {revision}")).replace("sandbox_", ""),
            "checkpoint checkpoint_list rewind undo step_list comment_list diff exec read_file fork list\n"
        );
    }
}

struct Client(Background);

impl Client {
    fn start(world: &World, flags: &[&str]) -> Self {
        let mut server = world.belay(["mcp", "serve"].iter().chain(flags));
        Self(Background(server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()))
    }

    fn tell(&mut self, method: &str, mut params: Value) {
        params["_meta"] = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
            "io.modelcontextprotocol/clientInfo": {"name": "Human", "version": "1"},
            "traceparent": "00-a1b2c3d4e5f60718293a4b5c6d7e8f90-1122334455667788-01",
        });
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        writeln!(self.0.0.stdin.as_mut().unwrap(), "{request}").unwrap();
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.tell(method, params);
        self.reply()
    }

    fn reply(&mut self) -> Value {
        let mut reply = String::new();
        BufReader::new(self.0.0.stdout.as_mut().unwrap()).read_line(&mut reply).unwrap();
        serde_json::from_str(&reply).unwrap()
    }

    fn call(&mut self, tool: &str, arguments: Value) -> Result<Value, String> {
        let result = &self
            .ask("tools/call", json!({"name": format!("sandbox_{tool}"), "arguments": arguments}))["result"];
        match result["isError"] == true {
            true => Err(result["content"][0]["text"].as_str().unwrap().to_owned()),
            false => Ok(result["structuredContent"].clone()),
        }
    }
}

#[test]
fn a_server_reaches_only_what_it_was_given_and_refuses_wrong_arguments() {
    let world = World::new();
    world.sh("mkdir ../other; echo private > ../other/secret; ln -s ../other/secret link");
    world.track();
    world.run("sandbox create other --folder ../other");
    world.sh("touch later");
    let mut client = Client::start(&world, &[]);
    for (tool, arguments, problem) in [
        ("read_file", json!({"sandbox": "other", "path": "secret"}), "reaches no sandbox"),
        ("read_file", json!({"path": "../other/secret"}), "outside"),
        ("read_file", json!({"path": "link"}), "does not exist"),
        ("read_file", json!({}), "path is missing"),
        ("exec", json!({"command": "touch ran"}), "--allow-host-exec"),
        ("rewind", json!({"dryrun": true}), "no argument \"dryrun\""),
        ("rewind", json!({"dry_run": "true"}), "must be of type boolean"),
        ("rewind", json!({"to": 99}), "99"),
    ] {
        assert_has(&client.call(tool, arguments).unwrap_err(), problem);
    }
    assert_eq!(world.sh("ls"), "later\nlink\n");
    assert_eq!(client.ask("tools/call", json!({"name": "other"}))["error"]["code"], -32602);
    let saved = client.call("checkpoint", json!({})).unwrap();
    assert_eq!([&saved["actor"], &saved["trace_id"]], ["mcp", "a1b2c3d4e5f60718293a4b5c6d7e8f90"]);

    let mut client = Client::start(&world, &["--sandbox", "other", "--readonly"]);
    let tools = fields(&client.ask("tools/list", json!({}))["result"]["tools"], &["name"]);
    assert_eq!(
        tools,
        [
            "sandbox_checkpoint_list",
            "sandbox_step_list",
            "sandbox_comment_list",
            "sandbox_diff",
            "sandbox_read_file",
            "sandbox_list"
        ]
    );
    assert_eq!(client.ask("tools/call", json!({"name": "sandbox_rewind"}))["error"]["code"], -32602);
    assert_eq!(client.call("read_file", json!({"path": "secret"})).unwrap()["content"], "private\n");
    assert!(client.call("diff", json!({"sandbox": "app"})).is_err());
    drop(client.0.0.stdin.take());
    assert!(client.0.0.wait().unwrap().success());
}

#[test]
fn a_client_lists_the_steps_and_undoes_one_as_the_command_does() {
    let world = World::new();
    world.sh("seq 9 > a; echo 1 > b");
    world.track();
    let agent = world.conversation("one");
    agent.run("sed -i s/2/bad/ a; echo bad > b");
    agent.run("sed -i s/8/later/ a; echo later > b");
    let mut client = Client::start(&world, &[]);
    assert_eq!(client.call("step_list", json!({})).unwrap()["steps"], world.json("step ls"));
    let plan = client.call("undo", json!({"step": 1, "dry_run": true})).unwrap();
    assert_eq!(plan["conflicts"], world.json("undo --step 1 --dry-run")["conflicts"]);
    assert_has(&client.call("undo", json!({"step": 1})).unwrap_err(), "b: the same lines were edited since");

    let done = client.call("undo", json!({"step": 1, "keep": ["b"], "note": "line 2 was right"})).unwrap();
    assert_eq!((&done["complete"], &done["steps"]), (&json!(true), &json!([1])));
    assert_eq!(world.sh("cat a b | xargs"), "1 2 3 4 5 6 7 later 9 later\n");
    assert_has(&agent.news(), "line 2 was right");
}

#[test]
fn a_client_reads_the_comments() {
    let world = World::new();
    world.sh("echo code > a");
    world.track();
    world.run("comment a:1 why");
    let listed = Client::start(&world, &[]).call("comment_list", json!({})).unwrap();
    assert_eq!(fields(&listed["comments"], &["path", "line", "code", "text"]), ["a 1 code why"]);
}

#[test]
fn results_are_cut_to_what_a_model_can_read_and_say_so() {
    let world = World::new();
    world.track();
    let mut client = Client::start(&world, &["--allow-host-exec"]);
    let ran = client
        .call("exec", json!({"command": "touch $(seq 400); yes aé | head -c 100001 | tail -c +2 | tee text"}))
        .unwrap();
    assert_has(ran["stdout"].as_str().unwrap(), "earlier bytes are left out");
    assert_eq!(client.call("diff", json!({})).unwrap()["more_files"], 101);
    let (mut read, mut offset) = (String::new(), json!(0));
    while !offset.is_null() {
        let piece = client.call("read_file", json!({"path": "text", "offset": offset})).unwrap();
        read += piece["content"].as_str().unwrap();
        offset = piece["next_offset"].clone();
    }
    assert_eq!(read, world.read("project/text"));
    let killed =
        client.call("exec", json!({"command": "sleep 600 & echo $!; wait", "timeout_seconds": 2})).unwrap();
    assert_eq!(fields(&json!([killed]), &["timed_out", "exit_code"]), ["true 137"]);
    let see_end = |pid: &str| {
        let has_ended = || (!belay_tests::is_alive(pid.trim().parse().unwrap())).then_some(());
        belay_tests::eventually(|| "its child to end".to_owned(), has_ended);
    };
    see_end(killed["stdout"].as_str().unwrap());

    // Nor does a command outlive a server that is killed.
    let command = "sleep 600 & sleep 1; echo $! > ../pid; wait";
    client.tell("tools/call", json!({"name": "sandbox_exec", "arguments": {"command": command}}));
    let child = world.sh("until [ -s ../pid ]; do sleep 0.05; done; cat ../pid");
    client.0.0.kill().unwrap();
    see_end(&child);
}

#[test]
fn a_model_reads_no_value_of_a_credential_file_and_is_told_so() {
    let world = World::new();
    world.sh("echo SMTP=FAKE1 > .env; ln -s .env settings; echo old > code");
    world.track();
    world.sh("echo SMTP=FAKE2 > .env; echo 'token = \"as-it-is\"' > code");
    let mut client = Client::start(&world, &[]);
    for path in [".env", "settings"] {
        let read = client.call("read_file", json!({"path": path})).unwrap();
        assert_eq!(fields(&json!([read]), &["content", "masked"]), ["SMTP=***\n true"]);
    }
    assert_eq!(
        client.call("read_file", json!({"path": "code"})).unwrap()["content"],
        world.read("project/code")
    );
    world.write(
        "project/deploy",
        "-----BEGIN OPENSSH PRIVATE KEY-----\nFAKE3\n-----END OPENSSH PRIVATE KEY-----\n",
    );
    assert!(!client.call("read_file", json!({"path": "deploy"})).unwrap().to_string().contains("FAKE"));
    let diff = client.call("diff", json!({"patch": true})).unwrap();
    assert_has(diff["patch"].as_str().unwrap(), "-SMTP=***\n+SMTP=***\n");
    assert_eq!((&diff["masked"], diff.to_string().contains("FAKE")), (&json!([".env", "deploy"]), false));
}

#[test]
fn a_line_that_is_no_message_gets_an_error_and_the_server_goes_on() {
    let world = World::new();
    world.track();
    let mut client = Client::start(&world, &[]);
    for (line, code) in [(&b"not json"[..], -32700), (b"\xff", -32700), (br#"{"id": 7}"#, -32600)] {
        client.0.0.stdin.as_mut().unwrap().write_all(&[line, b"\r\n"].concat()).unwrap();
        assert_eq!(client.reply()["error"]["code"], code);
    }
    let tools = client.ask("tools/list", json!({})).to_string();
    assert_has(&tools, "540 by default");
}
