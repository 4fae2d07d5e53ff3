use belay_tests::{AGENT, Outcome, World, script};

use crate::fields;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

/// Each span as its parent's name and its own.
pub(crate) fn edges(world: &World, trace: &str) -> Vec<String> {
    let spans = world.json(&format!("trace show {trace}"));
    let spans = spans.as_array().unwrap();
    let name_of = |id| {
        spans
            .iter()
            .find(|span| span["span_id"] == id)
            .map_or(id, |span: &serde_json::Value| span["name"].clone())
    };
    spans
        .iter()
        .map(|span| {
            format!("{} > {}", name_of(span["parent_span_id"].clone()), span["name"]).replace('"', "")
        })
        .collect()
}

fn continue_trace(world: &World, sandbox: &str) -> Vec<String> {
    let mut exec =
        world.belay(["exec", sandbox, "--", "sh", "-c", "echo $TRACEPARENT $TRACESTATE | tee note; exit 3"]);
    let printed =
        Outcome::of(exec.env("TRACEPARENT", format!("00-{TRACE}-{PARENT}-01")).env("TRACESTATE", "vendor=1"))
            .stdout;
    let spans = world.json(&format!("trace show {}", &TRACE[..8]));
    let program = spans.as_array().unwrap().iter().find(|span| span["name"] == "sh").unwrap();
    assert_eq!(printed, format!("00-{TRACE}-{}-01 vendor=1\n", program["span_id"].as_str().unwrap()));
    assert_eq!(
        (&program["status"], &program["attributes"]["process.exit.code"]),
        (&"error".into(), &3.into())
    );
    assert!(
        fields(&world.json(&format!("trace ls {sandbox}")), &["trace_id", "name"])
            .contains(&format!("{TRACE} exec sh"))
    );
    edges(world, TRACE)
}

#[test]
fn a_folders_spans_continue_the_callers_trace() {
    let world = World::new();
    world.track();
    let (before, after) = (
        ["exec sh > checkpoint", "checkpoint > scan"],
        ["exec sh > checkpoint", "checkpoint > scan", "checkpoint > sync"],
    );
    assert_eq!(
        continue_trace(&world, "app"),
        [&[&*format!("{PARENT} > exec sh")][..], &before, &["exec sh > sh"], &after].concat()
    );

    let rewound = Outcome::of(
        world.belay(["--json", "rewind", "app", "-y"]).env("TRACEPARENT", format!("00-{TRACE}-{PARENT}-0")),
    );
    let trace = serde_json::from_str::<serde_json::Value>(&rewound.stdout).unwrap()["trace_id"].to_string();
    assert_eq!(
        edges(&world, &trace),
        ["null > rewind", "rewind > checkpoint", "checkpoint > scan", "rewind > check", "rewind > restore"]
    );
}

#[test]
fn a_machines_spans_continue_through_its_supervisor() {
    let world = crate::machine::machine();
    let edges = continue_trace(&world, "web");
    for phase in ["freeze", "copy", "thaw", "compress", "sync"] {
        assert_eq!(
            edges.iter().filter(|edge| **edge == format!("checkpoint > {phase}")).count(),
            2,
            "{edges:?}"
        );
    }
    assert_eq!(edges.iter().filter(|edge| *edge == "exec sh > checkpoint").count(), 2);
}

#[test]
fn each_run_has_one_trace_with_its_calls_tools_and_rewinds() {
    let mut world = World::new();
    world.set("TRACEPARENT", &format!("00-{TRACE}-{PARENT}-01"));
    world.write("agent.py", AGENT);
    let call = serde_json::json!({"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "sandbox_checkpoint", "arguments": {}, "_meta": {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {},
    }}});
    world.write("call.json", format!("{call}\n"));
    let second =
        ["touch b; exit 3", "!$BELAY undo app -y", "!(cat ../call.json; sleep 1) | $BELAY mcp serve"];
    let input = script("first", &["touch a"], "Done.") + &script("second", &second, "Done.");
    world.feed("agent run --name app --folder . -- python3 ../agent.py", input).succeeded("the agent");

    let traces = fields(&world.json("run ls"), &["trace_id"]);
    assert_eq!(traces[0], TRACE);
    assert!(edges(&world, TRACE).contains(&"python3 > invoke_agent claude".to_owned()));
    let mut own = edges(&world, &traces[1]);
    own.retain(|edge| edge.starts_with("invoke_agent") || edge.starts_with("tools/call"));
    let under_run = |name| format!("invoke_agent claude > {name}");
    let [tool, undo, call, stop] =
        ["execute_tool Bash", "undo", "tools/call sandbox_checkpoint", "stop"].map(under_run);
    assert_eq!(own, [tool, undo, call, "tools/call sandbox_checkpoint > checkpoint".to_owned(), stop]);

    let spans = world.json(&format!("trace show {}", traces[1]));
    let span = |name: &str| spans.as_array().unwrap().iter().find(|span| span["name"] == name).unwrap();
    assert_eq!(
        (&spans[0]["attributes"]["belay.prompt"], &spans[0]["links"][0]["trace_id"]),
        (&"second".into(), &TRACE.into())
    );
    assert_eq!(
        (&span("execute_tool Bash")["status"], &span("execute_tool Bash")["attributes"]["error.type"]),
        (&"error".into(), &"_OTHER".into())
    );
    let served = span("tools/call sandbox_checkpoint");
    let names = ["mcp.method.name", "jsonrpc.request.id", "mcp.protocol.version", "network.transport"];
    assert_eq!(
        (&served["kind"], fields(&serde_json::json!([served["attributes"]]), &names)),
        (&"server".into(), vec!["tools/call 7 2026-07-28 pipe".to_owned()])
    );
}
