//! OTLP in and out, against OpenTelemetry's own Python SDK.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use belay_tests::{Background, Outcome, World, eventually, started};
use serde_json::{Value, json};

use crate::traces::edges;
use crate::{assert_has, assert_refused, fields};

const SCRIPT: &str = include_str!("scripts/telemetry.py");

fn world() -> World {
    let world = World::new().with_opentelemetry().isolated();
    world.write("telemetry.py", SCRIPT);
    world.track();
    world
}

fn serve(world: &World) -> Background {
    let mut server =
        Background(world.belay(["trace", "serve", "app"]).stdout(Stdio::piped()).spawn().unwrap());
    let first = BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(first, "receiving spans for app on 127.0.0.1:4318 and 127.0.0.1:4317");
    server
}

fn collector(world: &World) -> Background {
    world.sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=collector -addext subjectAltName=IP:127.0.0.1 \
         -addext basicConstraints=CA:FALSE -keyout ../collector.key -out ../collector.pem",
    );
    world.write("heard", "");
    Background(started(world.command("python3").args(["../telemetry.py", "collect", "../heard"])))
}

fn lines(text: &str) -> Value {
    text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

fn all_spans(world: &World, sandbox: &str) -> Value {
    let traces = fields(&world.json(&format!("trace ls {sandbox}")), &["trace_id"]);
    traces.iter().flat_map(|id| world.json(&format!("trace show {id}")).as_array().unwrap().clone()).collect()
}

fn sorted(spans: &Value) -> Vec<String> {
    let mut all = fields(spans, &["span_id", "name"]);
    all.sort();
    all
}

#[test]
fn the_sdks_three_transports_arrive_gzipped_or_not() {
    let world = world();
    let _server = serve(&world);
    world.sh(
        "for packing in '' OTEL_EXPORTER_OTLP_COMPRESSION=gzip; do for transport in protobuf json grpc; do
            env OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 $packing python3 ../telemetry.py send $transport
        done; done",
    );
    let spans = all_spans(&world, "app");
    let sent: Vec<&Value> = spans.as_array().unwrap().iter().filter(|span| span["name"] == "sent").collect();
    let services: Vec<&Value> = sent.iter().map(|span| &span["origin"]["resource"]["service.name"]).collect();
    assert_eq!(json!(services), json!(["protobuf", "json", "grpc", "protobuf", "json", "grpc"]));
    for span in sent {
        assert_eq!(
            span["attributes"],
            json!({"sizes": [1, 2], "none": [], "ratio": 0.5, "db.password": "***"})
        );
        assert_eq!(
            (&span["kind"], &span["events"][0]["attributes"]),
            (&json!("server"), &json!({"done": true}))
        );
    }
}

#[test]
fn bad_requests_get_the_prescribed_status() {
    let world = world();
    let _server = serve(&world);
    let answers: Value = serde_json::from_str(&world.sh("python3 ../telemetry.py misbehave")).unwrap();
    let expected = json!({
        "empty": 200, "empty json": "{}", "no ids": "1", "metrics": 200,
        "large": 413, "large in chunks": 413, "bombs of 4 GiB": [413], "crowd": 413,
        "malformed": [400, 400, 400], "false gzip": 400, "unsupported": [415, 415], "elsewhere": [404, 405],
        "grpc": ["OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "RESOURCE_EXHAUSTED"],
    });
    assert_eq!(answers, expected);
    assert_refused(&world, "trace serve app", "cannot listen on 127.0.0.1:4318");
}

#[test]
fn exports_are_read_by_the_official_classes_and_by_import() {
    let world = world();
    world.work("tidy", &["touch a", "false"], "Done.");
    let (_collector, own) = (collector(&world), all_spans(&world, "app"));
    for (flags, file) in [("", "spans.json"), ("--format protobuf", "spans.pb")] {
        world.run(&format!("trace export app {flags} -o ../{file}"));
        assert_eq!(
            sorted(&lines(&world.sh(&format!("python3 ../telemetry.py decode ../{file}")))),
            sorted(&own)
        );

        let other = World::new();
        other.track();
        world.sh(&format!("gzip -k ../{file}"));
        let import = format!("trace import app {:?}", world.path(format!("{file}.gz")));
        assert_eq!(
            [other.json(&import)["spans"].clone(), other.json(&import)["spans"].clone()],
            [sorted(&own).len(), 0]
        );
        let trace = &world.json("run ls")[0]["trace_id"].as_str().unwrap().to_owned();
        assert_eq!(edges(&other, trace), edges(&world, trace));
    }
    assert_refused(&world, "trace import app ../telemetry.py", "it is not OTLP");

    let settings =
        "export OTEL_EXPORTER_OTLP_HEADERS=x-key=a%20b OTEL_EXPORTER_OTLP_CERTIFICATE=../collector.pem";
    for (packing, flags) in [
        ("none", "http://127.0.0.1:4318"),
        ("gzip", "http://127.0.0.1:4318/v1/traces --format json"),
        ("none", "https://127.0.0.1:4319"),
        ("none", "http://127.0.0.1:4317 --format grpc"),
        ("gzip", "http://127.0.0.1:4317 --format grpc"),
    ] {
        world.write("heard", "");
        world.sh(&format!(
            "{settings}; OTEL_EXPORTER_OTLP_COMPRESSION={packing} $BELAY trace export app --endpoint {flags}"
        ));
        let heard = lines(&world.read("heard"));
        assert_eq!(
            (sorted(&heard), &heard[0]["key"], &heard[0]["service"]),
            (sorted(&own), &json!("a b"), &json!("belay")),
            "{flags}"
        );
    }
    let export = "trace export app --endpoint https://127.0.0.1:4319";
    assert_refused(&world, export, "certificate");
    world.sh(&format!("SSL_CERT_FILE=../collector.pem $BELAY {export}"));
}

#[test]
fn live_export_sends_each_span_once_as_it_ends_and_waits_for_no_collector() {
    let mut world = world();
    let (earlier, _collector) = (sorted(&all_spans(&world, "app")), collector(&world));
    world.set("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318");
    world.work("wait", &["sleep 0.3", "$BELAY checkpoint app"], "Done.");
    let mut expected = sorted(&all_spans(&world, "app"));
    expected.retain(|span| !earlier.contains(span));
    eventually(
        || format!("{expected:?} in {}", world.read("heard")),
        || (sorted(&lines(&world.read("heard"))) == expected).then_some(()),
    );
    let heard = lines(&world.read("heard"));
    let took = |name: &str| {
        heard
            .as_array()
            .unwrap()
            .iter()
            .filter(|span| span["name"] == name)
            .filter_map(|span| span["took"].as_u64())
            .max()
    };
    assert!(took("invoke_agent claude").min(took("execute_tool Bash")) > Some(300_000_000), "{heard}");

    // It accepts, and never answers. The checkpoint must return while the export still waits for it.
    let listen = "import socket, time; s = socket.create_server(('127.0.0.1', 4400)); print('ready', flush=True); c = s.accept(); open('../asked', 'w'); time.sleep(600)";
    let silent = Background(started(world.command("python3").args(["-c", listen])));
    world.set("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4400");
    world.set("OTEL_EXPORTER_OTLP_TIMEOUT", "500000");
    world.run("checkpoint app");
    eventually(|| "the export".to_owned(), || world.path("asked").exists().then_some(()));
    drop(silent);
    eventually(
        || "its failure".to_owned(),
        || world.try_run("trace ls app").stderr.contains("the last live export failed").then_some(()),
    );

    world.set("OTEL_EXPORTER_OTLP_PROTOCOL", "smoke");
    assert_has(
        &Outcome::of(&mut world.belay(["checkpoint", "app"])).stderr,
        "OTEL_EXPORTER_OTLP_PROTOCOL must be",
    );
}

#[test]
fn two_services_in_a_machine_join_the_command_that_called_them() {
    let world = World::with_image();
    world.write("project/telemetry.py", SCRIPT);
    world.sh(&format!(
        "tar -C {:?} --exclude 'grpc*' --exclude google --exclude __pycache__ -cf sdk.tar .",
        world.opentelemetry()
    ));
    world.run("sandbox create web --mount .:/work");
    world.inside("web", "mkdir /sdk; tar -C /sdk -xf /work/sdk.tar; PYTHONPATH=/sdk python3 /work/telemetry.py services >/dev/null 2>&1");
    let called = world.json("exec web -- sh -c 'curl -fsS -H \"traceparent: $TRACEPARENT\" localhost:8001'");
    let edges = edges(&world, called["trace_id"].as_str().unwrap());
    for edge in ["null > exec sh", "exec sh > sh", "sh > GET shop", "GET shop > GET stock"] {
        assert!(edges.iter().any(|own| own == edge), "{edge} is not in {edges:?}");
    }
    assert_has(&world.run(&format!("trace show {}", called["trace_id"])), "stock GET stock");
    assert!(!fields(&world.json("log web"), &["kind"]).contains(&"network".to_owned()));
}
