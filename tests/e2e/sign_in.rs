//! Real agents sign in with placeholders. Their providers' names lead to a server of the test's own, in a network with
//! no route out.

use belay_tests::{Background, Outcome, World, eventually, started};
use serde_json::{Value, json};

use crate::placeholders::{assert_nowhere_stored, make_certificates};
use crate::real_agents::opencode_settings;
use crate::{assert_has, assert_refused, fields};

/// What every real key and token has in it.
const REAL: &str = "Re4lCr3dential";
const KEY: &str = "sk-ant-api03-Re4lCr3dential0123456789abcdefghij";
const HOSTS: &str = "api.anthropic.com platform.claude.com api.openai.com auth.openai.com chatgpt.com \
    generativelanguage.googleapis.com a.test";
const OWN_URL: &str = "https://a.test";
const EXPIRE: &str = "curl -sS -d '' https://a.test/expire";
const CLAUDE: &str = "claude -p 'tidy up' --dangerously-skip-permissions";
const CODEX: &str = "codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox \
    -c features.enable_request_compression=false 'tidy up'";
/// Prints all that the agent's commands can find of a credential, in their variables and in the agents' files.
const LOOK: &str = "cat /proc/*/environ 2>/dev/null | tr '\\0' '\\n' > seen.txt; \
    grep -rhas -e 'sk-ant-' -e 'oken' ~/.claude ~/.claude.json ~/.codex ~/.gemini ~/.qwen ~/.copilot ~/.config \
    ~/.local/share /run/belay/agents >> seen.txt; true";

fn names() -> String {
    format!(
        "echo '192.0.2.10 {HOSTS}' > ../tmp/hosts; mount --bind ../tmp/hosts /etc/hosts
        echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start"
    )
}

fn container_world() -> World {
    let mut world = World::for_containers(&names()).with_agents_in_home();
    world.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    world
}

fn serve(world: &mut World, lines: &[&str]) -> Background {
    make_certificates(world, HOSTS);
    world.sh("mkdir data; echo kept > data/a");
    let steps = json!(Vec::from_iter(lines.iter().map(|line| json!({"run": line}))));
    world.write("tmp/steps.json", steps.to_string());
    let (model, _) = include_str!("scripts/model.py").split_once("\nserver = ").unwrap();
    let script = format!("{model}\n{}", include_str!("scripts/sign_in_server.py"));
    let mut python = world.command("python3");
    python
        .args(["-c", &script, "0", "../tmp/steps.json", "../tmp/heard.jsonl"])
        .stderr(std::process::Stdio::null());
    Background(started(&mut python))
}

fn put(world: &World, path: &str, text: &str) {
    let script = r#"mkdir -p "$(dirname ~/"$0")"; printf %s "$1" > ~/"$0""#;
    Outcome::of(world.command("sh").args(["-ec", script, path, text])).succeeded(script);
}

fn tokens(world: &World) -> Value {
    serde_json::from_str(&world.read("tmp/tokens.json")).unwrap()
}

/// The agent deletes a directory and looks for credentials. Its step is undone, and it has found none.
fn works_with_placeholders(world: &World, flags: &str, command: &str) {
    let line = format!("timeout 900 \"$BELAY\" agent run --name app {flags} -- {command} </dev/null 2>&1");
    let said = world.sh(&line);
    assert_has(&said, "All done.");
    let steps = fields(&world.json("step ls app"), &["line"]);
    let number = fields(&world.json("step ls app"), &["step"]);
    let deleting =
        steps.iter().position(|line| line == "rm -r data").unwrap_or_else(|| panic!("{steps:?} {said}"));
    assert!(!world.path("project/data").exists());
    let only_files = if flags.contains("--machine") { "--files-only" } else { "" };
    world.run(&format!("undo app --step {} -y {only_files}", number[deleting]));
    assert_eq!(world.read("project/data/a"), "kept\n");
    let log = world.run("log app");
    assert_has(&log, ":443  POST /");
    assert!(![log, said, world.read("tmp/heard.jsonl.last")].iter().any(|text| text.contains(REAL)));
}

fn works_in_a_container(world: &World, command: &str) {
    works_with_placeholders(world, "--container --allow a.test:443", command);
    assert!(
        ["belay_sandbox", "belay-sandbox", "belay__sandbox"]
            .iter()
            .any(|name| world.read("tmp/heard.jsonl.last").contains(name))
            || command == CODEX
    );
    let seen = world.sh("cat seen.txt");
    assert!(seen.contains("PATH=") && !seen.contains(REAL), "{seen}");
    assert_nowhere_stored(world, REAL, "PATH=");
}

fn with_variables(variables: &[(&str, &str)], files: &[(&str, &str)], command: &str) {
    let mut world = container_world();
    let _server = serve(&mut world, &["rm -r data", LOOK]);
    variables.iter().for_each(|(name, value)| world.set(name, value));
    files.iter().for_each(|(path, text)| put(&world, path, text));
    works_in_a_container(&world, command);
}

#[test]
fn claude_code_has_a_placeholder_for_a_key_in_its_settings() {
    let settings = json!({"env": {"ANTHROPIC_BASE_URL": OWN_URL, "ANTHROPIC_AUTH_TOKEN": KEY}}).to_string();
    with_variables(
        &[],
        &[
            (".claude/settings.json", &settings),
            (".codex/auth.json", &format!(r#"{{"OPENAI_API_KEY": "{KEY}"}}"#)),
        ],
        CLAUDE,
    );
}

#[test]
fn codex_has_a_placeholder_for_its_key() {
    with_variables(&[("OPENAI_API_KEY", KEY)], &[(".codex/config.toml", "model = 'gpt-5.5'")], CODEX);
}

#[test]
fn gemini_cli_has_a_placeholder_for_its_key() {
    let settings = json!({"security": {"auth": {"selectedType": "gemini-api-key"}}}).to_string();
    let command = "gemini -m gemini-2.5-flash --yolo -p 'tidy up'";
    with_variables(&[("GEMINI_API_KEY", KEY)], &[(".gemini/settings.json", &settings)], command);
}

#[test]
fn copilot_cli_has_a_placeholder_for_its_key() {
    let variables = [
        ("COPILOT_PROVIDER_API_KEY", KEY),
        ("COPILOT_PROVIDER_BASE_URL", "https://a.test/v1"),
        ("COPILOT_MODEL", "own"),
        ("COPILOT_OFFLINE", "true"),
    ];
    with_variables(&variables, &[], "copilot --allow-all -p 'tidy up'");
}

#[test]
fn qwen_code_has_a_placeholder_for_a_key_in_its_env_file() {
    let file = format!("OPENAI_API_KEY={KEY}\nOPENAI_BASE_URL={OWN_URL}/v1\nOPENAI_MODEL=own\n");
    with_variables(&[], &[(".qwen/.env", &file)], "qwen --auth-type openai --yolo -p 'tidy up'");
}

#[test]
fn opencode_has_a_placeholder_for_the_variable_that_its_settings_name() {
    let mut settings = opencode_settings(OWN_URL);
    settings["permission"] = "allow".into();
    let settings = settings.to_string();
    with_variables(
        &[("OWN_API_KEY", KEY)],
        &[(".config/opencode/opencode.json", &settings)],
        "opencode run tidy up",
    );
}

#[test]
fn claude_code_renews_its_login_during_a_run_and_the_hosts_login_stays_valid() {
    let mut world = container_world();
    let _server = serve(&mut world, &["rm -r data", EXPIRE, LOOK]);
    let first = tokens(&world);
    let login = json!({"claudeAiOauth": {"accessToken": first["access_token"], "refreshToken": first["refresh_token"],
        "expiresAt": 9e12 as u64, "scopes": ["user:inference", "user:profile"], "subscriptionType": "max"}});
    put(&world, ".claude/.credentials.json", &login.to_string());
    works_in_a_container(&world, CLAUDE);
    assert_eq!(world.read("tmp/served.log").matches("platform.claude.com renewed").count(), 1);

    // The host goes on with the renewed login, and renews it itself. The container follows.
    let on_host = format!(
        "mkdir -p ../tmp/host/data; cd ../tmp/host; NODE_EXTRA_CA_CERTS=$SSL_CERT_FILE {CLAUDE} </dev/null "
    );
    assert_has(&world.sh(&on_host), "All done.");
    let ask = r#"curl -s https://api.anthropic.com/v1/messages -d '{"model": "m", "messages": []}' \
        -H "Authorization: Bearer $(jq -r .claudeAiOauth.accessToken ~/.claude/.credentials.json)""#;
    assert_has(&world.inside("app", ask), "All done.");

    // A program that leaves before the answer comes, and a request to another path, cost the host nothing.
    let renew = |path: &str, more: &str| {
        format!(
            r#"curl -s https://platform.claude.com{path} {more} -d grant_type=refresh_token \
            -d refresh_token=$(jq -r .claudeAiOauth.refreshToken ~/.claude/.credentials.json) || true"#
        )
    };
    assert_has(&world.inside("app", &renew("/other/token", "")), "invalid_grant");
    world.inside("app", &renew("/v1/oauth/token", "-d delay=4 --max-time 2"));
    let stored = || world.sh("jq -j .claudeAiOauth.refreshToken ~/.claude/.credentials.json");
    eventually(stored, || (stored() == tokens(&world)["refresh_token"]).then_some(()));
    world.inside("app", &renew("/v1/oauth/token", "-d delay=4 --max-time 1"));
    world.run("sandbox stop app");
    assert_eq!(
        (stored().into(), world.read("tmp/served.log").matches("renewed").count()),
        (tokens(&world)["refresh_token"].clone(), 4)
    );

    put(&world, "bin/claude", "#!/bin/sh\ncat ~/.claude/.credentials.json");
    let has_real = |flags: &str| {
        world
            .sh(&format!("chmod +x ~/bin/claude; $BELAY agent run --name app {flags} -- ~/bin/claude"))
            .contains(REAL)
    };
    assert_eq!(["--real-credentials", ""].map(has_real), [true, false]);
    world.inside("app", "cp ~/.claude/.credentials.json held.json");
    world.sh("rm ~/.claude/.credentials.json");
    assert_has(&world.inside("app", &ask.replace("~/.claude/.credentials", "held")), "sign in on the host");
}

#[test]
fn codex_renews_its_login_in_a_machine_whose_memory_never_has_a_token() {
    let mut world = World::with_tools().with_agents().isolated();
    world.sh(&format!("mkdir -p ../tmp; {}", names()));
    let _server =
        serve(&mut world, &["rm -r data", EXPIRE, "cat /run/belay/agents/codex/auth.json > /seen.txt"]);
    let mut first = tokens(&world);
    first["account_id"] = "account-1".into();
    let login = json!({"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": first, "last_refresh": jiff::Timestamp::now()});
    put(&world, ".codex/auth.json", &format!("{login:#}"));
    put(&world, ".codex/config.toml", "model = 'gpt-5.5'");
    let program = world.sh("dirname $(realpath ../node_modules/@openai/codex-linux-x64/vendor/*/bin/codex)");
    let flags =
        format!("--machine --allow a.test:443 --mount .:/work --mount {}:/opt/agent:ro", program.trim());
    works_with_placeholders(&world, &flags, &format!("/opt/agent/{CODEX}"));

    assert_has(&world.read("tmp/served.log"), "auth.openai.com renewed\nchatgpt.com accepted");
    let on_host: Value = serde_json::from_str(&world.read(".codex/auth.json")).unwrap();
    ["access_token", "refresh_token", "id_token"]
        .iter()
        .for_each(|name| assert_eq!(on_host["tokens"][name], tokens(&world)[name]));
    let secrets = world.json("secret ls app");
    assert_eq!(
        fields(&secrets, &["variable", "agent", "known"])[2],
        "auth.json:tokens.refresh_token codex true"
    );
    world.run("sandbox stop app");
    assert_nowhere_stored(&world, REAL, secrets[2]["placeholder"].as_str().unwrap());
}

#[test]
fn a_real_key_goes_in_only_when_the_user_agrees_and_then_an_export_has_no_memory() {
    let mut world = World::with_image();
    world.write("project/claude", "#!/bin/sh\necho $ANTHROPIC_API_KEY");
    world.sh("chmod +x claude");
    world.set("ANTHROPIC_API_KEY", KEY);
    let has_memory = |flags: &str| {
        world.sh(&format!("rm -f ../out; $BELAY export app ../out --json {flags} | jq -j .memory"))
    };
    let run =
        |flags: &str, before: &str| format!("agent run --name app --machine {flags} -- {before} ./claude");
    let placeholder = world.run(&run("", ""));
    assert!(placeholder.starts_with("sk-ant-api03-") && !placeholder.contains(REAL));
    assert_eq!(world.run(&run("", &format!("env ANTHROPIC_API_KEY={KEY}"))), placeholder);
    assert!(!world.try_run(&run("--env ANTHROPIC_API_KEY", "")).stderr.contains("credential"));
    assert_has(&world.run("sandbox show app"), "ANTHROPIC_API_KEY");

    let plain = "--env ANTHROPIC_BASE_URL=http://models.test";
    assert_refused(&world, &run(plain, ""), "ANTHROPIC_API_KEY is for models.test:80, which is plain HTTP");
    assert_eq!(has_memory(""), "true");
    assert_has(&world.run(&run(&format!("{plain} -y"), "")), KEY);
    assert_has(&world.run(&run(plain, "")), KEY);
    assert_eq!([has_memory(""), has_memory("--keep-memory")], ["false", "true"]);
    assert!(!world.run(&run("", "")).contains(REAL));
    assert_has(&world.run(&run("--real-credentials", "")), KEY);
}

#[test]
fn no_key_shows_or_strays_however_the_hosts_files_change() {
    let mut world = World::for_containers(&names());
    let _server = serve(&mut world, &[]);
    let settings = |url: &str, key: &str| {
        json!({"env": {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": key}}).to_string()
    };
    put(&world, "dotfiles/settings.json", &settings(OWN_URL, "the-key-for-a-0123456789"));
    put(&world, ".codex/config.toml", &format!("api_key = '{KEY}'\nbroken"));
    put(&world, ".claude/backups/.claude.json.backup.1", KEY);
    put(&world, "bin/claude", "#!/bin/bash\neval \"${@: -1}\"");
    world.sh("chmod +x ~/bin/claude; mkdir ~/.qwen; ln -s ~/dotfiles/settings.json ~/.claude/settings.json");
    let script = r#"key=$(jq -r .env.ANTHROPIC_AUTH_TOKEN ~/.claude/settings.json); echo >> ~/dotfiles/settings.json; echo ready
        until test -e go; do sleep 0.1; done; grep -Rs Re4l ~/.claude ~/.codex ~/.qwen ~/dotfiles
        curl -s https://a.test/messages -d '{"model": "m", "messages": []}' -H "X-Api-Key: $key""#;
    let mut agent = world.belay(["agent", "run", "--container", "--name", "app", "--"]);
    let agent =
        started(agent.arg(world.path("home/bin/claude")).arg(script).stderr(std::process::Stdio::null()));
    // The user switches to another provider, whose key the first must not get.
    put(&world, "dotfiles/settings.json", &settings("https://api.anthropic.com", KEY));
    put(&world, ".qwen/.env", &format!("OPENAI_API_KEY={KEY}"));
    world.sh("touch go");
    let printed = String::from_utf8(agent.wait_with_output().unwrap().stdout).unwrap();
    assert!(printed.contains("authentication_error") && !printed.contains(REAL), "{printed}");
    world.try_run("apply app -y");
    assert_has(&world.sh("cat ~/dotfiles/settings.json"), KEY);
    assert_nowhere_stored(&world, "the-key-for-a", "kept");
}

#[test]
fn each_trial_of_an_evaluation_uses_keys_that_it_never_has() {
    let mut world = World::with_tools().isolated();
    world.sh(&format!("mkdir -p ../tmp task/tests; {}", names()));
    let _server = serve(&mut world, &[]);
    let ask = r#"curl -fs https://api.anthropic.com/v1/messages -d '{"model": "m", "messages": []}' -H "X-Api-Key: $key""#;
    world.write(
        "project/claude",
        format!("#!/bin/sh\nfor key in $ANTHROPIC_API_KEY $OWN_KEY; do {ask}; echo $key; done > /answers"),
    );
    world.write(
        "project/task/tests/test.sh",
        format!("test $(grep -c 'All done' /answers) = 2 && ! grep {REAL} /answers && echo 1 > /logs/verifier/reward.txt"),
    );
    world.write("project/task/instruction.md", "Ask.");
    world.write(
        "project/task/task.toml",
        "[agent]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['api.anthropic.com']",
    );
    world.sh("chmod +x claude");
    world.set("OWN_KEY", KEY);
    world.run("sandbox create app");
    let flags =
        format!("--sandbox app --trials 2 --secret OWN_KEY@api.anthropic.com --env ANTHROPIC_API_KEY={KEY}");
    let result = world.json(&format!("eval task {flags} -- ./claude"));
    assert_eq!(result["passed"], 2, "{result}");
}

#[test]
fn a_sandbox_signs_with_the_users_ssh_agent_and_can_do_nothing_else_with_it() {
    let mut world = World::for_containers("");
    let socket = world.path("tmp/agent.sock").display().to_string();
    world.set("SSH_AUTH_SOCK", &socket);
    assert_refused(&world, "sandbox create app --container . --ssh-agent", "no SSH agent answers");
    let _agent = Background(started(
        world.command("bash").args(["-c", "exec ssh-agent -D -a $SSH_AUTH_SOCK > >(read; echo ready; cat)"]),
    ));
    let key = world
        .sh("cd ../tmp; ssh-keygen -qt ed25519 -N '' -f key; ssh-add -q key; ssh-add -l | cut -d ' ' -f 2");
    world.run("sandbox create app --container .");
    let listed = || {
        Outcome::of(&mut world.belay([
            "exec",
            "app",
            "--",
            "env",
            "SSH_AUTH_SOCK=/run/belay-ssh-agent",
            "ssh-add",
            "-l",
        ]))
    };
    assert_ne!(listed().code, 0);

    world.run("exec app --ssh-agent -- true");
    world.run("sandbox stop app");
    world.inside(
        "app",
        "ssh-add -L > key.pub; echo text > file; ssh-keygen -Y sign -n git -f key.pub file
        ssh-keygen -Y check-novalidate -n git -s file.sig < file; ! ssh-add -D",
    );
    assert_has(&listed().stdout, key.trim());
    let logged = format!("SSH_AUTH_SOCK to {}  signed for git", key.trim());
    eventually(|| world.run("log app"), || world.run("log app").contains(&logged).then_some(()));
    world.run("secret rm app SSH_AUTH_SOCK");
    assert_ne!(listed().code, 0);
}
