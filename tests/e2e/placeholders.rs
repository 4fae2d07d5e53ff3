//! Secrets, against servers of the test's own in a network with no route out.

use belay_tests::{Background, Outcome, World, eventually, started};
use bstr::ByteSlice;

use crate::{assert_has, assert_refused, fields};

const KEY: &str = "sk-ant-api03-Real0Value1Of2The3Key4For5The6Api";
const NAMES: &str = "echo '192.0.2.10 a.test b.test' > ../tmp/hosts; mount --bind ../tmp/hosts /etc/hosts";
const CERTIFICATES: &str = "cd ../tmp; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    openssl req -x509 $key -subj /CN=authority -keyout signing.pem -out authority.pem -addext keyUsage=keyCertSign
    openssl req -x509 $key -subj /CN=a.test -keyout stranger.pem -out stranger.pem -addext subjectAltName=DNS:a.test
    openssl req -x509 $key -subj /CN=server -CA authority.pem -CAkey signing.pem -keyout server.pem -out server.pem \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=$names";
const ASK: &str = r#"curl -sS https://a.test:8443/ -H "Authorization: Bearer $API_KEY""#;

/// Makes an authority that the world trusts, and a server's certificate for `hosts`.
pub(crate) fn make_certificates(world: &mut World, hosts: &str) {
    let names = Vec::from_iter(hosts.split_whitespace().map(|host| format!("DNS:{host}"))).join(",");
    world.sh(&format!("names={names}; {CERTIFICATES}"));
    world.set("SSL_CERT_FILE", world.path("tmp/authority.pem").to_str().unwrap());
}

/// Starts the servers, and runs `line` with the key in `API_KEY`. No later command has the key.
fn serve_and_run(world: &mut World, line: &str) -> Background {
    make_certificates(world, "a.test b.test proxied.test");
    world.sh(&format!("echo {KEY} > ../tmp/key"));
    let script = format!("import os; os.chdir('../tmp')\n{}", include_str!("scripts/keyed_server.py"));
    let servers = Background(started(
        world.command("python3").args(["-c", &script]).stderr(std::process::Stdio::null()),
    ));
    world.sh(&format!("API_KEY=$(cat ../tmp/key) $BELAY {line}"));
    servers
}

fn container(flags: &str) -> (World, Background) {
    let mut world = World::for_containers(NAMES);
    let servers = serve_and_run(&mut world, &format!("sandbox create app --container . {flags}"));
    (world, servers)
}

fn attempt(world: &World, script: &str) -> Outcome {
    Outcome::of(&mut world.belay(["exec", "app", "--", "bash", "-c", script]))
}

/// Searches the store, with each frame of its packs and of an export decompressed.
pub(crate) fn assert_nowhere_stored(world: &World, real: &str, placeholder: &str) {
    world.run("export app ../tmp/app.belay");
    let mut files = vec![world.path("tmp/app.belay")];
    files.extend(
        world.sh("find \"$BELAY_HOME\" -type f -readable 2>/dev/null || true").lines().map(Into::into),
    );
    let mut has_placeholder = false;
    for bytes in files.iter().filter_map(|path| std::fs::read(path).ok()) {
        let frames = bytes.find_iter(&[0x28, 0xb5, 0x2f, 0xfd]).map(|start| {
            let mut plain = Vec::new();
            // Four bytes may look like the start of a frame by chance.
            let _ = std::io::Read::read_to_end(
                &mut zstd::Decoder::with_buffer(&bytes[start..]).unwrap().single_frame(),
                &mut plain,
            );
            plain
        });
        for (index, text) in [bytes.clone()].into_iter().chain(frames).enumerate() {
            assert!(!text.contains_str(real));
            has_placeholder |= index > 0 && text.contains_str(placeholder);
        }
    }
    assert!(has_placeholder, "the search does not see what checkpoints hold");
}

#[test]
fn curl_git_gh_node_and_go_use_a_key_that_they_never_get() {
    let (world, _servers) = container("--secret API_KEY@a.test:8443");
    let placeholder = attempt(&world, "printf %s $API_KEY | tee ~/key").stdout;
    assert!(placeholder != KEY && placeholder.len() == KEY.len() && placeholder.starts_with("sk-ant-api03-"));
    world.write(
        "project/ask.go",
        r#"package main
import ("io"; "net/http"; "os")
func main() {
    request, _ := http.NewRequest("GET", "https://a.test:8443/", nil)
    request.SetBasicAuth("me", os.Getenv("API_KEY"))
    response, err := http.DefaultClient.Do(request)
    if err != nil { panic(err) }
    io.Copy(os.Stdout, response.Body)
}"#,
    );
    world
        .sh("GOCACHE=$PWD/../tmp/go CGO_ENABLED=0 go build ask.go; git init -q --bare ../tmp/repository.git");
    let node = r#"node -e 'fetch("https://a.test:8443/", {headers: {authorization: "Bearer " + process.env.API_KEY}}).then(r => r.text()).then(t => process.stdout.write(t))'"#;
    assert_eq!(world.inside("app", &format!("{ASK}; {node}; ./ask")), "welcome\nwelcome\nwelcome");
    assert_eq!(
        world.inside("app", "GH_ENTERPRISE_TOKEN=$API_KEY GH_HOST=a.test gh api https://a.test:8443/"),
        "welcome"
    );
    world.inside("app", "git init -qb main; git -c user.name=belay -c user.email=belay@example.com commit -qm pushed --allow-empty
        git push -q https://me:$API_KEY@a.test:8443/repository.git main");
    assert_eq!(world.sh("git -C ../tmp/repository.git log --format=%s main"), "pushed\n");

    let log = eventually(
        || world.run("log app"),
        || Some(world.run("log app")).filter(|log| log.contains("git-receive-pack")),
    );
    assert_has(&log, "API_KEY to a.test:8443  GET /");
    assert_has(&world.run("trace export app"), "API_KEY to a.test:8443");
    assert_nowhere_stored(&world, &KEY[13..], &placeholder);
}

#[test]
fn a_value_goes_only_into_headers_and_the_query_and_never_comes_back() {
    let (world, _servers) = container("--secret API_KEY@a.test:8443");
    let placeholder = world.inside("app", "echo $API_KEY");
    let quoted = world.inside("app", r#"curl -sSi --compressed "https://a.test:8443/quote/$API_KEY?key=$API_KEY" -H "Authorization: Bearer $API_KEY" -d $API_KEY"#);
    assert_eq!(
        world.read("tmp/heard.log"),
        format!("a.test:8443 /quote/{placeholder}?key={KEY} {KEY} b'{placeholder}'\n")
    );
    assert_eq!((quoted.matches(&placeholder).count(), quoted.contains(KEY)), (4, false), "{quoted}");
    let basic = "curl -sS https://a.test:8443/quote -u me:$API_KEY | cut -d ' ' -f 3 | base64 -d";
    assert_eq!(world.inside("app", basic), format!("me:{placeholder}"));

    let stream = format!(
        "{} -N | {{ read first; touch seen; echo $first; cat; }}",
        ASK.replace("8443/", "8443/stream")
    );
    assert_eq!(world.inside("app", &stream), format!("first\n{placeholder}"));
    let socket = r#"node -e 'https.get("https://a.test:8443/socket", {headers: {connection: "Upgrade", upgrade: "websocket", authorization: "Bearer " + process.env.API_KEY}})
        .on("upgrade", (_, socket, head) => { process.stdout.write(head); socket.write("second\n"); socket.pipe(process.stdout) })'"#;
    assert_eq!(world.inside("app", socket), "first\nSECOND");
}

#[test]
fn no_other_host_and_no_unverified_connection_gets_the_value() {
    let (world, _servers) = container(
        "--secret API_KEY@a.test:8443,a.test:8444,a.test:8080,host.internal:8080 --allow b.test:8443",
    );
    let issuer = |host| world.inside("app", &format!("curl -sSv https://{host}:8443/ 2>&1 | grep issuer:"));
    assert_has(&issuer("a.test"), "belay sandbox authority");
    assert_has(&issuer("b.test"), "CN=authority");
    for (from, to, answer) in [
        ("a.test", "b.test", "wrong key"),
        ("-sS", "-sS -H 'Host: b.test'", "names another host"),
        (
            "https://a.test:8443/",
            "--connect-to b.test:8443:a.test:8443 https://b.test:8443/",
            "a connection to a.test:8443 asked for b.test",
        ),
        ("8443", "8444", "a.test is not trusted with a secret"),
        ("https://a.test:8443", "http://a.test:8080", "API_KEY is not sent to a.test:8080 over plain HTTP"),
        ("-sS", "-sS --cacert /etc/ssl/certs/ca-certificates.crt --capath /none", "trust $SSL_CERT_FILE"),
    ] {
        let outcome = attempt(&world, &format!("{}; sleep 0.1", ASK.replace(from, to)));
        assert_has(&(outcome.stdout + &outcome.stderr), answer);
    }
    assert!(!world.read("tmp/heard.log").contains(KEY));
    assert_eq!(
        world.inside("app", &ASK.replace("https://a.test:8443", "http://host.internal:8080")),
        "welcome"
    );
}

#[test]
fn a_secret_works_through_the_users_proxy() {
    let mut world = World::for_containers(NAMES);
    world.set("HTTPS_PROXY", "http://127.0.0.1:3128");
    let _servers =
        serve_and_run(&mut world, "sandbox create app --container . --secret API_KEY@proxied.test:8443");
    assert_eq!(world.inside("app", &ASK.replace("a.test", "proxied.test")), "welcome");
    assert_has(&world.read("tmp/heard.log"), "proxied proxied.test:8443");
}

#[test]
fn a_placeholder_outlasts_a_fork_a_restart_and_a_new_value() {
    let (world, _servers) = container("--secret API_KEY@a.test:8443");
    let (placeholder, known) = (world.inside("app", "echo $API_KEY"), || {
        fields(&world.json("secret ls app"), &["variable", "known"])
    });
    world.run("fork app copy");
    assert_eq!(world.inside("copy", ASK), "welcome");
    ["app", "copy"].iter().for_each(|name| _ = world.run(&format!("sandbox stop {name}")));
    let lost = attempt(&world, ASK);
    let why = "the value of API_KEY is no longer known; on the host, run `belay secret add app API_KEY@a.test:8443`";
    [&lost.stdout, &lost.stderr].iter().for_each(|text| assert_has(text, why));
    assert_eq!(known(), ["API_KEY false"]);

    world.sh("API_KEY=an-older-and-shorter-key $BELAY secret add app API_KEY@a.test:8443");
    assert_eq!(
        world.inside("app", &format!("{ASK}; {}", ASK.replace("8443/", "8443/quote"))),
        format!("wrong key\n/quote Bearer {placeholder}")
    );
    world
        .run(&format!("secret add app API_KEY@a.test:8443 --from 'cat {}'", world.path("tmp/key").display()));
    world.run("sandbox stop app");
    assert_eq!(
        (world.inside("app", &format!("{ASK}; echo $API_KEY")), known()),
        (format!("welcome\n{placeholder}"), vec!["API_KEY true".to_owned()])
    );

    world.run("secret rm app API_KEY");
    assert_eq!(
        world.inside("app", &format!("echo ${{API_KEY-none}}; API_KEY={placeholder}; {ASK} -k")),
        "none\nwrong key"
    );
}

#[test]
fn bad_secrets_are_refused_before_anything_is_made_and_a_plain_key_gets_a_warning() {
    let mut world = World::for_containers("");
    [("SHORT", "1234"), ("LINES", "first line\nsecond line"), ("MY_TOKEN", KEY), ("PLAIN", KEY)]
        .iter()
        .for_each(|(name, value)| world.set(name, value));
    for (flags, why) in [
        ("--container . --secret UNSET@a.test", "UNSET is not set"),
        ("--container . --secret SHORT@a.test", "fewer than 8"),
        ("--container . --secret LINES@a.test", "several lines"),
        ("--container . --secret MY_TOKEN=value@a.test", "never an argument"),
        ("--container . --secret MY_TOKEN@public", "one address"),
        ("--folder . --secret MY_TOKEN@a.test", "cannot be used with"),
    ] {
        assert_refused(&world, &format!("sandbox create app {flags}"), why);
    }
    world.run("sandbox create app --container .");
    assert_refused(&world, "secret add app KEY@a.test --from false", "the command that gives KEY failed");
    assert_refused(&world, "secret add app KEY@a.test --from 'echo hunter2-and-more'", "commands are stored");
    assert_refused(&world, "secret rm app KEY", "no secret of that name");
    assert_has(
        &world.try_run("exec app --env MY_TOKEN -- true").stderr,
        "`--secret MY_TOKEN@HOST` keeps it outside",
    );
    // Neither `--env` nor the variables that a container inherits can bring in what is a secret.
    world.run("exec app --secret MY_TOKEN@a.test --secret PLAIN@a.test --env MY_TOKEN --detach -- sh -c 'env > variables; sleep 1000'");
    world.run("checkpoint app");
    assert_has(&world.read("project/variables"), "PLAIN=sk-ant-api03-");
    world.sh(&format!("! grep -rs {KEY} variables ../store"));
}

#[test]
fn a_machine_keeps_no_key_in_its_memory_and_its_programs_go_on_after_a_rewind() {
    let mut world = World::with_tools().isolated();
    world.sh(NAMES);
    let _servers = serve_and_run(&mut world, "sandbox create app --secret API_KEY@a.test:8443");
    let python = r#"import os, sys, urllib.request as web
assert sys.version_info >= (3, 13)
while open("/asked").read():
    request = web.Request("https://a.test:8443/quote", headers={"Authorization": "Bearer " + os.environ["API_KEY"]})
    with open("/answered", "wb") as answered: answered.write(web.urlopen(request).read())"#;
    world.inside("app", "mkfifo /asked /answered");
    Outcome::of(&mut world.belay(["exec", "app", "--detach", "--", "python3", "-c", python]))
        .succeeded("python");
    let placeholder = world.inside("app", "echo $API_KEY");
    let assert_works = |name| {
        world.write("tmp/heard.log", "");
        assert_eq!(
            world.inside(name, "timeout 100 sh -c 'echo 1 > /asked; cat /answered'"),
            format!("/quote Bearer {placeholder}")
        );
        assert_has(&world.read("tmp/heard.log"), KEY);
    };
    assert_works("app");
    let saved = world.json("checkpoint app")["id"].clone();
    world.run("rewind app --to 0 -y");
    assert_eq!(world.inside("app", ASK), "welcome");
    world.run(&format!("rewind app --to {saved} -y"));
    assert_works("app");
    world.run("fork app copy");
    assert_works("copy");
    world.run("sandbox rm copy -y");
    world.run("sandbox stop app");
    assert_nowhere_stored(&world, &KEY[13..], &placeholder);
    world.sh("API_KEY=$(cat ../tmp/key) $BELAY sandbox start app");
    assert_works("app");
}
